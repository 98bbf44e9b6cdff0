"""Decides whether a loader's batches can come straight from the cache, and reads them if so."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch.utils.data import DataLoader, default_collate

from worker_cache._cache.fetch import Builder, fetcher_of
from worker_cache._cache.gather import Gather
from worker_cache._cache.policy import Verdict
from worker_cache._datasets.jobs import WorkerSetup, run_one
from worker_cache._datasets.view import CacheView, view_of
from worker_cache._disk.folder import Folder
from worker_cache._loader.order import Indices, as_list
from worker_cache._pipelines.fusing.batches import FusedBatches
from worker_cache._system.buffers import BufferPool
from worker_cache._torch import loaders


def _collated_view(loader: DataLoader[Any]) -> CacheView | None:
    collates = loader.batch_sampler is not None and loader.collate_fn == default_collate
    view = view_of(loader.dataset) if collates else None
    return view if view is not None and not view.is_overridden else None


def _gatherable_view(loader: DataLoader[Any]) -> CacheView | None:
    view = _collated_view(loader)
    return view if view is not None and _needs_no_worker(view) else None


def _needs_no_worker(view: CacheView) -> bool:
    fusion = view.fusion()
    return view.is_as_stored if fusion is None else fusion.could_make_batches


def fuses(loader: DataLoader[Any]) -> bool:
    """Whether the loader reads batches of a dataset that has `fuse=True`."""
    view = None if loader.batch_sampler is None else view_of(loader.dataset)
    return view is not None and view.fuses and not view.is_overridden


def collates_a_cache(loader: DataLoader[Any]) -> bool:
    """Whether the loader's batches are the default collation of a cached dataset's samples."""
    return _collated_view(loader) is not None


def could_gather(loader: DataLoader[Any]) -> bool:
    return _gatherable_view(loader) is not None


def _approval(indices: list[Any], view: CacheView) -> object:
    """Runs where decoding is allowed, after the user's `worker_init_fn`, which may have changed anything."""
    if view.needs_proof:
        view = view.proved(indices)
    can_serve = _needs_no_worker(view) and not view.needs_proof
    access = view.cache.trust.access(view.source, settle=True) if can_serve else None
    return _reading(view, access.folder) if access and access.verdict == Verdict.SETTLED else None


def _reading(view: CacheView, folder: Folder) -> object:
    """What decides the batches, in a form that can be compared between processes."""
    fusion = view.fusion()
    return folder.generation, None if fusion is None else fusion.settings()


class Route:
    """Lives as long as its loader, so that what was learnt in one epoch serves the next."""

    def __init__(self) -> None:
        self._approved: tuple[object, ...] = ()
        self._maker: tuple[object, Gather | FusedBatches] | None = None
        #: How long it takes to read a batch from the cache.
        self.typical_seconds = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Route, ()

    def open(self, loader: DataLoader[Any], indices: Indices, *, is_first: bool = True) -> Reader | None:
        """A reader, if the cache is trusted, or if this is an epoch's first batch, is stored, and passes a check."""
        view = _gatherable_view(loader)
        if view is None:
            return None
        if is_first:
            view.source.watch.begin_epoch()
        folder = self._trusted_folder(loader, view)
        if folder is None and is_first and self._is_worth_checking(loader, view, as_list(indices)):
            self._check(loader, view, as_list(indices))
            view = view.renewed()
            folder = self._trusted_folder(loader, view)
        return None if folder is None else Reader(view, folder, self._maker_for(loader, view))

    def _maker_for(self, loader: DataLoader[Any], view: CacheView) -> Gather | FusedBatches:
        fusion, as_worker = view.fusion(), loader.num_workers > 0
        settings = (as_worker, loaders.collate_rules(), fusion and (fusion.split, fusion.settings()))
        if self._maker is None or self._maker[0] != settings:
            # The batches that are read ahead, the one that the loop has, and the one that it is letting go of.
            pool = BufferPool((loader.prefetch_factor or 0) * loader.num_workers + 2)
            fused = fusion and FusedBatches(fusion, pool.take, as_worker=as_worker)
            self._maker = (settings, fused or Gather(as_worker=as_worker))
        return self._maker[1]

    def _trusted_folder(self, loader: DataLoader[Any], view: CacheView) -> Folder | None:
        if view.needs_proof:
            return None
        if not _has_worker_init(loader):
            access = view.cache.trust.known(view.source)
            return access.folder if access is not None and access.verdict is Verdict.SETTLED else None
        folder = view.cache.location.folder()
        wanted = (folder and _reading(view, folder), view.source.watch.state(), loader.worker_init_fn)
        return folder if self._approved == wanted else None

    @staticmethod
    def _is_worth_checking(loader: DataLoader[Any], view: CacheView, batch: list[Any]) -> bool:
        if not _has_worker_init(loader) and view.cache.trust.known(view.source) is None:
            return False
        folder = view.cache.location.folder()
        with contextlib.suppress(Exception):  # a bad index is for a worker to raise, in its turn
            return folder is not None and None not in fetcher_of(folder).fetch(view.keyed(batch)[0]).records
        return False

    def _check(self, loader: DataLoader[Any], view: CacheView, indices: list[Any]) -> None:
        setup = WorkerSetup(loader.num_workers, loader.worker_init_fn, loader.multiprocessing_context)
        try:
            approval = run_one(view, setup, functools.partial(_approval, indices))
        except Warning:
            raise
        except Exception:  # the loader's own workers will meet it too, and raise it where torch would
            return
        self._approved = (approval, view.source.watch.state(), loader.worker_init_fn)


def _has_worker_init(loader: DataLoader[Any]) -> bool:
    """Then only a worker knows what state the dataset is read in."""
    return loader.worker_init_fn is not None and loader.num_workers > 0


class Reader:
    """Reads collated batches from a trusted folder, on any thread."""

    def __init__(self, view: CacheView, folder: Folder, maker: Gather | FusedBatches) -> None:
        self._view, self._folder, self._maker = view, folder, maker
        self.fuses = isinstance(maker, FusedBatches)

    def _builder(self, seed: int) -> Builder:
        maker = self._maker
        if isinstance(maker, Gather):
            return Builder(maker)
        return Builder(functools.partial(maker.from_alike, seed), functools.partial(maker.from_records, seed))

    def read(self, indices: Indices, seed: int) -> Any:
        """The batch, or None if it has to come from the dataset, which also raises whatever is wrong with it."""
        view = self._view
        try:
            keys, arguments = view.keyed_for_gathering(indices)
            return view.cache.fetch(view.source, self._folder, keys, arguments, self._builder(seed)).built
        except Warning:
            raise
        except Exception:
            return None

    def count_hits(self, indices: Indices) -> None:
        self._view.cache.shared.count(len(indices), 0)
