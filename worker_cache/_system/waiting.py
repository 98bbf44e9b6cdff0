"""Makes many calls that may each wait for a disk or a network, all at once if they do."""

from __future__ import annotations

import contextlib
import functools
import queue
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from worker_cache._system.forks import ForkAware

T = TypeVar("T")
R = TypeVar("R")

#: A call that is quicker than this is not worth handing to a thread.
_SLOW_SECONDS = 1e-4
_THREADS, _IDLE_SECONDS = 16, 0.5
_CALLS_TIMED = 3

#: The place of each call, with its result and its seconds, or None if it has failed.
_Replies = queue.SimpleQueue[tuple[int, Any]]


class Waiting(ForkAware, Generic[T, R]):
    """Its threads start when calls have been slow, and end when they have been idle for a moment."""

    def __init__(self, function: Callable[[T], R]) -> None:
        self._function = function
        self._is_slow = False
        self.after_fork()
        super().__init__()

    def after_fork(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = 0

    def start(self, arguments: Sequence[T]) -> Callable[[], list[R]]:
        """Returns a function that gives the results. Slow calls go on meanwhile, so the caller may do other work."""
        with self.mutex:
            if not self._is_slow or len(arguments) < 2 or not self._has_threads_for(len(arguments)):
                return functools.partial(self._call_here, arguments)
            replies: _Replies = queue.SimpleQueue()
            for place, argument in enumerate(arguments):
                self._jobs.put((place, argument, replies))
        return functools.partial(self._collect, arguments, replies)

    def _has_threads_for(self, calls: int) -> bool:
        with contextlib.suppress(RuntimeError):  # the system may refuse a thread, and so does Python while it exits
            while self._threads < min(calls, _THREADS):
                threading.Thread(target=self._serve, name="worker_cache", daemon=True).start()
                self._threads += 1
        return self._threads > 0

    def _call_here(self, arguments: Sequence[T]) -> list[R]:
        """The first few show whether the rest are better left to threads."""
        was_slow, rest = self._is_slow, arguments[_CALLS_TIMED:]
        first = self._results_of(list(map(self._timed, arguments[:_CALLS_TIMED])))
        return first + (self.start(rest)() if self._is_slow and not was_slow else list(map(self._function, rest)))

    def _collect(self, arguments: Sequence[T], replies: _Replies) -> list[R]:
        timed = dict(replies.get() for _ in arguments)
        # A call that has failed is made again here, so that the caller gets its error.
        return self._results_of([timed[place] or self._timed(argument) for place, argument in enumerate(arguments)])

    def _timed(self, argument: T) -> tuple[R, float]:
        start = time.perf_counter()
        return self._function(argument), time.perf_counter() - start

    def _results_of(self, timed: list[tuple[R, float]]) -> list[R]:
        if timed:
            self._is_slow = statistics.median_low([seconds for _, seconds in timed]) > _SLOW_SECONDS
        return [result for result, _ in timed]

    def _serve(self) -> None:
        while True:
            try:
                place, argument, replies = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self.mutex:
                    if self._jobs.empty():
                        self._threads -= 1
                        return
                continue
            result = None
            with contextlib.suppress(Exception):
                result = self._timed(argument)
            replies.put((place, result))
