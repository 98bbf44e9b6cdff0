"""Threads that run jobs. A `ThreadPoolExecutor` hangs after a Ctrl-C or a fork at the wrong moment."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from worker_cache._system import interrupts
from worker_cache._system.finalizers import WeakSet
from worker_cache._system.forks import ForkAware
from worker_cache._system.locks import poll

T = TypeVar("T")

_IDLE_SECONDS = 0.5
#: How long an exiting program waits for jobs. One that has stalled must not keep it alive.
_SECONDS_AT_EXIT = 5.0

_pools: WeakSet[Pool] = WeakSet()


class Job(Generic[T]):
    def __init__(self, function: Callable[[], T]) -> None:
        self._function: Callable[[], T] | None = function
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._pid = os.getpid()
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        function = self._function
        try:
            self._outcome = None if function is None else function(), None
        except BaseException as error:
            self._outcome = None, error
        self._function = None
        self._running.release()

    def cancel(self) -> None:
        """It is not run, unless it has begun."""
        self._function = None

    def wait(self, seconds: float | None = None) -> bool:
        """False if it has not ended in time. A forked child has none of the threads, so it runs the job itself."""
        if self._outcome is None and self._pid != os.getpid():
            self.run()
        return self._outcome is not None or self._running.acquire(timeout=-1 if seconds is None else seconds)

    def result(self) -> T:
        self.wait()
        assert self._outcome is not None
        result, error = self._outcome
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]


class Pool(ForkAware):
    """Its threads start with the first jobs, and end when they have been idle for a moment."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.after_fork()
        super().__init__()
        _pools.add(self)

    def after_fork(self) -> None:
        self._jobs: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()
        self._is_closed = False
        self._threads = 0

    def submit(self, function: Callable[..., T], *arguments: Any) -> Job[T]:
        job = Job(functools.partial(function, *arguments))
        with self.mutex:
            if self._threads < self._size and not self._is_closed:
                self._start_a_thread()
            if self._threads and not self._is_closed:
                self._jobs.put(job)
                return job
        job.run()
        return job

    def _start_a_thread(self) -> None:
        _wait_at_exit()
        # The system may refuse a thread, and so does Python while it exits.
        with interrupts.Deferred(), contextlib.suppress(RuntimeError):
            threading.Thread(target=self._serve, name="worker_cache", daemon=True).start()
            self._threads += 1

    def _serve(self) -> None:
        while True:
            if not self._run_a_job():
                with self.mutex:
                    if self._jobs.empty() or self._is_closed:
                        self._threads -= 1
                        return

    def _run_a_job(self) -> bool:
        try:
            job = self._jobs.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            return False
        if job is not None:
            job.run()
        return job is not None

    def close(self) -> None:
        """The threads end after the jobs that they have been given. Later jobs are run by whoever submits them."""
        with self.mutex:
            self._is_closed = True
            for _ in range(self._threads):
                self._jobs.put(None)

    def wait(self, seconds: float) -> None:
        """For the threads to end."""
        poll(lambda: not self._threads, seconds)


@functools.cache
def _wait_at_exit() -> None:
    """A thread that is still inside torch when the interpreter ends aborts the process."""
    atexit.register(_close_all)


def _close_all() -> None:
    for pool in _pools.values():
        pool.close()
        pool.wait(_SECONDS_AT_EXIT)
