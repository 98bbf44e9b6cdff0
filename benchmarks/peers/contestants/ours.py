"""worker_cache, with every option and check at its default."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import torch.utils.data

import worker_cache

from ..augment import Augment
from ..decoded import Decoded
from ..workloads import Batch
from .base import Contestant


class Mmap(Contestant):
    backend = "mmap"
    loader_class: type = worker_cache.DataLoader

    def fill(self, decoded: Decoded, folder: Path) -> None:
        self.folder = folder
        with worker_cache.CachedDataset(decoded, folder, backend=self.backend) as dataset:
            dataset.warm(num_workers=0, progress=False)

    def loader(self, workers: int, augment: Augment | None) -> Iterable[Batch]:
        dataset = worker_cache.CachedDataset(self.data.decoded, self.folder, backend=self.backend, transform=augment)
        # The dataset behind the cache is quick, so a cache that stored nothing would still post a plausible rate.
        if not dataset.stats().complete:
            raise RuntimeError(f"the cache is not complete: {dataset.stats()}")
        return self.loader_class(dataset, **self.arguments(workers, augment))


class Lmdb(Mmap):
    backend = "lmdb"


class MmapUnderTorch(Mmap):
    loader_class = torch.utils.data.DataLoader
