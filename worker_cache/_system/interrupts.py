"""Holds Ctrl-C back while code runs that would lose it, or that it would leave with a lock held."""

from __future__ import annotations

import _thread as native_threads
import contextlib
import inspect
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.queues import Queue
from types import FrameType
from typing import Any

#: The second is how programs limit their time. Windows lacks it.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGALRM") if hasattr(signal, name)]


class _Thread(threading.local):
    allows_interrupts = False


_thread = _Thread()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """For the user's own code inside `Deferred`, because that may take any time."""
    try:
        _thread.allows_interrupts = True
        yield
    finally:
        _thread.allows_interrupts = False


class Deferred:
    """The first interrupt inside the `with` block is handled at its end. A second one is handled at once."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._waiting: list[int] = []
        #: The process in which interrupts wait. A child that is forked meanwhile handles its own at once.
        self._pid: int | None = None

    def __enter__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        try:
            for number in _SIGNALS if is_main else ():
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._on_signal)
            self._pid = os.getpid()
        except BaseException:
            self._restore()
            raise

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._pid == os.getpid() and not self._waiting and not _thread.allows_interrupts:
            self._waiting.append(number)
        else:
            self._handlers[number](number, frame)

    def _restore(self) -> None:
        for number, handler in reversed(self._handlers.items()):
            signal.signal(number, handler)

    def __exit__(self, *_: object) -> None:
        try:
            self._restore()
        finally:
            self._pid = None
        if self._waiting:
            number = self._waiting.pop()
            self._handlers[number](number, inspect.currentframe())


class Mutex(native_threads.RLock):  # type: ignore[misc]
    """A reentrant lock that a `with` block always releases.

    Python 3.14 handles signals after a native `__enter__` has returned and before the block has begun, so an interrupt
    can leave a plain lock held. It handles none after reading an attribute, or after a Python function has returned.
    """

    _taken = property(native_threads.RLock.acquire)

    def __enter__(self) -> bool:  # type: ignore[override]
        return self._taken  # type: ignore[no-any-return]


class _DeferringQueue(Queue):  # type: ignore[type-arg]
    def put(self, *arguments: Any, **options: Any) -> None:
        with Deferred():
            super().put(*arguments, **options)


def defer_in_queues(channels: Iterable[object]) -> None:
    """An interrupt in `put` can leave a queue's lock held, and every later `put` would then hang."""
    for channel in channels:
        if type(channel) is Queue:
            channel.__class__ = _DeferringQueue
