"""Runs the batch maker on threads, for as long as all the work is ours."""

from __future__ import annotations

import dataclasses
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data import DataLoader

from worker_cache._batching.maker import BatchMaker, Made, Task
from worker_cache._loader.order import Order
from worker_cache._system import processes
from worker_cache._system.buffers import BufferPool
from worker_cache._torch import loaders

#: A batch that is made faster than this is not worth handing to a thread.
_QUICK_SECONDS, _QUICK_FUSED_SECONDS = 8e-4, 3e-4
#: More threads than this copy no faster. Fused steps are bound by the CPU, and get one for each worker.
_MOST_THREADS = 4


@dataclasses.dataclass
class Pace:
    """How long a batch has taken lately. It is kept from one epoch to the next."""

    seconds: float = 0.0


class Threads:
    """Takes the place of the workers for one epoch, and reads as far ahead as they would.

    It takes a batch from the order only once that has been made, so that another executor can go on at any batch.
    """

    def __init__(
        self, loader: DataLoader[Any], maker: BatchMaker, order: Order, pace: Pace, memory: BufferPool
    ) -> None:
        self._maker, self._order, self._pace = maker, order, pace
        self._depth = (loader.prefetch_factor or 0) * loader.num_workers
        self._device = torch.accelerator.current_device_index() if loaders.pins(loader) else None
        fuses = maker.caches.views[0].fusion is not None
        self._quick_seconds = _QUICK_FUSED_SECONDS if fuses else _QUICK_SECONDS
        self._thread_count = loader.num_workers if fuses else min(loader.num_workers, _MOST_THREADS)
        # A gather is quickest into memory of its own, because it then is one call that leaves the GIL to others.
        self._allocate = memory.take if fuses else None
        self._pool: ThreadPoolExecutor | None = None
        #: By their number in the epoch. A batch that has none is made when it is asked for.
        self._futures: dict[int, Future[Made | None]] = {}
        self._read_ahead()

    def next_batch(self) -> Made | None:
        """A batch that cannot be made here gives None, or says what it needs. Raises StopIteration at the end."""
        if not self._order.upcoming(self._depth or 1):
            self.close()
            raise StopIteration
        future = self._futures.pop(self._order.taken, None)
        try:
            made = self._make(self._order.task()) if future is None else future.result()
        except Exception:
            self._order.take()  # the epoch goes on after it
            raise
        if made is None or made.users_work is not None:
            self.close(wait=True)  # workers are about to be forked
            return made
        self._order.take()
        self._maker.caches.count(made.rows)
        self._read_ahead()
        return made

    def _read_ahead(self) -> None:
        upcoming = self._order.upcoming(self._depth)
        if self._pace.seconds > self._quick_seconds or self._device is not None:
            taken = self._order.taken
            for ahead in range(min(len(upcoming), self._depth)):
                if taken + ahead not in self._futures:
                    self._futures[taken + ahead] = self._threads().submit(self._make, self._order.task(ahead))

    def _make(self, task: Task) -> Made | None:
        start = time.perf_counter()
        try:
            made = self._maker.make_from_stored(task, self._allocate)
        except Warning:
            raise
        except Exception:  # the next executor raises it, where torch would
            return None
        if made.users_work is None and self._device is not None:
            made = made._replace(batch=loaders.pinned(made.batch))
        self._pace.seconds += (time.perf_counter() - start - self._pace.seconds) / 4
        return made

    def _threads(self) -> ThreadPoolExecutor:
        if self._pool is None:
            count = min(self._thread_count, processes.usable_cpus())
            self._pool = ThreadPoolExecutor(count, "worker_cache", _use_device, (self._device,))
        return self._pool

    def close(self, *, wait: bool = False) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait, cancel_futures=True)
            self._pool = None
        self._futures.clear()


def _use_device(device: int | None) -> None:
    if device is not None:
        torch.accelerator.set_device_index(device)  # or pinning would open a context on device 0
        torch.set_num_threads(1)  # as torch's own pinning thread does, or each copy would take every core
