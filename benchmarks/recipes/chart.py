"""Draws the README's chart, from the rates that the other benchmarks have saved."""

from __future__ import annotations

import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

_RATES, _CHART = Path("build/rates"), Path("build/warm-epoch.png")
_OURS, _OTHERS, _INK = "#1f6feb", "#9aa4af", "#24292f"
_FUSED = {"worker_cache, fuse=True": "worker_cache"}
#: The title of each panel, by the name of its rates, and the label of each contestant that it shows.
_PANELS = {
    "imagenet": (
        "Crop and flip, all stored",
        {**_FUSED, "FFCV, raw pixels": "FFCV", "TurboLoader, raw pixels": "TurboLoader"},
    ),
    "partly_stored": (
        "Crop and flip, a quarter stored",
        {"25% stored": "worker_cache", "FFCV, from JPEG": "FFCV, JPEG", "TurboLoader, from JPEG": "TurboLoader, JPEG"},
    ),
    "timm": ("timm, with RandAugment and erasing", _FUSED),
    "simclr": ("SimCLR, two views", _FUSED),
}


def save(name: str, seconds: dict[str, list[float]], samples: int) -> None:
    rates = {contestant: samples / statistics.median(times) for contestant, times in seconds.items()}
    _RATES.mkdir(parents=True, exist_ok=True)
    (_RATES / f"{name}.json").write_text(json.dumps(rates))


def main() -> None:
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    grid = figure.subplots(2, 2, height_ratios=(2, 1))
    for axes, (name, (title, labels)) in zip(grid.flat, _PANELS.items(), strict=True):
        saved = json.loads((_RATES / f"{name}.json").read_text())
        rates = {label: saved[contestant] for contestant, label in {**labels, "No cache": "No cache"}.items()}
        order = sorted(rates, key=rates.__getitem__)
        colours = [_OURS if label == "worker_cache" else _OTHERS for label in order]
        bars = axes.barh(order, [rates[label] for label in order], color=colours, height=0.72)
        axes.bar_label(bars, fmt="{:,.0f}", padding=4, fontsize=10, color=_INK)
        axes.set_title(title, loc="left", fontsize=11, color=_INK, pad=10)
        axes.set(xlim=(0, max(rates.values()) * 1.15), xticks=[])
        axes.tick_params(length=0, labelsize=10, labelcolor=_INK)
        axes.spines[:].set_visible(False)
    figure.suptitle("Samples a second in a warm epoch, on 2 cores", fontweight="bold", color=_INK)
    figure.savefig(_CHART, dpi=130, facecolor="white")


if __name__ == "__main__":
    main()
