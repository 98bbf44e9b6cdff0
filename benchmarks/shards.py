"""A warm epoch over a ConcatDataset of 100 cached shards, against one cache of the same samples."""

from __future__ import annotations

import functools

from torch.utils.data import ConcatDataset

from benchmarks.timing import SIZES, Noise, consume, race, report
from worker_cache import CachedDataset, DataLoader

SHARDS = 100


class Shard(Noise):
    def __init__(self, length: int, side: int, number: int) -> None:
        super().__init__(length, side)
        self.number = number


def main() -> None:
    for name, length, side, batch_size in SIZES:
        for backend in ("mmap", "lmdb"):
            whole = CachedDataset(Noise(length, side), backend=backend)
            shards = [CachedDataset(Shard(length // SHARDS, side, number), backend=backend) for number in range(SHARDS)]
            for dataset in (whole, *shards):
                dataset.warm(0, progress=False)
            datasets = {"one cache": whole, f"{SHARDS} shards": ConcatDataset(shards)}
            loaders = {
                label: DataLoader(each, batch_size, shuffle=True, num_workers=2) for label, each in datasets.items()
            }
            contestants = {label: functools.partial(consume, loader) for label, loader in loaders.items()}
            report(f"{length:,} of {name}, batch {batch_size}, {backend}", race(contestants, 9), length)


if __name__ == "__main__":
    main()
