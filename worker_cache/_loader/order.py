"""The batches of indices for one epoch. For plain `shuffle=True` they are made as arrays, which is far quicker."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, RandomSampler

from worker_cache._cache import randomness

Indices = list[Any] | NDArray[np.int64]


def as_list(indices: Indices) -> list[Any]:
    return indices if isinstance(indices, list) else list(indices.tolist())


def batches(batch_sampler: Any, started: Iterator[Any]) -> Iterator[Indices]:
    """What `started`, a new iterator of `batch_sampler`, would yield, with the same effect on the generators."""
    sampler: Any = getattr(batch_sampler, "sampler", None)
    if (
        (type(batch_sampler), type(sampler)) == (BatchSampler, RandomSampler)
        and sampler.generator is None
        and not sampler.replacement
        and sampler.num_samples == len(sampler.data_source)
        and _matches_torch(RandomSampler.__iter__, BatchSampler.__iter__)
    ):
        return _shuffled(sampler.num_samples, batch_sampler.batch_size, batch_sampler.drop_last)
    return map(list, started)


def _shuffled(length: int, size: int, drop_last: bool) -> Iterator[NDArray[np.int64]]:
    seed = int(torch.empty((), dtype=torch.int64).random_().item())
    order = torch.randperm(length, generator=torch.Generator().manual_seed(seed)).numpy()
    for start in range(0, length - (length % size if drop_last else 0), size):
        yield order[start : start + size]


@functools.cache
def _matches_torch(*methods: object) -> bool:
    """Whether these versions of torch's samplers shuffle as `_shuffled` does."""
    with randomness.preserved():
        theirs = list(BatchSampler(RandomSampler(range(50)), 7, False)), torch.rand(()).item()
    with randomness.preserved():
        return theirs == (list(map(as_list, _shuffled(50, 7, False))), torch.rand(()).item())
