"""Draws the README's chart: `python -m benchmarks.peers.chart RESULTS.json CHART.png`."""

from __future__ import annotations

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .contestants import ENTRIES
from .report import format_rate
from .results import Results, Row
from .workloads import WORKLOADS

_COLOURS = {"ours": "#1f6feb", "peer": "#9aa4af", "reference": "#d8dde3"}
_INK = "#24292f"


def draw(results: Results, path: Path) -> None:
    panels = {name: rows for name in ("large", "small") if (rows := list(results.best(name, "plain").values()))}
    if not panels:
        raise SystemExit("The results hold neither image workload.")
    figure = Figure(figsize=(6 * len(panels), 4.8), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        _panel(axes, f"{WORKLOADS[name].title}, batch {WORKLOADS[name].batch_size}", rows)
    figure.suptitle("Samples a second in a shuffled warm epoch, no transform", fontweight="bold", color=_INK)
    note = f"Medians, each at its best worker count. {results.machine}."
    figure.supxlabel(note, fontsize=8, color="#57606a")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130, facecolor="white")


def _panel(axes: Axes, title: str, rows: list[Row]) -> None:
    entries = [ENTRIES[row.contestant] for row in rows]
    rates = [row.rate for row in rows]
    bars = axes.barh([e.label for e in entries], rates, color=[_COLOURS[e.role] for e in entries], height=0.72)
    values = axes.bar_label(bars, [format_rate(rate) for rate in rates], padding=4, fontsize=9, color=_INK)
    axes.set_title(title, loc="left", fontsize=11, color=_INK)
    axes.set(xlim=(0, max(rates) * 1.25), ylim=(len(rows) - 0.4, -0.6), xticks=[])
    axes.tick_params(length=0, labelsize=9, labelcolor=_INK)
    axes.spines[:].set_visible(False)
    for entry, label, value in zip(entries, axes.get_yticklabels(), values, strict=True):
        if entry.role == "ours":
            label.set_fontweight("bold")
            value.set_fontweight("bold")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.chart", description="Draw the README's chart.")
    parser.add_argument("results", type=Path, help="the JSON file that the benchmark wrote")
    parser.add_argument("png", type=Path)
    args = parser.parse_args()
    draw(Results.load(args.results), args.png)


if __name__ == "__main__":
    main()
