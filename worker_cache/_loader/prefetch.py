"""Reads an iterable ahead, on a thread."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar

from worker_cache._system import interrupts

T = TypeVar("T")

_END = object()


class _Reader(Generic[T]):
    """One pass. At most `size` items are ever made and not yet taken."""

    def __init__(self, source: Iterator[T], size: int) -> None:
        self._source, self._size = source, size
        # These queues are native code, so a Ctrl-C cannot leave one locked, as it can a `Condition`.
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        #: Holds a token for each item that the loop has taken.
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._outcome: BaseException | None = None
        self._stopped = False
        self._thread = threading.Thread(target=self._produce, name="worker_cache.prefetch", daemon=True)

    def _produce(self) -> None:
        try:
            for made in itertools.count():
                if made >= self._size:
                    self._room.get()
                if self._stopped:
                    break
                self._ready.put(next(self._source))
            if isinstance(self._source, Generator):
                self._source.close()
        except BaseException as outcome:
            self._outcome = outcome
            self._ready.put(_END)

    def items(self) -> Iterator[T]:
        try:
            # The thread starts at the first `next`, so a sampler draws its seed when it would have without us.
            with interrupts.Deferred():
                self._thread.start()
            while (item := self._ready.get()) is not _END:
                self._room.put(None)
                yield item
            if self._outcome is None:
                raise RuntimeError("this pass over prefetch() was ended by a newer one, which shares its iterator")
            if not isinstance(self._outcome, StopIteration):
                raise self._outcome
        finally:
            self.stop()

    def stop(self) -> None:
        self._stopped = True
        self._room.put(None)
        self._ready.put(_END)

    def finish(self, *, even_if_wanted: bool) -> None:
        """Wait until the thread has let go of the iterable."""
        if even_if_wanted and self._thread.is_alive():
            self.stop()
        if self._stopped and self._thread.is_alive():
            self._thread.join()


class Prefetcher(Generic[T]):
    """What `prefetch` returns. Other attributes, such as `set_epoch`, are those of the iterable."""

    def __init__(self, iterable: Iterable[T], size: int) -> None:
        self._iterable, self._size = iterable, size
        self._reader: _Reader[T] | None = None

    def _settle(self, *, starting: bool) -> None:
        if self._reader is not None:
            self._reader.finish(even_if_wanted=starting and isinstance(self._iterable, Iterator))

    def __iter__(self) -> Iterator[T]:
        self._settle(starting=True)
        self._reader = _Reader(iter(self._iterable), self._size)
        return self._reader.items()

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._settle(starting=False)  # so that `set_epoch` never runs beside the last pass's thread
        return getattr(self._iterable, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self._settle(starting=False)
            setattr(self._iterable, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self._iterable, self._size)


def prefetch(iterable: Iterable[T], size: int = 2) -> Prefetcher[T]:
    """Read `iterable` up to `size` items ahead, in order, on a thread that stops when the loop does.

    Errors are raised in the loop, after the items before them. It can be iterated as often as `iterable` can.
    This helps when the producer waits, or runs native code. Pure Python competes with the loop for the GIL.
    """
    if not isinstance(size, int) or isinstance(size, bool) or size < 1:
        raise ValueError(f"size={size!r} must be a whole number from 1 up.")
    if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"prefetch takes an iterable, and was given a {type(iterable).__name__}.")
    return Prefetcher(iterable, size)
