"""Makes many calls that may each wait for a disk or a network, all at once if they do."""

from __future__ import annotations

import contextlib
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
_THREADS, _IDLE_SECONDS = 32, 0.5
_CALLS_AT_ONCE, _CALLS_TIMED = 256, 3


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

    def map(self, arguments: Sequence[T]) -> list[R]:
        results: list[R] = []
        for start in range(0, len(arguments), _CALLS_AT_ONCE):
            some = arguments[start : start + _CALLS_AT_ONCE]
            if self._is_slow and len(some) > 1:
                timed = self._on_threads(some)
            else:
                timed = list(map(self._timed, some[:_CALLS_TIMED]))
            self._is_slow = statistics.median_low([seconds for _, seconds in timed]) > _SLOW_SECONDS
            results += [result for result, _ in timed]
            rest = some[len(timed) :]
            results += self.map(rest) if self._is_slow else map(self._function, rest)
        return results

    def _timed(self, argument: T) -> tuple[R, float]:
        start = time.perf_counter()
        return self._function(argument), time.perf_counter() - start

    def _on_threads(self, arguments: Sequence[T]) -> list[tuple[R, float]]:
        replies: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        with self.mutex:
            # The system may refuse a thread, and so does Python while it exits.
            with contextlib.suppress(RuntimeError):
                while self._threads < min(len(arguments), _THREADS):
                    threading.Thread(target=self._serve, name="worker_cache", daemon=True).start()
                    self._threads += 1
            if not self._threads:
                return list(map(self._timed, arguments))
            for place, argument in enumerate(arguments):
                self._jobs.put((place, argument, replies))
        results = dict(replies.get() for _ in arguments)
        # A call that has failed is made again here, so that the caller gets its error.
        return [results[place] or self._timed(argument) for place, argument in enumerate(arguments)]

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
