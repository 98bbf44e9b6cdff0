"""Batches straight from the cache, with no worker process."""

from __future__ import annotations

import collections
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data import DataLoader

from worker_cache._cache.back_off import BackOff
from worker_cache._loader import obstacles
from worker_cache._loader.order import Indices, Order
from worker_cache._loader.reader import Reader
from worker_cache._loader.route import Route
from worker_cache._system import processes
from worker_cache._torch import loaders

#: A batch that is read faster than this is not worth handing to a thread.
_QUICK_SECONDS, _QUICK_FUSED_SECONDS = 8e-4, 3e-4
#: More threads than this copy no faster. Fused steps are bound by the CPU, and get one for each worker.
_MOST_THREADS = 4


class CacheSource:
    """Takes a batch from the order only if it can serve it.

    In place of workers, it reads as far ahead as they would, on threads. At the first batch that it cannot serve, it
    leaves them the rest of the epoch. With `num_workers=0` it decides for each batch, so that a change to the dataset
    shows in the very next one.
    """

    def __init__(self, loader: DataLoader[Any], route: Route, order: Order) -> None:
        if loader.num_workers and not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._loader, self._route, self._order = loader, route, order
        self._depth = (loader.prefetch_factor or 0) * loader.num_workers
        pins = loader.pin_memory and torch.accelerator.is_available()
        self._device = torch.accelerator.current_device_index() if pins else None
        self._attempts = BackOff()
        self._reader: Reader | None = None
        self._pool: ThreadPoolExecutor | None = None
        #: One for each upcoming batch. None stands for a batch that will be read when it is asked for.
        self._futures: collections.deque[Future[Any] | None] = collections.deque()

    def begin_epoch(self) -> bool:
        """Start reading ahead. False if the cache cannot serve this epoch."""
        self.close()
        upcoming = self._order.upcoming(self._depth)
        self._reader = self._route.open(self._loader, upcoming[0]) if upcoming else None
        if self._reader is not None:
            self._read_ahead(self._reader)
        return self._reader is not None

    def next_batch(self) -> Any:
        """None if the batch has to come from the dataset. Raises StopIteration at the end of the epoch."""
        return self._next_read_ahead() if self._depth else self._next_on_demand()

    def _next_on_demand(self) -> Any:
        upcoming = self._order.upcoming(1)
        if not upcoming:
            raise StopIteration
        if not self._attempts.is_due():
            return None
        reader = self._reader or self._route.open(self._loader, upcoming[0], is_first=self._order.is_at_its_start)
        # Looking at every member of a concatenation takes too long for each batch, so that is done for each epoch.
        self._reader = reader if reader is not None and reader.is_joint else None
        batch = None if reader is None else self._read(reader, upcoming[0], self._order.seed())
        if reader is not None and batch is None:
            self._give_up(reader, upcoming[0])
        self._attempts.note(worked=batch is not None)
        if reader is not None and batch is not None:
            reader.count_hits(self._order.take())
        return batch

    def _next_read_ahead(self) -> Any:
        reader = self._reader
        if reader is None:
            return None
        upcoming = self._read_ahead(reader)
        if not upcoming:
            self._stop_threads()
            raise StopIteration
        future = self._futures[0]
        batch = self._read(reader, upcoming[0], self._order.seed()) if future is None else future.result()
        if batch is None:
            self._stop_threads(wait=True)  # workers are about to be forked
            self._give_up(reader, upcoming[0])
            return None
        self._futures.popleft()
        reader.count_hits(self._order.take())
        self._read_ahead(reader)
        return batch

    def _give_up(self, reader: Reader, indices: Indices) -> None:
        self._reader = None
        self._route.obstacle = obstacles.NOT_BATCHABLE if reader.is_stored(indices) else obstacles.NOT_FILLED

    def _read_ahead(self, reader: Reader) -> collections.deque[Indices]:
        upcoming = self._order.upcoming(self._depth)
        while len(self._futures) < len(upcoming):
            ahead = len(self._futures)
            job = (self._read, reader, upcoming[ahead], self._order.seed(ahead))
            is_slow = self._route.typical_seconds > (_QUICK_FUSED_SECONDS if reader.fuses else _QUICK_SECONDS)
            self._futures.append(self._threads(reader).submit(*job) if is_slow or self._device is not None else None)
        return upcoming

    def _read(self, reader: Reader, indices: Indices, seed: int) -> Any:
        start = time.perf_counter()
        batch = reader.read(indices, seed)
        if batch is not None and self._device is not None:
            batch = loaders.pinned(batch)
        self._route.typical_seconds += (time.perf_counter() - start - self._route.typical_seconds) / 4
        return batch

    def _threads(self, reader: Reader) -> ThreadPoolExecutor:
        if self._pool is None:
            count = min(self._loader.num_workers, processes.usable_cpus())
            count = count if reader.fuses else min(count, _MOST_THREADS)
            self._pool = ThreadPoolExecutor(count, "worker_cache", _use_device, (self._device,))
        return self._pool

    def _stop_threads(self, wait: bool = False) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait, cancel_futures=True)
            self._pool = None
        self._futures.clear()

    def close(self) -> None:
        self._stop_threads()
        self._reader = None


def _use_device(device: int | None) -> None:
    if device is not None:
        torch.accelerator.set_device_index(device)  # or pinning would open a context on device 0
        torch.set_num_threads(1)  # as torch's own pinning thread does, or each copy would take every core
