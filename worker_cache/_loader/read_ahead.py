"""Asks the disk for a batch's records as soon as its indices are drawn, before a worker gets to them."""

from __future__ import annotations

from collections.abc import Iterator

from worker_cache._batching.caches import Caches
from worker_cache._batching.maker import Task
from worker_cache._loader.order import Order
from worker_cache._system.pools import Pool

_BATCHES_BETWEEN_PROBES = 16


class ReadAhead(Iterator[Task]):
    """The workers' batch sampler, which goes on wherever the order stands. Over a warm page cache it only probes."""

    def __init__(self, order: Order, caches: Caches) -> None:
        self._order, self._caches = order, caches
        self._thread = Pool(1)
        self._count = 0

    def __next__(self) -> Task:
        task = self._order.take_task()
        if self._caches.records.is_cold or self._count % _BATCHES_BETWEEN_PROBES == 0:
            # An error stays in its job: whatever is wrong is for the worker to raise.
            self._thread.submit(self._caches.read_ahead, task.indices)
        self._count += 1
        return task
