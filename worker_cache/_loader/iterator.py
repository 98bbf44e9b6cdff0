"""The loader's iterator: an order, and the executors that turn its indices into batches.

Over cached datasets, every executor runs the same batch maker. Threads do so while all the work is ours. At the first
batch that needs the user's code, workers take the rest of the epoch, or the calling process does if there are none.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from worker_cache._batching.caches import Caches, caches_of
from worker_cache._batching.columns import ColumnCollator
from worker_cache._batching.maker import BatchMaker, Made
from worker_cache._codec.arrays import Allocate
from worker_cache._datasets.iterable import CachedIterableDataset
from worker_cache._loader import epochs, obstacles, resuming, stream_resume
from worker_cache._loader.approval import Approvals
from worker_cache._loader.bookmark import Bookmark
from worker_cache._loader.order import Order
from worker_cache._loader.stats import Meter
from worker_cache._loader.threads import Pace, Threads
from worker_cache._loader.through_torch import ThroughTorch
from worker_cache._loader.workers_copy import DatasetCopy
from worker_cache._system.buffers import BufferPool
from worker_cache._torch import loaders
from worker_cache._transport import collate, failures

#: With no workers, more caches than this are asked once for the epoch, or asking would take longer than the batches.
_MOST_CACHES_ASKED_FOR_EACH_BATCH = 8
_AS_THEY_ARE = contextlib.nullcontext()
_CHANGED_IN_AN_EPOCH = (
    "The dataset or its steps were changed after this epoch began. Its first batches were made without the change, "
    "and workers now make the rest with it. Make such a change before iter(loader)."
)


@dataclasses.dataclass
class History:
    """What a loader keeps from one epoch to the next. A pickled loader starts without it."""

    approvals: Approvals = dataclasses.field(default_factory=Approvals)
    pace: Pace = dataclasses.field(default_factory=Pace)
    memory: BufferPool | None = None
    columns: ColumnCollator | None = None
    #: Those of the latest epoch.
    caches: Caches | None = None
    order: Order | None = None
    meter: Meter | None = None
    #: Where to go on. It holds until a batch has been received, because a framework may make a spare iterator.
    bookmark: Bookmark | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return History, ()


def new_meter(loader: DataLoader[Any], caches: Caches | None) -> Meter:
    """With the route that the epoch is expected to take."""
    counts: Callable[[], tuple[int, int]] = (lambda: (0, 0)) if caches is None else caches.counts
    if isinstance(loader.dataset, CachedIterableDataset):
        counts = loader.dataset.__counts__
    obstacle = obstacles.obstacle_of(loader, caches)
    if obstacle is not None or caches is None:
        return Meter(_slow_route(loader), obstacle, counts)
    return Meter("gather" if caches.views[0].is_as_stored else "fused", None, counts)


def _slow_route(loader: DataLoader[Any]) -> str:
    return "workers" if loader.num_workers else "inline"


class BatchIterator(loaders.LikeTorchsIterator):
    """Lasts for one epoch, or for all of them if the workers are persistent."""

    def __init__(self, loader: DataLoader[Any], history: History) -> None:
        # A copy, because a loader with persistent workers holds its iterator, and a cycle would keep them alive.
        self._loader = loader = loaders.plain_copy(loader, _history=None)
        self._history = history
        if loader.num_workers and not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")
        caches = self._look_at_dataset()
        is_plain = caches is not None and not any(view.is_overridden for view in caches.views)
        self._has_maker = is_plain and loader.batch_sampler is not None
        self._order = Order(loader, history.order, for_maker=self._has_maker)
        self._torch = self._new_torch()
        self._threads: Threads | None = None
        self._inline: BatchMaker | None = None
        self._has_begun = self._is_closed = False
        #: The dataset as the threads, or else the running workers, have it.
        self._copy: DatasetCopy | None = None
        self._sampler_epochs: list[int] = []
        # The batches that are read ahead, the one that the loop has, and the one that it is letting go of.
        self._memory = history.memory = history.memory or BufferPool(
            (loader.prefetch_factor or 0) * loader.num_workers + 2
        )

    def _new_torch(self) -> ThroughTorch:
        return ThroughTorch(self._loader, self._order, self._caches if self._has_maker else None)

    def _look_at_dataset(self) -> Caches | None:
        caches = caches_of(self._loader.dataset)
        if caches is not None:
            caches.keep_mappings_of(self._history.caches)
        self._caches = self._history.caches = caches
        self._meter = new_meter(self._loader, caches)
        return caches

    def begin_epoch(self) -> None:
        start, history, loader = time.perf_counter(), self._history, self._loader
        if self._has_begun:
            self._look_at_dataset()
        if self._has_begun and history.bookmark is not None:
            # A resumed epoch starts as it would in a new program.
            self.close()
            self._torch, self._has_begun = self._new_torch(), False
        self._is_closed = False
        if self._caches is not None and loader.num_workers:
            self._caches.begin_epoch()
        mark, stream_start = history.bookmark and resuming.up_to_date(loader, history.bookmark), None
        if mark is not None and isinstance(loader.dataset, IterableDataset):
            mark, stream_start = stream_resume.resumed(loader, mark)
        self._order.workers = loader.num_workers if stream_start is None else stream_start.workers
        with self._order.beginning(mark, keeps_seeds=self._has_begun and loader.persistent_workers):
            if self._has_maker:
                self._start_with_maker()
            else:
                self._start_without_maker(stream_start)
        history.order, history.meter = self._order, self._meter
        self._has_begun = True
        self._sampler_epochs = self._current_sampler_epochs()
        self._meter.note_wait(start)

    def _current_sampler_epochs(self) -> list[int]:
        return epochs.numbers(epochs.announced_counters(self._loader))

    def _start_without_maker(self, stream_start: stream_resume.StreamStart | None) -> None:
        order = self._order
        if not self._has_begun and order.fresh_seed is not None and (order.workers or order.keeps_seeds):
            self._torch.reserve_seeds()
        if stream_start is None:
            self._torch.start()
        else:
            self._torch.resume_stream(stream_start)

    def _start_with_maker(self) -> None:
        loader = self._loader
        self._stop_threads()
        # These steps are in the order of torch's own, so that the random generators end up in the same state.
        self._order.restart()
        if not (self._has_begun and loader.persistent_workers):
            self._torch.reserve_seeds()
            if loader.num_workers:
                self._order.restart()
        self._inline = None
        if loader.num_workers:
            self._compare_with_workers()
            self._start_threads()
            if self._threads is None:
                self._leave_fast_route()
                self._torch.start()

    def _compare_with_workers(self) -> None:
        """Persistent workers keep the dataset as it was. Threads beside them would mix two states in one epoch."""
        assert self._caches is not None
        now = DatasetCopy(self._caches)
        if self._copy is None or not self._torch.has_workers:
            self._copy = now
        elif now.differs_from(self._copy):
            self._meter.obstacle = self._meter.obstacle or obstacles.OLD_COPY

    def _hand_over_to_workers(self) -> None:
        caches = None if self._torch.has_workers else caches_of(self._loader.dataset)
        if caches is not None and self._copy is not None:
            earlier, self._copy = self._copy, DatasetCopy(caches)
            if self._copy.differs_from(earlier):
                resuming.warn(_CHANGED_IN_AN_EPOCH)
        self._torch.start()

    def _start_threads(self) -> None:
        """They start only if all the work may be ours, and the caches need no more checks."""
        loader, caches, approvals = self._loader, self._caches, self._history.approvals
        if caches is None or self._meter.obstacle is not None:
            return
        upcoming = self._order.upcoming(1)
        generations = approvals.generations(loader, caches)
        if generations is None and upcoming and approvals.check(loader, caches, upcoming[0]):
            # The check may have shown that a dataset cannot be split, which gives it another cache.
            caches = self._look_at_dataset()
            is_ours = caches is not None and self._meter.obstacle is None
            generations = approvals.generations(loader, caches) if caches is not None and is_ours else None
        if caches is not None and generations is not None:
            maker = self._new_maker(caches)
            maker.admit_settled(generations)
            self._threads = Threads(loader, maker, self._order, self._history.pace, self._allocate(maker))

    def _new_maker(self, caches: Caches) -> BatchMaker:
        history, as_worker = self._history, self._loader.num_workers > 0
        if history.columns is None or not history.columns.is_still_right(as_worker=as_worker):
            history.columns = ColumnCollator(as_worker=as_worker)
        return BatchMaker(caches, collate.unwrapped(self._loader.collate_fn), history.columns)

    def _allocate(self, maker: BatchMaker) -> Allocate:
        """A gather is quickest into memory of its own, because it then is one call of NumPy."""
        return self._memory.take if maker.caches.fuses else None

    def _leave_fast_route(self, made: Made | None = None) -> None:
        self._meter.route = _slow_route(self._loader)
        self._meter.obstacle = self._meter.obstacle or obstacles.of_batch(made)

    def __next__(self) -> Any:
        if self._is_closed:
            raise StopIteration
        # When it resumes, Lightning makes the iterator first and calls `set_epoch` afterwards.
        is_resuming = self._history.bookmark is not None and self._history.order is self._order
        if is_resuming and self._sampler_epochs != self._current_sampler_epochs():
            self.begin_epoch()
        start = time.perf_counter()
        try:
            batch = self._next_batch()
        except StopIteration:
            self._order.finish()
            self._meter.finish()
            raise
        except Exception as error:
            if not failures.is_of_no_batch(error):
                self._order.receive()  # a loop may go on after a batch that has raised
            raise
        finally:
            self._meter.note_wait(start)
            # The iterator that the loop last took a batch from counts, unless a state has been loaded since.
            if is_resuming or self._history.bookmark is None:
                self._history.bookmark, self._history.order, self._history.meter = None, self._order, self._meter
        self._order.receive()
        self._meter.batches += 1
        return batch

    def _next_batch(self) -> Any:
        if self._has_maker and not self._loader.num_workers and self._inline is None:
            self._start_inline()
        if self._threads is not None:
            made = self._threads.next_batch()
            if made is not None and made.users_work is None:
                return made.batch
            self._threads = None
            self._leave_fast_route(made)
            if self._inline is None:
                self._hand_over_to_workers()
        # Any batch may turn out to draw, because a miss may show that the dataset does.
        with _AS_THEY_ARE if self._order.workers else self._order.drawing_inline():
            return self._torch.next_batch() if self._inline is None else self._next_inline(self._inline)

    def _start_inline(self) -> None:
        """At the first batch, because with no workers torch reads nothing earlier."""
        assert self._caches is not None
        if len(self._caches.views) > _MOST_CACHES_ASKED_FOR_EACH_BATCH:
            (self._look_at_dataset() or self._caches).begin_epoch()
            self._start_threads()
        self._inline = self._new_maker(self._caches)

    def _next_inline(self, maker: BatchMaker) -> Any:
        made = maker.make(self._order.take_task(), self._allocate(maker))
        if made.users_work is not None:
            self._leave_fast_route(made)
        return loaders.pinned(made.batch) if loaders.pins(self._loader) else made.batch

    def __len__(self) -> int:
        return len(self._order)

    def _stop_threads(self) -> None:
        if self._threads is not None:
            self._threads.close()
            self._threads = None

    def close(self) -> None:
        self._is_closed = True
        self._stop_threads()
        self._torch.close()

    def torchs_iterator(self) -> object:
        return self._torch.torchs_iterator

    @property
    def _num_yielded(self) -> int:
        return self._meter.batches
