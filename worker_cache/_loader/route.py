"""Decides whether a loader's batches can come straight from the cache."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable
from typing import Any

from torch.utils.data import DataLoader

from worker_cache._batching.caches import Caches, caches_of
from worker_cache._batching.fused.batches import FusedBatches
from worker_cache._batching.gather import Gather
from worker_cache._batching.view import CacheView
from worker_cache._cache.joint_fetch import JointFetcher, Part
from worker_cache._datasets.jobs import WorkerSetup, run_one
from worker_cache._loader import obstacles
from worker_cache._loader.order import Indices, as_list
from worker_cache._loader.reader import Reader
from worker_cache._system.buffers import BufferPool
from worker_cache._torch import loaders
from worker_cache._validity.policy import Verdict


def _approvals(indices: list[Any], caches: Caches) -> list[object]:
    """Runs where decoding is allowed, after the user's `worker_init_fn`, which may have changed anything."""
    groups = caches.by_member(indices)
    return [_approval(view, list(groups.get(number, {0: 0}).values())) for number, view in enumerate(caches.views)]


def _approval(view: CacheView, indices: list[Any]) -> object:
    if view.needs_proof:
        view = view.proved(indices)
    can_serve = (view.is_as_stored or view.fusion() is not None) and not view.needs_proof
    access = view.cache.guard.access(view.source, settle=True) if can_serve else None
    return _reading(view, access.folder.generation) if access and access.verdict == Verdict.SETTLED else None


def _reading(view: CacheView, generation: Hashable) -> object:
    """What decides the batches, in a form that can be compared between processes."""
    fusion = view.fusion()
    return generation, None if fusion is None else fusion.settings()


class Route:
    """Lives as long as its loader, so that what was learnt in one epoch serves the next."""

    def __init__(self) -> None:
        #: For each cache, what a worker has found after `worker_init_fn`.
        self._approved: dict[int, tuple[object, ...]] = {}
        self._maker: tuple[object, Gather | FusedBatches] | None = None
        self._joint: JointFetcher | None = None
        #: How long it takes to read a batch from the cache.
        self.typical_seconds = 0.0
        #: Why the last batch that could not be served was not.
        self.obstacle = obstacles.NOT_FILLED

    def open(self, loader: DataLoader[Any], indices: Indices, *, is_first: bool = True) -> Reader | None:
        """A reader, if the caches are trusted, or if this is an epoch's first batch, is stored, and passes a check."""
        caches = caches_of(loader.dataset)
        obstacle = obstacles.obstacle_of(loader, caches)
        self.obstacle = obstacle or obstacles.NOT_FILLED
        if obstacle is not None or caches is None:
            return None
        for view in caches.views if is_first else ():
            view.source.watch.begin_epoch()
        parts = self._trusted_parts(loader, caches)
        if parts is None and is_first and _is_worth_checking(loader, caches, as_list(indices)):
            self._check(loader, caches, as_list(indices))
            # The check may have shown that a dataset cannot be split, which gives it another cache.
            return self.open(loader, indices, is_first=False)
        if parts is None:
            return None
        joint = None if caches.bounds is None else self._joint_fetcher(parts)
        return Reader(caches, parts, joint, self._maker_for(loader, caches.views[0]))

    def _joint_fetcher(self, parts: list[Part]) -> JointFetcher:
        if self._joint is None or self._joint.parts != parts:
            self._joint = JointFetcher(parts)
        self._joint.begin_epoch()
        return self._joint

    def _maker_for(self, loader: DataLoader[Any], view: CacheView) -> Gather | FusedBatches:
        fusion, as_worker = view.fusion(), loader.num_workers > 0
        settings = (as_worker, loaders.collate_rules(), fusion and (fusion.split, fusion.settings()))
        if self._maker is None or self._maker[0] != settings:
            # The batches that are read ahead, the one that the loop has, and the one that it is letting go of.
            pool = BufferPool((loader.prefetch_factor or 0) * loader.num_workers + 2)
            fused = fusion and FusedBatches(fusion, pool.take, as_worker=as_worker)
            self._maker = (settings, fused or Gather(as_worker=as_worker))
        return self._maker[1]

    def _trusted_parts(self, loader: DataLoader[Any], caches: Caches) -> list[Part] | None:
        parts = []
        for number, view in enumerate(caches.views):
            generation = None if view.needs_proof else self._trusted_generation(loader, number, view)
            if generation is None:
                return None
            parts.append(Part(view.cache, view.source, generation, view.dense_limit))
        return parts

    def _trusted_generation(self, loader: DataLoader[Any], number: int, view: CacheView) -> Hashable:
        if not _has_worker_init(loader):
            access = view.cache.guard.known(view.source)
            return access.folder.generation if access is not None and access.verdict is Verdict.SETTLED else None
        folder = view.cache.location.folder()
        generation = None if folder is None else folder.generation
        wanted = (_reading(view, generation), view.source.watch.state(), loader.worker_init_fn)
        return generation if self._approved.get(number) == wanted else None

    def _check(self, loader: DataLoader[Any], caches: Caches, indices: list[Any]) -> None:
        setup = WorkerSetup(loader.num_workers, loader.worker_init_fn, loader.multiprocessing_context)
        try:
            approvals = run_one(caches, setup, functools.partial(_approvals, indices))
        except Warning:
            raise
        except Exception:  # the loader's own workers will meet it too, and raise it where torch would
            return
        for number, (view, approval) in enumerate(zip(caches.views, approvals, strict=False)):
            self._approved[number] = (approval, view.renewed().source.watch.state(), loader.worker_init_fn)


def _is_worth_checking(loader: DataLoader[Any], caches: Caches, batch: list[Any]) -> bool:
    with contextlib.suppress(Exception):  # a bad index is for a worker to raise, in its turn
        groups = caches.by_member(batch)
        return all(_holds(loader, caches.views[member], list(group.values())) for member, group in groups.items())
    return False


def _holds(loader: DataLoader[Any], view: CacheView, indices: list[Any]) -> bool:
    if not _has_worker_init(loader) and view.cache.guard.known(view.source) is None:
        return False
    return view.holds(indices)


def _has_worker_init(loader: DataLoader[Any]) -> bool:
    """Then only a worker knows what state the dataset is read in."""
    return loader.worker_init_fn is not None and loader.num_workers > 0
