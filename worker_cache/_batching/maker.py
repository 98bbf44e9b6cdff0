"""The one way to make a batch: indices, then keys, then records, then the batch."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from worker_cache._batching import seeds
from worker_cache._batching.caches import Caches
from worker_cache._batching.columns import ColumnCollator
from worker_cache._batching.fused.fusion import Fusion
from worker_cache._batching.fused.programs import Batch
from worker_cache._batching.fused.whole_batches import FusedSamples
from worker_cache._batching.view import CacheView, have_same_steps
from worker_cache._cache.reader import Reader
from worker_cache._cache.windows import Windows
from worker_cache._codec import stacking
from worker_cache._codec.arrays import Allocate
from worker_cache._errors import GoesLive
from worker_cache._records.found import Found
from worker_cache._records.rows import Numbers, Rows, as_list
from worker_cache._source import placeholders


class Task(NamedTuple):
    """One batch to be made."""

    indices: Sequence[Any] | Numbers
    #: For its fused steps. Outside our loader there is none, and torch's generator decides.
    seed: int | None = None
    #: Differs from one epoch to the next. Outside our loader there is none, and a repeated index shows a new epoch.
    epoch: int | None = None


class UsersWork(enum.Enum):
    """Why a batch needs the user's code."""

    DECODING = enum.auto()
    SINGLE_SAMPLES = enum.auto()


class Made(NamedTuple):
    batch: Any
    rows: Rows
    users_work: UsersWork | None = None
    #: The known step, if any, that could not be fused on these images.
    left_out: str = ""


class BatchMaker:
    """Threads, workers and the calling process all run this. Several threads may call `make_from_stored` at once."""

    def __init__(
        self,
        caches: Caches,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        columns: ColumnCollator | None = None,
    ) -> None:
        """With no `collate_fn`, a batch is a list of samples. `columns` stands in for it if it is the default one."""
        self._collate_fn = collate_fn
        self._columns = columns if collate_fn is default_collate else None
        self._use(caches)

    def _use(self, caches: Caches) -> None:
        self.caches, self._views, self._keys = caches, list(caches.views), caches.keys()
        self._reader = Reader(len(caches.views), caches.records)
        self._epoch: int | None = None

    def make(self, task: Task, allocate: Allocate = None) -> Made:
        """The batch, from the dataset as it is now. `allocate` gives the memory for what no user's code gets to see."""
        while True:
            try:
                return self._make(task, allocate)
            except GoesLive:
                self._use(self.caches.with_views([view.renewed() for view in self._views]))

    def _make(self, task: Task, allocate: Allocate) -> Made:
        rows, views = self._admit(task)
        if views and all(view.live for view in views):
            samples = self._finished([None] * len(rows.keys), rows, views, 0)
            return self._collated(samples, Found(rows, None, []), allocate)
        seed = task.seed
        if seed is None:
            seed = seeds.drawn() if any(view.fusion for view in views) else 0
        may_skip_user_code = views and all(view.may_skip_user_code for view in views) and have_same_steps(views)

        def build(found: Found) -> Made:
            try:
                made = self._in_one_piece(found, views[0].fusion, seed, allocate) if may_skip_user_code else None
                return made or self._sample_by_sample(found, views, seed, allocate)
            finally:
                self.caches.count(rows, found.decoded)

        return self._reader.read(rows, build, self._fill)

    def admit_settled(self, generations: Sequence[Hashable]) -> None:
        """Prepare `make_from_stored` for an epoch. The caches must need no more checks, and have the same steps."""
        self.caches.records.look_again()
        for number, (view, generation) in enumerate(zip(self._views, generations, strict=True)):
            self._reader.admit_settled(number, view.part, generation)

    def make_from_stored(self, tasks: Sequence[Task], allocate: Allocate = None) -> list[Made]:
        """The same with no decoding, unfused step or `collate_fn`, and so with no batch where one is needed.

        It counts no hits. Several batches are made at once, because for small samples that spares half of the work.
        """

        def build_one(found: Found, task: Task) -> Made:
            made = None if found.missing else self._in_one_piece(found, self._views[0].fusion, task.seed or 0, allocate)
            return made or self._with_users_work(None, found.rows, has_misses=bool(found.missing))

        def build(found: Found) -> list[Made]:
            if len(tasks) == 1:
                return [build_one(found, tasks[0])]
            bounds = itertools.pairwise(itertools.accumulate((len(task.indices) for task in tasks), initial=0))
            batches = [Batch(len(task.indices), task.seed or 0) for task in tasks]
            together = self._from_columns(found, self._views[0].fusion, batches, allocate)
            if together is not None:
                return [Made(batch, found.rows.between(*each)) for batch, each in zip(together, bounds, strict=True)]
            return [build_one(found.between(*each), task) for each, task in zip(bounds, tasks, strict=True)]

        return self._reader.read(self._keys.rows(_joined([task.indices for task in tasks])), build)

    def _admit(self, task: Task) -> tuple[Rows, list[CacheView]]:
        """The batch's rows, and the caches that they lie in, each of which has been asked whether it may be read."""
        if task.epoch != self._epoch:
            self._epoch = task.epoch
            self.caches.begin_epoch()
        rows, views = self._keys.rows(task.indices), []
        for number, places in rows.by_cache().items():
            earlier = self._views[number]
            # Outside our loader, a maker is made for each read.
            view = earlier if task.epoch is None else earlier.renewed()
            if view.has_unproven_split:
                view = view.prove_split(rows.arguments_at([places[0], places[-1]]))
            self._views[number] = view
            if view.cache is not earlier.cache or view.subsets != earlier.subsets:
                self._use(self.caches.with_views(self._views))
                return self._admit(task)
            if view.has_unproven_split or view.live:
                self._reader.admit_settled(number, view.part, None)
            else:
                self._reader.admit(number, view.part, rows.keys_at(places) if task.epoch is None else ())
            views.append(view)
        return rows, views

    def _fill(self, found: Found) -> None:
        for place in list(found.missing):
            view = self._views[found.rows.cache_at(place)]
            if view.live:
                found.samples[place] = None
                found.missing.remove(place)
            # The proof has found no sample that decodes, so this most likely raises the reason.
            elif view.has_unproven_split:
                found.samples[place] = view.source.decode(*found.rows.arguments_at([place]))
                found.missing.remove(place)
        self._reader.fill(found)

    def _from_columns(
        self, found: Found, fusion: Fusion | None, batches: list[Batch], allocate: Allocate
    ) -> list[Any] | None:
        if self._columns is None or (bodies := found.bodies()) is None:
            return None
        return self._columns.collate(bodies, fusion, batches, allocate)

    def _in_one_piece(self, found: Found, fusion: Fusion | None, seed: int, allocate: Allocate) -> Made | None:
        """Gather or fuse the whole batch at once. None if that cannot be done."""
        work = UsersWork.DECODING if found.samples else None
        if (batches := self._from_columns(found, fusion, [Batch(len(found.rows.keys), seed)], allocate)) is not None:
            return Made(batches[0], found.rows, work)
        stored = None if fusion is None else self._reader.samples(found)
        if fusion is None or stored is None:
            return None
        fused = FusedSamples.of(fusion, stored, seed, None if self._columns is None else allocate)
        if fused is None:
            return None
        if self._columns is None:
            return self._collated(fused.one_by_one(), found, allocate)
        rests = stacking.collate(default_collate, fused.rests, allocate)
        return Made(fused.put_into(rests), found.rows, work)

    def _sample_by_sample(self, found: Found, views: list[CacheView], seed: int, allocate: Allocate) -> Made:
        # With no step to take a part of a large sample, a window would only be copied out whole.
        windows = None if all(view.is_as_stored for view in views) else Windows()
        samples = self._finished(self._stored_samples(found, views, windows), found.rows, views, seed)
        if windows:
            samples = [placeholders.with_leaves(sample, windows.copied_out) for sample in samples]
            windows.close(samples)
        return self._collated(samples, found, allocate)

    def _stored_samples(self, found: Found, views: list[CacheView], windows: Windows | None) -> list[Any]:
        if self._columns is not None and found.is_all_in_block and not any(view.fusion for view in views):
            bodies = found.bodies()
            if bodies is not None and (samples := self._columns.small_samples(bodies)) is not None:
                return samples
        return self._reader.all_samples(found, windows)

    def _finished(self, stored: list[Any], rows: Rows, views: list[CacheView], seed: int) -> list[Any]:
        """Each sample's steps draw their random numbers before the next sample's, as without a cache."""
        caches = [rows.caches] * len(stored) if isinstance(rows.caches, int) else rows.caches.tolist()
        samples = enumerate(zip(caches, stored, as_list(rows.arguments), strict=True))
        with contextlib.ExitStack() as hooks:
            for view in views:
                if view.live and not view.live.calls.is_resting:
                    hooks.enter_context(view.live.calls.hooks)
            return [
                self._views[cache].finish(sample, argument, seed, place) for place, (cache, sample, argument) in samples
            ]

    def _collated(self, samples: list[Any], found: Found, allocate: Allocate) -> Made:
        batch = samples if self._collate_fn is None else stacking.collate(self._collate_fn, samples, allocate)
        return self._with_users_work(batch, found.rows, has_misses=bool(found.samples))

    def _with_users_work(self, batch: Any, rows: Rows, *, has_misses: bool) -> Made:
        if has_misses:
            return Made(batch, rows, UsersWork.DECODING)
        fusion = self._views[0].fusion
        return Made(batch, rows, UsersWork.SINGLE_SAMPLES, "" if fusion is None else fusion.left_out())


def _joined(batches: list[Sequence[Any] | Numbers]) -> Sequence[Any] | Numbers:
    """The batches of one epoch are all arrays, or all lists."""
    if len(batches) == 1:
        return batches[0]
    return np.concatenate(batches) if isinstance(batches[0], np.ndarray) else list(itertools.chain(*batches))
