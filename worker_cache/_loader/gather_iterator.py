"""An epoch without workers: batches are read from the cache, and workers take over at the first that cannot be.

It draws seeds and indices exactly when torch's iterators do, so that the random state comes out the same.
"""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data import DataLoader, _utils
from torch.utils.data.dataloader import _BaseDataLoaderIter

from worker_cache._loader import order
from worker_cache._loader.order import Indices, as_list
from worker_cache._loader.read_ahead import ReadAhead
from worker_cache._loader.route import Reader, Route
from worker_cache._system import processes
from worker_cache._transport.workers import WorkerIterator, variant_of

#: A batch that is read faster than this is not worth handing to a thread.
_QUICK_SECONDS = 8e-4
_MOST_THREADS = 4


class _Rest:
    """The batch sampler of the workers that take over: what is left of the epoch."""

    batches: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.batches


class _GatherIterator(_BaseDataLoaderIter):
    def __init__(self, loader: DataLoader[Any], route: Route) -> None:
        super().__init__(loader)
        self._route = route
        self._loader = variant_of(loader)  # not the loader itself, which holds a persistent iterator
        self._device = torch.accelerator.current_device_index() if self._pin_memory else None

    def _pinned(self, batch: Any) -> Any:
        if self._device is None or batch is None:
            return batch
        return _utils.pin_memory.pin_memory(batch)


class InlineGatherIterator(_GatherIterator):
    """For `num_workers=0`, where a change to the dataset shows in the very next batch."""

    def __init__(self, loader: DataLoader[Any], route: Route) -> None:
        super().__init__(loader, route)
        if self._timeout:
            raise AssertionError("timeout needs num_workers > 0")
        self._fetcher = _utils.fetch._MapDatasetFetcher(self._dataset, True, self._collate_fn, self._drop_last)
        self._batches = order.batches(self._index_sampler, self._sampler_iter)
        self._failures = 0

    def __next__(self) -> Any:
        indices = next(self._batches)
        # While the cache fills, or for samples that cannot be gathered, try less and less often.
        due = self._failures & (self._failures - 1) == 0
        reader = self._route.open(self._loader, indices, may_check=not self._num_yielded) if due else None
        batch = reader and reader.read(indices)
        if reader is None or batch is None:
            self._failures += 1
            batch = self._fetcher.fetch(as_list(indices))
        else:
            self._failures = 0
            reader.count(len(indices))
        self._num_yielded += 1
        return self._pinned(batch)


class ThreadedGatherIterator(_GatherIterator):
    _pool: ThreadPoolExecutor | None = None

    def __init__(self, loader: DataLoader[Any], route: Route) -> None:
        super().__init__(loader, route)
        if not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._depth = loader.prefetch_factor * loader.num_workers
        self._pending: collections.deque[tuple[Indices, Future[Any] | None]] = collections.deque()
        self._reader: Reader | None = None
        self._rest = _Rest()
        self._workers: WorkerIterator | None = None
        self._seconds = 0.0
        self._reset(loader, first_iter=True)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._stop_threads()
        super()._reset(loader, first_iter)
        self._batches = order.batches(self._index_sampler, self._sampler_iter)
        batches = list(itertools.islice(self._batches, self._depth))
        self._reader = self._route.open(self._loader, batches[0]) if batches else None
        self._pending.clear()
        for indices in batches:
            self._schedule(indices)
        if self._reader is None:
            self._hand_over()

    def _schedule(self, indices: Indices) -> None:
        future = None
        if self._reader is not None and self._seconds > _QUICK_SECONDS:
            if self._pool is None:
                threads = min(self._num_workers, processes.usable_cpus(), _MOST_THREADS)
                self._pool = ThreadPoolExecutor(threads, "worker_cache", _use_device, (self._device,))
            future = self._pool.submit(self._read, self._reader, indices)
        self._pending.append((indices, future))

    def _read(self, reader: Reader, indices: Indices) -> Any:
        start = time.perf_counter()
        batch = self._pinned(reader.read(indices))
        self._seconds += (time.perf_counter() - start - self._seconds) / 4
        return batch

    def __next__(self) -> Any:
        if self._reader is not None:
            if not self._pending:
                self._stop_threads()
                raise StopIteration
            indices, future = self._pending[0]
            batch = self._read(self._reader, indices) if future is None else future.result()
            if batch is not None:
                self._pending.popleft()
                self._reader.count(len(indices))
                if (following := next(self._batches, None)) is not None:
                    self._schedule(following)
                self._num_yielded += 1
                return batch
            self._hand_over()
        batch = next(iter(()) if self._workers is None else self._workers)
        self._num_yielded += 1
        return batch

    def _hand_over(self) -> None:
        self._stop_threads(wait=True)
        self._rest.batches = map(as_list, itertools.chain([indices for indices, _ in self._pending], self._batches))
        self._pending.clear()
        self._reader = None
        view = variant_of(
            self._loader, batch_sampler=self._rest, generator=torch.Generator(), pin_memory=self._pin_memory
        )
        if self._workers is None:
            self._workers = WorkerIterator(view, int(self._base_seed), ReadAhead(self._dataset))
        else:
            self._workers._reset(view)

    def _stop_threads(self, wait: bool = False) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait, cancel_futures=True)
            self._pool = None

    def _shutdown_workers(self) -> None:
        """Frameworks call this on torch's iterator to end it early."""
        self._stop_threads()
        if self._workers is not None:
            self._workers._shutdown_workers()


def _use_device(device: int | None) -> None:
    if device is not None:
        torch.accelerator.set_device_index(device)  # or pinning would open a context on device 0
