"""A small crop of a large cached sample, against `np.load(mmap_mode="r")` of the same array."""

from __future__ import annotations

import functools
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from benchmarks.timing import race, report
from worker_cache import CachedDataset, DataLoader

SAMPLES, READS = 4, 256
#: The shape and dtype of a sample, and the shape of its window.
WORKLOADS = {
    "16 frames of a 150 MB video": ((1000, 3, 224, 224), "uint8", (16, 3, 224, 224)),
    "96³ voxels of a 134 MB volume": ((1, 320, 320, 328), "float32", (1, 96, 96, 96)),
}


def crop(window: tuple[int, ...], array: np.ndarray) -> np.ndarray:
    starts = [random.randint(0, whole - part) for whole, part in zip(array.shape, window, strict=True)]
    return array[tuple(slice(start, start + part) for start, part in zip(starts, window, strict=True))]


class Files(Dataset[np.ndarray]):
    def __init__(self, folder: str, window: tuple[int, ...] | None) -> None:
        self.paths, self.window = sorted(Path(folder).glob("*.npy")), window

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        if self.window is None:
            return np.load(self.paths[index])
        return np.array(crop(self.window, np.load(self.paths[index], mmap_mode="r")))


def epoch(dataset: Dataset, workers: int) -> None:
    order = [read % SAMPLES for read in range(READS)]
    for _ in DataLoader(dataset, batch_size=4, sampler=order, num_workers=workers):
        pass


def main() -> None:
    torch.set_num_threads(1)
    for name, (shape, dtype, window) in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            for number in range(SAMPLES):
                np.save(Path(folder, f"{number}.npy"), np.full(shape, number, dtype))
            datasets: dict[str, Dataset] = {"np.load(mmap_mode='r')": Files(folder, window)}
            for backend in ("mmap", "lmdb"):
                cached = CachedDataset(Files(folder, None), transform=functools.partial(crop, window), backend=backend)
                cached.warm(0, progress=False)
                datasets[f"cached, {backend}"] = cached
            for workers in (0, 2):
                contestants = {label: functools.partial(epoch, each, workers) for label, each in datasets.items()}
                report(f"{name}, {workers} re-created workers", race(contestants, 7), READS)


if __name__ == "__main__":
    main()
