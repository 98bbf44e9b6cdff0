"""Work that is done when an object is dropped, in ways that lose no Ctrl-C.

Python prints an interrupt that strikes in the Python code of a finalizer, and then forgets it. That also holds for
`weakref.finalize` and for the containers of `weakref`, so nothing that an epoch makes and drops may use them.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Hashable
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_kept: dict[int, object] = {}


class Finalized:
    """Calls `finalize` when it is dropped. That must be native code, such as a `partial` of a built-in function."""

    # The interpreter looks the attribute up and calls it, which runs no Python code.
    __del__ = property(operator.attrgetter("finalize"))

    def __init__(self, finalize: Callable[[], object]) -> None:
        self.finalize = finalize


def finalizer(action: Callable[[], object]) -> object:
    """An object that calls any function when it is dropped. After a Ctrl-C it calls it again, and passes that on."""
    waiting = _waiting_to_be_closed(action, sys.is_finalizing)
    next(waiting)
    return waiting


def _waiting_to_be_closed(action: Callable[[], object], is_exiting: Callable[[], bool]) -> Generator[None, None, Any]:
    """Unlike a function, a generator is inside its `try` from the moment at which the interpreter calls on it."""
    try:
        try:
            yield
        except GeneratorExit:
            if not is_exiting():
                action()
    except KeyboardInterrupt:
        action()
        thread, interrupt = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(KeyboardInterrupt)
        # The interpreter drops this result when no more of our code runs, so the interrupt is raised in what follows.
        return Finalized(functools.partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, thread, interrupt))
    return None


def keep_as_long_as(owner: object, kept: object) -> None:
    """Unlike an attribute, `kept` and all that it uses are still whole when the collector takes the owner."""
    _kept[id(kept)] = kept, weakref.ref(owner, functools.partial(_kept.pop, id(kept)))


class WeakValues(Generic[K, V]):
    """What we need of a `WeakValueDictionary`. The keys must hash in native code, as numbers and strings do."""

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[V]] = {}

    def __setitem__(self, key: K, value: V) -> None:
        self._references[key] = weakref.ref(value, functools.partial(self._references.pop, key))

    def get(self, key: K) -> V | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def values(self) -> list[V]:
        return [value for reference in self._references.copy().values() if (value := reference()) is not None]


class WeakSet(WeakValues[int, V]):
    def add(self, value: V) -> None:
        self[id(value)] = value
