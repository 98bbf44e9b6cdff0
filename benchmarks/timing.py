"""Side-by-side timing, and the data that the benchmarks share."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

#: Name, samples, side and batch size.
SIZES = (("3x224x224", 4_000, 224, 64), ("3x32x32", 40_000, 32, 256))


class Noise(Dataset[tuple[torch.Tensor, int]]):
    """(uint8 image, label) from the index alone, so that a large cache is quick to fill."""

    def __init__(self, length: int, side: int) -> None:
        self.length = length
        self.pattern = np.random.default_rng(0).integers(0, 256, (3, side, side), np.uint8)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.from_numpy(self.pattern + np.uint8(index % 251)), index


def in_ram(dataset: Noise) -> np.ndarray:
    return dataset.pattern + (np.arange(len(dataset)) % 251).astype(np.uint8)[:, None, None, None]


def consume(batches: Iterable[Any]) -> int:
    """Take every batch, and return the number of samples. A batch is a real copy in memory when it arrives."""
    return sum(len(labels) for _, labels in batches)


def race(
    contestants: dict[str, Callable[[], object]], rounds: int, between: Callable[[], object] = tuple
) -> dict[str, list[float]]:
    """Seconds for each call, in turns, after one untimed turn. Noise then falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, run in contestants.items():
            between()
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def report(title: str, seconds: dict[str, list[float]], samples: int) -> None:
    """Rates, and each one's ratio to the first within the same turn."""
    base = next(iter(seconds.values()))
    print(f"\n{title}")
    for name, times in seconds.items():
        ratios = [first / own for first, own in zip(base, times, strict=True)]
        spread = f"({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"  {name:<34}{samples / statistics.median(times):>12,.0f} /s {statistics.median(ratios):6.2f}x {spread}")
