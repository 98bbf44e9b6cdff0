"""Makes many calls that may each wait for a disk or a network, all at once if they do."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from worker_cache._system.pools import Pool

T = TypeVar("T")
R = TypeVar("R")

#: A call that is quicker than this is not worth handing to a thread.
_SLOW_SECONDS = 1e-4
_THREADS = 16
_CALLS_TIMED = 3


class Waiting(Generic[T, R]):
    def __init__(self, function: Callable[[T], R]) -> None:
        self._function = function
        self._is_slow = False
        self._pool = Pool(_THREADS)

    def start(self, arguments: Sequence[T]) -> Callable[[], list[R]]:
        """Returns a function that gives the results. Slow calls go on meanwhile, so the caller may do other work."""
        if not self._is_slow or len(arguments) < 2:
            return functools.partial(self._call_here, arguments)
        jobs = [self._pool.submit(self._timed, argument) for argument in arguments]
        return lambda: self._results_of([job.result() for job in jobs])

    def _call_here(self, arguments: Sequence[T]) -> list[R]:
        """The first few show whether the rest are better left to threads."""
        was_slow, rest = self._is_slow, arguments[_CALLS_TIMED:]
        first = self._results_of(list(map(self._timed, arguments[:_CALLS_TIMED])))
        return first + (self.start(rest)() if self._is_slow and not was_slow else list(map(self._function, rest)))

    def _timed(self, argument: T) -> tuple[R, float]:
        start = time.perf_counter()
        return self._function(argument), time.perf_counter() - start

    def _results_of(self, timed: list[tuple[R, float]]) -> list[R]:
        if timed:
            self._is_slow = statistics.median_low([seconds for _, seconds in timed]) > _SLOW_SECONDS
        return [result for result, _ in timed]
