"""A shuffled warm epoch with no transform, beside NumPy indexing of the same data in RAM."""

from __future__ import annotations

import functools

import numpy as np
import torch

from benchmarks.timing import SIZES, Noise, consume, in_ram, race, report
from worker_cache import CachedDataset, DataLoader


def numpy_epoch(images: np.ndarray, labels: np.ndarray, batch_size: int) -> int:
    order = np.random.permutation(len(images))
    batches = (order[start : start + batch_size] for start in range(0, len(order), batch_size))
    return consume((images[batch], labels[batch]) for batch in batches)


def main() -> None:
    for name, length, side, batch_size in SIZES:
        source = Noise(length, side)
        images = in_ram(source)
        contestants = {"NumPy in RAM": functools.partial(numpy_epoch, images, np.arange(length), batch_size)}
        for backend, workers in (("mmap", 2), ("mmap", 0), ("lmdb", 2)):
            dataset = CachedDataset(source, backend=backend)
            dataset.warm(progress=False)
            loader = DataLoader(dataset, batch_size, shuffle=True, num_workers=workers)
            if not all(torch.equal(batch, torch.from_numpy(images[labels.numpy()])) for batch, labels in loader):
                raise SystemExit(f"{backend} gave a wrong batch")
            contestants[f"{backend}, num_workers={workers}"] = functools.partial(consume, loader)
        report(f"{length:,} of {name}, batch {batch_size}", race(contestants, 21), length)


if __name__ == "__main__":
    main()
