"""What the examples share: seeded epochs without a cache and with one, which must give the same batches."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from worker_cache import DataLoader


def epoch(name: str, loader: DataLoader, number: int) -> list[Any]:
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(number)
    for part in (loader.sampler, loader.dataset):
        if hasattr(part, "set_epoch"):
            part.set_epoch(number)
    start = time.perf_counter()
    batches = list(loader)
    print(f"{name:<9} epoch {number}  {time.perf_counter() - start:.2f} s")
    return batches


def compare(plain: DataLoader, cached: DataLoader, tensors_of: Callable[[Any], Any] = lambda batch: batch) -> None:
    """`tensors_of` turns a batch into tensors, in any nesting of lists and dicts."""
    expected = [epoch("uncached", plain, 0), epoch("uncached", plain, 1)]
    found = [epoch("filling", cached, 0), epoch("cached", cached, 1)]
    for batches, plain_batches in zip(found, expected, strict=True):
        torch.testing.assert_close(*(list(map(tensors_of, each)) for each in (batches, plain_batches)), rtol=0, atol=0)
    print(f"ok: the batches equal the uncached ones\n{cached.dataset.stats()}")
