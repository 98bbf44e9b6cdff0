"""Decides whether there is room for a record. A cache fills up and stops: under a shuffle that beats any eviction."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

from worker_cache._records.disk.folder import BUDGET_LOCK, Folder
from worker_cache._records.disk.sizes import format_size
from worker_cache._system import space

_LARGEST_RESERVE = 10 * 10**9
#: A writer uses at most 1/64 of the free room before it measures it again, so 64 writers together cannot overrun it.
_WRITERS = 64
#: After this many failed writes in a row, no write is tried for a few seconds.
_REFUSALS_BEFORE_PAUSE = 16
_PAUSE_SECONDS = 5.0


class NoRoom(Exception):
    """The message says which limit was met, and how to lift it."""


def room(path: Path, reserve: int | None, *, in_memory: bool) -> int:
    """Bytes that a cache may still take on the file system of `path`."""
    limits = [space.disk_space(path), *([space.memory_space()] if in_memory else [])]
    kept = (
        free - (min(total // 20, _LARGEST_RESERVE) if reserve is None else reserve) for free, total in limits if total
    )
    return min(kept, default=1 << 62)


class Budget:
    def __init__(self, max_size: int | None, reserve: int | None) -> None:
        self._max_size, self._reserve = max_size, reserve
        self._in_memory: bool | None = None
        self._allowance = 0
        self._refusals = 0
        self._paused_until = 0.0

    def is_paused(self) -> bool:
        """Whether the last writes all failed, so that it is no use to prepare or wait for another just now."""
        return self._refusals >= _REFUSALS_BEFORE_PAUSE and time.monotonic() < self._paused_until

    def require_room(self, size: int, used: Callable[[], int]) -> None:
        """Raises NoRoom if `max_size` would not allow so many more bytes."""
        if self._max_size is not None and used() + size > self._max_size:
            raise _at_limit(self._max_size)

    def spend(self, folder: Folder, size: int, used: Callable[[], int], write: Callable[[], None]) -> None:
        """Call `write` if `size` more bytes fit, and raise NoRoom if not. `used` counts against `max_size`."""
        try:
            self._keep_reserve(folder.path, size)
            if self._max_size is None or used() + _WRITERS * size <= self._max_size:
                write()
            else:
                self._write_near_limit(folder, self._max_size, size, used, write)
        except (NoRoom, OSError):
            self._refusals += 1
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            raise
        self._refusals = 0

    def _keep_reserve(self, path: Path, size: int) -> None:
        self._allowance -= size
        if self._allowance >= 0:
            return
        if self._in_memory is None:
            self._in_memory = space.is_in_memory(space.filesystem_type(path))
        left = room(path, self._reserve, in_memory=self._in_memory) - size
        self._allowance = min(max(left, 0) // _WRITERS, 64 << 20)
        if left < 0:
            raise NoRoom(
                f"its file system{' or memory' if self._in_memory else ''} is down to the reserve that is kept free. "
                "Free some space, move the cache, or lower WORKER_CACHE_RESERVE"
            )

    @staticmethod
    def _write_near_limit(
        folder: Folder, limit: int, size: int, used: Callable[[], int], write: Callable[[], None]
    ) -> None:
        if used() + size <= limit and folder.locks is not None:
            with folder.locks.holding(BUDGET_LOCK):
                if used() + size <= limit:
                    return write()
        raise _at_limit(limit)


def _at_limit(limit: int) -> NoRoom:
    return NoRoom(f"it has reached max_size={format_size(limit)}. Raise max_size, or try compression=")
