"""How many open files a loader needs."""

from __future__ import annotations

import dataclasses
import io
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from worker_cache._datasets.wrapper import guards_descriptors
from worker_cache._reflection import generators
from worker_cache._system import limits, support
from worker_cache._torch import loaders, tensors
from worker_cache._torch.datasets import unwrap_subsets
from worker_cache._transport import descriptors
from worker_cache._transport.collate import ArenaCollate
from worker_cache._transport.inbox import MOST_KEPT_SLOTS
from worker_cache._transport.workers import Workers


@dataclasses.dataclass(frozen=True)
class FdBudget:
    """A loader's need for open files against the limit. It prints as advice."""

    #: Files that this process has open now.
    open: int
    #: The soft limit.
    limit: int
    #: The most that the loader adds in any one process, if the loop keeps no batch.
    needed: int
    #: The sharing strategy that fits: "file_descriptor" or "file_system".
    strategy: str
    _advice: str = dataclasses.field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        figures = f"{self.open} files are open, the limit is {self.limit}, and the loader needs {self.needed} more."
        return f"{figures} {self._advice}"


def fd_budget(loader: DataLoader[Any]) -> FdBudget:
    """Predict the open files that any torch loader needs.

    Under torch's own transport that depends on the tensors in a batch, so one batch is made in a worker to count
    them. The random generators are left as they were.
    """
    if not support.can_cache():
        return FdBudget(0, 0, 0, torch.multiprocessing.get_sharing_strategy(), "Open files are counted only on Linux.")
    if not isinstance(loader, DataLoader):
        raise TypeError(f"fd_budget takes a torch DataLoader, and was given a {type(loader).__name__}.")
    workers, depth = loader.num_workers, loader.prefetch_factor or 0
    fixed = descriptors.PER_ITERATOR + descriptors.PER_WORKER * workers if workers else 0
    in_arena = isinstance(loader.collate_fn, ArenaCollate)
    current = torch.multiprocessing.get_sharing_strategy()
    storages = _storages_in_a_batch(loader) if workers and not in_arena and current != "file_system" else 0
    # The parent holds every batch in flight and the one in use. A worker holds its own until they are fetched.
    needed = fixed + max(
        storages * (workers * depth + 1), max(depth + 1, MOST_KEPT_SLOTS) if workers and in_arena else 0
    )
    already, limit = limits.open_files(), limits.file_limits()[0]
    room = limit - already - needed
    if already + fixed > limit:
        fit = max((limit - already - descriptors.PER_ITERATOR) // descriptors.PER_WORKER, 0)
        advice = f"The workers alone do not fit. Raise the limit with ulimit -n, or use num_workers={fit}."
    elif not storages:
        advice = "That fits, however many batches the loop keeps."
    elif room >= 0:
        advice = (
            f"That fits, but each batch that the loop keeps holds {storages} more, so it can keep {room // storages}."
        )
    else:
        advice = (
            f"That does not fit: each batch holds {storages}. Use worker_cache.DataLoader or the file_system strategy."
        )
        if guards_descriptors(unwrap_subsets(loader.dataset)[1]):
            advice += " This cached dataset will switch to it by itself."
    return FdBudget(already, limit, needed, "file_system" if storages and room < 0 else current, advice)


class _Counter(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.storages: dict[int, object] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, torch.TypedStorage):
            obj = tensors.untyped(obj)
        if not isinstance(obj, torch.UntypedStorage):
            return None
        if obj.nbytes():
            self.storages[obj.data_ptr()] = obj
        return 0


class _CountingCollate:
    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate_fn = collate_fn

    def __call__(self, samples: Any) -> int:
        counter = _Counter()
        counter.dump(self._collate_fn(samples))
        return len(counter.storages)


def _storages_in_a_batch(loader: DataLoader[Any]) -> int:
    own = [getattr(each, "generator", None) for each in (loader, loader.sampler)]
    index_sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    with generators.preserved(each for each in own if isinstance(each, torch.Generator)):
        source = getattr(loader.batch_sampler, "sampler", index_sampler)
        if (
            isinstance(source, Iterator)
            and not hasattr(source, "set_epoch")
            and not isinstance(loader.dataset, IterableDataset)
        ):
            # Reading it would take a batch from the user's epoch.
            first: list[Any] = [0 if loader.batch_sampler is None else [0] * (loader.batch_size or 1)]
        else:
            first = list(itertools.islice(index_sampler, 1))
        probe = loaders.plain_copy(
            loader,
            **{"sampler" if loader.batch_sampler is None else "batch_sampler": first},
            collate_fn=_CountingCollate(loader.collate_fn),
            num_workers=1,
            persistent_workers=False,
            pin_memory=False,
        )
        return int(max(Workers(probe), default=0))
