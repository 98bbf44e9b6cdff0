"""The loader's iterator: an order, and two sources that turn its indices into batches.

Each batch comes from the cache if it can, and otherwise from the dataset, by way of torch's loader.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from worker_cache._batching.caches import Caches, caches_of
from worker_cache._datasets.iterable import CachedIterableDataset
from worker_cache._loader import epochs, obstacles, resuming, stream_resume
from worker_cache._loader.bookmark import Bookmark
from worker_cache._loader.dataset_source import DatasetSource
from worker_cache._loader.gathering import CacheSource
from worker_cache._loader.order import Order
from worker_cache._loader.route import Route
from worker_cache._loader.stats import Meter
from worker_cache._torch import loaders


@dataclasses.dataclass
class History:
    """What a loader keeps from one epoch to the next. A pickled loader starts without it."""

    route: Route = dataclasses.field(default_factory=Route)
    #: Those of the latest epoch.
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


class BatchIterator(loaders.Closable, Iterator[Any]):
    """Lasts for one epoch, or for all of them if the workers are persistent."""

    def __init__(self, loader: DataLoader[Any], history: History) -> None:
        # A copy, because a loader with persistent workers holds its iterator, and a cycle would keep them alive.
        self._loader = loader = loaders.plain_copy(loader, _history=None)
        self._history = history
        caches = caches_of(loader.dataset)
        self._meter = new_meter(loader, caches)
        gathers = self._meter.obstacle is None
        self._order = Order(loader, history.order, for_gathering=gathers)
        self._cache = CacheSource(loader, history.route, self._order) if gathers else None
        self._dataset = DatasetSource(loader, caches, self._order)
        self._has_begun = False
        self._sampler_epochs: list[int] = []

    def begin_epoch(self) -> None:
        start, history, loader = time.perf_counter(), self._history, self._loader
        if self._has_begun:
            self._meter = new_meter(loader, caches_of(loader.dataset))
        if history.bookmark is not None and resuming.is_overtaken(loader, history.bookmark):
            history.bookmark = None
        mark, stream_start = history.bookmark, None
        if mark is not None and isinstance(loader.dataset, IterableDataset):
            stream_start = stream_resume.stream_start(loader, mark)
            mark = dataclasses.replace(mark, position=0 if stream_start is None else stream_start.position)
        history.order, history.meter = self._order, self._meter
        self._order.workers = loader.num_workers if stream_start is None else stream_start.workers
        with self._order.beginning(mark):
            if stream_start is not None:
                self._dataset.resume_stream(stream_start)
            else:
                self._start()
        self._has_begun = True
        self._sampler_epochs = self._current_sampler_epochs()
        self._meter.note_wait(start)

    def _current_sampler_epochs(self) -> list[int]:
        return epochs.numbers(epochs.announced_counters(self._loader))

    def _start(self) -> None:
        if self._cache is None:
            self._dataset.start()
            return
        # These steps are in the order of torch's own, so that the random generators end up in the same state.
        self._order.restart()
        if not self._loader.num_workers:
            self._cache.close()
            self._dataset.start()
            return
        if not self._has_begun:
            self._dataset.reserve_seeds()
            self._order.restart()
        self._dataset.is_started = False
        if not self._cache.begin_epoch():
            self._dataset.start()

    def __next__(self) -> Any:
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
        except Exception:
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
        if self._cache is not None:
            if (batch := self._cache.next_batch()) is not None:
                return batch
            self._meter.route = _slow_route(self._loader)
            self._meter.obstacle = self._meter.obstacle or self._history.route.obstacle
        return self._dataset.next_batch()

    def __len__(self) -> int:
        return len(self._order)

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()
        self._dataset.close()
