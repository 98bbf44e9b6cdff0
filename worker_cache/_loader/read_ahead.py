"""Asks the disk for a batch's records as soon as its indices are drawn, before a worker gets to them."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from worker_cache._datasets import indexing
from worker_cache._store.mmap_store import MmapStore
from worker_cache._system import limits

_BATCHES_BETWEEN_PROBES = 16


class ReadAhead:
    """Call it with each batch of indices. While the page cache holds the data, it only probes now and then."""

    def __init__(self, dataset: Any) -> None:
        self._subsets, self._cached = indexing.unwrap_subsets(dataset)
        self._thread = ThreadPoolExecutor(1, "worker_cache")
        self._cold = True
        self._batches = 0

    def __call__(self, indices: Any) -> None:
        self._batches += 1
        if type(indices) is list and (self._cold or self._batches % _BATCHES_BETWEEN_PROBES == 0):
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                self._thread.submit(self._advise, indices[:])

    def _advise(self, indices: list[Any]) -> None:
        """An error stays in its future: whatever is wrong is for the worker to raise."""
        folder = self._cached._cache.site.opened
        if folder is not None and isinstance(folder.store, MmapStore):
            before = limits.blocks_read()
            keys = self._cached._keyed(indexing.through(self._subsets, indices))[0]
            folder.store.will_need(folder.store.locate(keys))
            self._cold = limits.blocks_read() > before
