"""Decides whether a loader's batches can come straight from the cache, and reads them if so."""

from __future__ import annotations

import array
import contextlib
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from worker_cache._cache.bulk import Positions
from worker_cache._cache.folder import Folder
from worker_cache._cache.gather import Gather
from worker_cache._cache.trust import Verdict
from worker_cache._datasets import indexing
from worker_cache._datasets.jobs import WorkerSetup, run_one
from worker_cache._datasets.map_style import CachedDataset
from worker_cache._loader.order import Indices, as_list


def cached_in(dataset: Any) -> CachedDataset[Any] | None:
    """The cached dataset under any subsets, unless a subclass changes how it is read."""
    inner = indexing.unwrap_subsets(dataset)[1]
    if not isinstance(inner, CachedDataset):
        return None
    methods = ("__getitem__", "__getitems__")
    return inner if all(getattr(type(inner), name) is getattr(CachedDataset, name) for name in methods) else None


def _plain_cached(dataset: Any) -> CachedDataset[Any] | None:
    cached = cached_in(dataset)
    return cached if cached is not None and cached.transform is None else None


def collates_a_cache(loader: DataLoader[Any]) -> bool:
    """Whether the loader's batches are the default collation of a cached dataset's samples."""
    collates = loader.batch_sampler is not None and loader.collate_fn == default_collate
    return collates and cached_in(loader.dataset) is not None


def could_gather(loader: DataLoader[Any]) -> bool:
    return collates_a_cache(loader) and _plain_cached(loader.dataset) is not None


def _trusted_generation(dataset: Any) -> object:
    """Runs where decoding is allowed, after the user's `worker_init_fn`, which may have changed anything."""
    cached = _plain_cached(dataset)
    access = cached and cached._cache.trust.access(cached._source, settle=True)
    return access.folder.generation if access and access.verdict == Verdict.SETTLED else None


class Route:
    """Lives as long as its loader, so that what was learnt in one epoch serves the next."""

    def __init__(self) -> None:
        self._approved: tuple[object, ...] = ()
        self._gather: tuple[object, Gather] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Route, ()

    def open(self, loader: DataLoader[Any], first: Indices, *, may_check: bool = True) -> Reader | None:
        """A reader, if the batch `first` is stored and the cache is trusted or can be now."""
        cached = _plain_cached(loader.dataset) if could_gather(loader) else None
        folder = cached and cached._cache.site.folder()
        if cached is None or not folder:
            return None
        if not self._is_trusted(loader, cached, folder):
            if not may_check or not self._is_stored(loader, cached, folder, as_list(first)):
                return None
            self._check(loader, cached)
            folder = cached._cache.site.folder()
            if folder is None or not self._is_trusted(loader, cached, folder):
                return None
        key = (loader.num_workers > 0, dict(default_collate_fn_map))
        if self._gather is None or self._gather[0] != key:
            self._gather = (key, Gather(cached._cache, cached._source, as_worker=loader.num_workers > 0))
        return Reader(loader.dataset, cached, self._gather[1], folder)

    def _is_trusted(self, loader: DataLoader[Any], cached: CachedDataset[Any], folder: Folder) -> bool:
        if loader.worker_init_fn is not None and loader.num_workers:
            return self._approved == (folder.generation, cached._source.watch.changes(), loader.worker_init_fn)
        access = cached._cache.trust.known(cached._source)
        return access is not None and access.verdict == Verdict.SETTLED

    @staticmethod
    def _is_stored(loader: DataLoader[Any], cached: CachedDataset[Any], folder: Folder, batch: list[Any]) -> bool:
        with contextlib.suppress(Exception):  # a bad index is for a worker to raise, in its turn
            keys, _ = cached._keyed(indexing.through(indexing.unwrap_subsets(loader.dataset)[0], batch))
            return all(raw is not None for raw in folder.store.read(keys))
        return False

    def _check(self, loader: DataLoader[Any], cached: CachedDataset[Any]) -> None:
        access = cached._cache.trust.known(cached._source)
        if access is not None and access.verdict == Verdict.REJECTED:
            return
        setup = WorkerSetup(loader.num_workers, loader.worker_init_fn, loader.multiprocessing_context)
        try:
            generation = run_one(loader.dataset, setup, _trusted_generation)
        except Warning:
            raise
        except Exception:  # the loader's own workers will meet it too, and raise it where torch would
            return
        self._approved = (generation, cached._source.watch.changes(), loader.worker_init_fn)


class Reader:
    """Reads one epoch's batches, from any thread."""

    def __init__(self, dataset: Any, cached: CachedDataset[Any], gather: Gather, folder: Folder) -> None:
        self._cached, self._gather, self._folder = cached, gather, folder
        cached._require_same_parent()
        self._outer = indexing.unwrap_subsets(dataset)[0]
        self._subsets = [*self._outer, *cached._subsets]
        self._length = cached._cache.site.manifest.length or 0

    def _positions(self, batch: Indices) -> Positions | None:
        """The batch as dense keys, if that is what it is."""
        if isinstance(batch, list) or self._subsets:
            try:
                batch = np.frombuffer(array.array("q", indexing.through(self._subsets, as_list(batch))), np.int64)
            except (TypeError, OverflowError):
                return None
        return batch if batch.view(np.uint64).max() < self._length else None

    def read(self, batch: Indices) -> Any:
        """The collated batch, or None if it needs the usual path, which also raises whatever is wrong with it."""
        try:
            positions = self._positions(batch)
            if positions is not None:
                return self._gather.dense(self._folder, positions)
            return self._gather.any(self._folder, *self._cached._keyed(indexing.through(self._outer, as_list(batch))))
        except Warning:
            raise
        except Exception:
            return None

    def count(self, hits: int) -> None:
        self._cached._cache.site.run.count(hits, 0)
