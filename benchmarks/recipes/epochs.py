"""Epochs of a recipe in each state that a cache can be in. They use only what release 0.2.0 has too."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from worker_cache import CachedDataset, CacheFullWarning, DataLoader

WORKERS = 2

Epoch = Callable[[], None]


def loader_options(batch_size: int) -> dict[str, Any]:
    return {"batch_size": batch_size, "shuffle": True, "num_workers": WORKERS, "persistent_workers": True}


def read(loader: Any, length: int) -> None:
    served = 0
    for images, _ in loader:
        if images.dtype != torch.float32 or images.shape[1] != 3:
            raise SystemExit("a loader gave something else than images of float32")
        served += len(images)
    if served != length:
        raise SystemExit(f"a loader gave {served} of {length} samples")


def stack(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """A `collate_fn` as a user writes one."""
    images, labels = zip(*samples, strict=True)
    return torch.stack(images), torch.tensor(labels)


def stored(dataset: Any, folder: Any, batch_size: int, share: float = 1, **options: Any) -> Epoch:
    """Over a cache whose `max_size` lets it hold this share of the samples."""
    warnings.simplefilter("ignore", CacheFullWarning)
    with CachedDataset(dataset, folder, fuse=True) as unlimited:
        stats = unlimited.warm(indices=range(round(share * len(dataset))), progress=False)
    cached = CachedDataset(dataset, folder, fuse=True, max_size=None if share == 1 else stats.size)
    return functools.partial(read, DataLoader(cached, **loader_options(batch_size), **options), len(dataset))


def filling(dataset: Any, folder: Any, batch_size: int) -> tuple[Epoch, Callable[[], None]]:
    """The first epoch, and what empties the cache before each."""
    cached = CachedDataset(dataset, folder, fuse=True)
    return functools.partial(read, DataLoader(cached, **loader_options(batch_size)), len(dataset)), cached.clear
