"""Which indices make up each batch of an epoch, and how far the epoch has come."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from worker_cache._datasets import seeds
from worker_cache._identity import generators

Indices = list[Any] | NDArray[np.int64]


def as_list(indices: Indices) -> list[Any]:
    return indices if isinstance(indices, list) else list(indices.tolist())


class SeededIndices(list[Any]):
    """A batch's indices on their way to a worker, with the seed of its fused steps."""

    seed: int


class Order:
    """A sampler may draw random numbers as it goes, so this asks it for each batch exactly when torch would.

    Batches are *drawn* from the sampler, then *taken* by whatever reads their samples.
    """

    def __init__(self, loader: DataLoader[Any], *, for_gathering: bool) -> None:
        """For gathering, a batch is a list or an array. Otherwise it is whatever the sampler yields."""
        self._sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._for_gathering = for_gathering
        self._undrawn: Iterator[Any] = iter(())
        self._drawn: collections.deque[Any] = collections.deque()
        #: The number of batches of this epoch that the loop has received.
        self.position = 0
        #: The number of those that have been taken.
        self._taken = 0
        self._generator = loader.generator
        self._epochs = self._epoch_seed = 0

    def __len__(self) -> int:
        return len(self._sampler)

    def seed_epoch(self) -> None:
        """Persistent workers without a shuffle leave the generator as it is, so the epochs are counted too."""
        self._epoch_seed = seeds.mixed(seeds.peeked(self._generator), self._epochs, seeds.rank())
        self._epochs += 1

    def seed(self, ahead: int = 0) -> int:
        """For the fused steps of the next batch to be taken, or of one that many batches after it."""
        return seeds.mixed(self._epoch_seed, self._taken + ahead)

    def restart(self) -> None:
        started = iter(self._sampler)
        self._undrawn = _as_lists_or_arrays(self._sampler, started) if self._for_gathering else started
        self._drawn.clear()
        self.position = self._taken = 0

    def upcoming(self, count: int) -> collections.deque[Indices]:
        """Draw until `count` batches wait to be taken, or the sampler ends. Returns those that wait."""
        self._drawn.extend(itertools.islice(self._undrawn, count - len(self._drawn)))
        return self._drawn

    def take(self) -> Any:
        """Raises StopIteration at the end of the epoch."""
        indices = self._drawn.popleft() if self._drawn else next(self._undrawn)
        self._taken += 1
        return indices

    def as_sampler(self, *, with_seeds: bool) -> _Feed:
        """A sampler for torch's loader, which then takes the batches."""
        return _Feed(self, continues=self._for_gathering, with_seeds=with_seeds)


class _Feed:
    """After gathering, torch's loader continues the epoch. Otherwise it begins the epoch, as with any sampler."""

    def __init__(self, order: Order, *, continues: bool, with_seeds: bool) -> None:
        self._order, self._continues, self._with_seeds = order, continues, with_seeds

    def __iter__(self) -> _Feed:
        if not self._continues:
            self._order.restart()
        return self

    def __next__(self) -> Any:
        seed, indices = self._order.seed(), self._order.take()
        if self._continues:
            indices = as_list(indices)
        if self._with_seeds:
            indices = SeededIndices(indices)
            indices.seed = seed
        return indices


def _as_lists_or_arrays(batch_sampler: Any, started: Iterator[Any]) -> Iterator[Indices]:
    """What `started` would yield. For plain `shuffle=True` the batches are made as arrays, which is far quicker."""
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
    with generators.preserved():
        theirs = list(BatchSampler(RandomSampler(range(50)), 7, False)), torch.rand(()).item()
    with generators.preserved():
        return theirs == (list(map(as_list, _shuffled(50, 7, False))), torch.rand(()).item())
