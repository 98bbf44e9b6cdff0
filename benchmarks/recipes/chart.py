"""Draws the README's chart."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

_OURS, _OTHERS, _INK = "#1f6feb", "#9aa4af", "#24292f"


def draw(panels: dict[str, dict[str, float]], path: Path) -> None:
    """`panels` has, for each title, the samples a second of each contestant."""
    figure = Figure(figsize=(6 * len(panels), 3), layout="constrained")
    for axes, (title, rates) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        names = sorted(rates, key=rates.__getitem__)
        colours = [_OURS if name.startswith("worker_cache") else _OTHERS for name in names]
        bars = axes.barh(names, [rates[name] for name in names], color=colours, height=0.72)
        axes.bar_label(bars, fmt="{:,.0f}", padding=4, fontsize=9, color=_INK)
        axes.set_title(title, loc="left", fontsize=11, color=_INK)
        axes.set(xlim=(0, max(rates.values()) * 1.25), xticks=[])
        axes.tick_params(length=0, labelsize=9, labelcolor=_INK)
        axes.spines[:].set_visible(False)
    figure.suptitle("Samples a second in a warm epoch, on 2 cores", fontweight="bold", color=_INK)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130, facecolor="white")
