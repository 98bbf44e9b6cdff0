"""Copies the user's objects without running any of their code."""

from __future__ import annotations

from typing import Any, TypeVar

from worker_cache._reflection import origins
from worker_cache._reflection.hooks import Call, Hooks, Place

T = TypeVar("T")


def shallow_copy(value: T, **attributes: Any) -> T:
    """The copy shares the original's handles and generators, so it never runs `__del__`."""
    cls = type(value)
    copy: T = _already_finalized(cls) if hasattr(cls, "__del__") else object.__new__(cls)
    state: Any = origins.own_dict(copy)
    state.update(origins.own_dict(value), **attributes)
    return copy


def _already_finalized(cls: type) -> Any:
    """Python finalizes an object only once. So an empty one is dropped, and is revived in place of being finalized."""
    place = Place(next(base for base in cls.__mro__ if "__del__" in vars(base)), "__del__")
    hooks, revived = Hooks(), list[Any]()
    hooks.add(place.function(), _revive, [place])
    hooks.answering(revived, _make_and_drop, cls)
    return revived.pop()


def _make_and_drop(cls: type) -> None:
    object.__new__(cls)


def _revive(revived: list[Any], call: Call) -> None:
    (value,) = call.args
    if origins.own_dict(value):  # one of the user's own, which the collector has found at this moment
        call()
    else:
        revived.append(value)
