"""Asks the disk for a batch's records as soon as its indices are drawn, before a worker gets to them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from worker_cache._batching import windows
from worker_cache._batching.view import CacheView
from worker_cache._records.fetch import Fetcher, fetcher_of

_BATCHES_BETWEEN_PROBES = 16


class ReadAhead(Iterator[Any]):
    """Wraps a batch sampler. While the page cache holds the data, it only probes now and then."""

    def __init__(self, sampler: Any, view: CacheView) -> None:
        self._sampler, self._view = sampler, view
        self._batches: Iterator[Any] = iter(())
        self._thread = ThreadPoolExecutor(1, "worker_cache")
        self._count = 0

    def __iter__(self) -> ReadAhead:
        self._batches = iter(self._sampler)
        return self

    def __next__(self) -> Any:
        indices = next(self._batches)
        folder = self._view.cache.location.opened
        if folder is not None and isinstance(indices, list):
            fetcher = fetcher_of(folder)
            if fetcher.is_cold or self._count % _BATCHES_BETWEEN_PROBES == 0:
                with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                    self._thread.submit(self._ask, fetcher, indices[:])
        self._count += 1
        return indices

    def _ask(self, fetcher: Fetcher, indices: list[Any]) -> None:
        """An error stays in its future: whatever is wrong is for the worker to raise."""
        keys = self._view.keyed(indices)[0]
        if fetcher.read_ahead(keys):
            windows.forget_checks(self._view.cache.shared, keys)
