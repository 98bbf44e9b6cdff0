"""Finds out whether threads may read a loader's caches. They cannot make the checks, because those decode."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable
from typing import Any

from torch.utils.data import DataLoader

from worker_cache._batching.caches import Caches
from worker_cache._batching.view import CacheView
from worker_cache._datasets.jobs import WorkerSetup, run_one
from worker_cache._loader.order import Indices
from worker_cache._records.stores.protocol import Key


class Approvals:
    """Lives as long as its loader, so that what was learnt in one epoch serves the next."""

    def __init__(self) -> None:
        #: For each cache, what a worker has found after `worker_init_fn`.
        self._approved: dict[int, tuple[object, ...]] = {}

    def generations(self, loader: DataLoader[Any], caches: Caches) -> list[Hashable] | None:
        """For each cache, the generation of the folder that may be read. None unless that is known for all."""
        generations = []
        for number, view in enumerate(caches.views):
            generation = None if view.has_unproven_split else self._generation(loader, number, view)
            if generation is None:
                return None
            generations.append(generation)
        return generations

    def _generation(self, loader: DataLoader[Any], number: int, view: CacheView) -> Hashable:
        if not _has_worker_init(loader):
            return view.cache.settled_generation(view.source)
        generation = view.cache.generation()
        wanted = (_what_decides_batches(view, generation), view.source.watch.state(), loader.worker_init_fn)
        return generation if self._approved.get(number) == wanted else None

    def check(self, loader: DataLoader[Any], caches: Caches, first_batch: Indices) -> bool:
        """Have one worker make the checks, if the first batch is stored. Returns whether it has."""
        if not _is_stored(loader, caches, first_batch):
            return False
        setup = WorkerSetup(loader.num_workers, loader.worker_init_fn, loader.multiprocessing_context, loader.timeout)
        try:
            approvals = run_one(caches, setup, functools.partial(_approvals, first_batch))
        except Warning:
            raise
        except Exception:  # the loader's own workers will meet it too, and raise it where torch would
            return False
        for number, (view, approval) in enumerate(zip(caches.views, approvals, strict=False)):
            self._approved[number] = (approval, view.renewed().source.watch.state(), loader.worker_init_fn)
        return True


def _approvals(indices: Indices, caches: Caches) -> list[object]:
    """Runs where decoding is allowed, after the user's `worker_init_fn`, which may have changed anything."""
    rows = caches.keys().rows(indices)
    places = rows.by_cache()
    return [
        _approval(view, rows.keys_at(places[number]), rows.arguments_at(places[number]))
        if number in places
        else _approval(view, *view.keyed([0]))
        for number, view in enumerate(caches.views)
    ]


def _approval(view: CacheView, keys: list[Key], arguments: list[Any]) -> object:
    if view.has_unproven_split:
        view = view.prove_split([arguments[0], arguments[-1]])
    view.source.expect(dict(zip(keys, arguments, strict=True)))
    if view.has_unproven_split or not view.may_skip_user_code or not view.cache.settle(view.source):
        return None
    generation = view.cache.settled_generation(view.source)
    return None if generation is None else _what_decides_batches(view, generation)


def _what_decides_batches(view: CacheView, generation: Hashable) -> object:
    """In a form that can be compared between processes."""
    return generation, None if view.fusion is None else view.fusion.settings()


def _is_stored(loader: DataLoader[Any], caches: Caches, indices: Indices) -> bool:
    with contextlib.suppress(Exception):  # a bad index is for a worker to raise, in its turn
        rows = caches.keys().rows(indices)
        for number, places in rows.by_cache().items():
            view = caches.views[number]
            may_be_in_use = _has_worker_init(loader) or view.cache.is_in_use(view.source)
            if not may_be_in_use or not view.cache.has_entries_for(rows.keys_at(places)):
                return False
        return True
    return False


def _has_worker_init(loader: DataLoader[Any]) -> bool:
    """Then only a worker knows what state the dataset is read in."""
    return loader.worker_init_fn is not None and loader.num_workers > 0
