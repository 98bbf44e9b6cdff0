"""Knows which threads are inside a call, in a way that Ctrl-C cannot confuse."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Calls:
    """A call counts for as long as its own lock is held. Once it counts, any interrupt releases that lock."""

    def __init__(self) -> None:
        self._threads: dict[threading.Lock, int] = {}

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        lock = threading.Lock()
        with lock:
            try:
                self._threads[lock] = threading.get_ident()
                return function(*arguments)
            finally:
                self._threads.pop(lock, None)

    def threads(self) -> set[int]:
        return {thread for lock, thread in self._threads.copy().items() if lock.locked()}
