"""A warm cache with a random crop, flip and conversion for each sample, against torch's loader over a tensor in RAM."""

from __future__ import annotations

import functools
import random

import torch
from torch.utils.data import Dataset

from benchmarks.timing import SIZES, Noise, consume, in_ram, race, report
from worker_cache import CachedDataset, DataLoader

Sample = tuple[torch.Tensor, int]


def augment(sample: Sample) -> Sample:
    image, label = sample
    margin = image.shape[1] // 8
    size = image.shape[1] - margin
    top, left = random.randint(0, margin), random.randint(0, margin)
    image = image[:, top : top + size, left : left + size]
    return (image.flip(2) if random.random() < 0.5 else image).float(), label


class InRam(Dataset[Sample]):
    def __init__(self, images: torch.Tensor) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        return augment((self.images[index], index))


def main() -> None:
    for name, length, side, batch_size in SIZES:
        source = Noise(length, side)
        options = {"batch_size": batch_size, "shuffle": True, "num_workers": 2}
        loaders = {
            "torch's loader, tensor in RAM": torch.utils.data.DataLoader(
                InRam(torch.from_numpy(in_ram(source))), **options
            )
        }
        for backend in ("mmap", "lmdb"):
            dataset = CachedDataset(source, transform=augment, backend=backend)
            dataset.warm(progress=False)
            loaders[f"our loader, {backend}"] = DataLoader(dataset, **options)
        firsts = []
        for loader in loaders.values():
            torch.manual_seed(0)
            firsts.append(next(iter(loader))[0])
        if not all(torch.equal(first, firsts[0]) for first in firsts):
            raise SystemExit("the loaders gave different batches")
        contestants = {label: functools.partial(consume, loader) for label, loader in loaders.items()}
        report(f"{length:,} of {name}, batch {batch_size}, 2 re-created workers", race(contestants, 9), length)


if __name__ == "__main__":
    main()
