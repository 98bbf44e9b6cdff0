"""Stand-ins for the results of live steps, which show where in a sample those results belong.

On a miss, the dataset gets a placeholder where it expects a pipeline's result. It may take that apart and put the
pieces into its sample. Anything else that it does with one raises, so a sample is split only if that is exact.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from worker_cache._codec.classes import attributes
from worker_cache._reflection import objects

Path = tuple[Any, ...]
#: Where a result goes in the sample, the number of the call that it comes from, and its path in that call's result.
Destination = tuple[Path, int, Path]

#: Fills the place of a result in the stored sample.
HOLE = 0
_DEEPEST = 8


class Unsplittable(BaseException):
    """The message says what the dataset did. It is no Exception, so that the dataset's own handlers let it pass."""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise Unsplittable("works on the result of its pipeline")


class Placeholder:
    __slots__ = ("_call", "_length", "_path")
    _call: int
    _length: int | None
    _path: Path

    # `isinstance` asks for this, and code that asks would take the wrong branch.
    __class__ = property(_refuse)  # type: ignore[assignment, unused-ignore]

    def __init__(self, call: int, length: int | None, path: Path = ()) -> None:
        """A result can be unpacked only if it is a tuple whose `length` is known."""
        for name, value in (("_call", call), ("_length", length), ("_path", path)):
            object.__setattr__(self, name, value)

    def __getitem__(self, key: Any) -> Placeholder:
        if type(key) not in (int, str):
            _refuse()
        return Placeholder(self._call, None, (*self._path, key))

    def __iter__(self) -> Iterator[Placeholder]:
        if self._length is None:
            _refuse()
        return map(self.__getitem__, range(self._length))


_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER_USES = """getattr setattr setitem call len bool contains index int float neg abs invert eq ne lt le gt ge hash
    str format array reduce_ex"""
for _name in (*_OTHER_USES.split(), *(side + each for each in _OPERATORS.split() for side in ("", "r"))):
    setattr(Placeholder, f"__{_name}__", _refuse)


def is_placeholder(value: object) -> bool:
    return type(value) is Placeholder


def holds_a_placeholder(value: Any) -> bool:
    return any(map(is_placeholder, objects.reachable([value], objects.data_in, deepest=_DEEPEST)))


def _fields_of(value: Any) -> dict[Any, Any] | None:
    """None for what is not a container that can be stored and rebuilt."""
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    return attributes(value) if dataclasses.is_dataclass(type(value)) else None


def _with_field(container: Any, key: Any, value: Any) -> Any:
    if isinstance(container, tuple):
        return tuple.__new__(type(container), (*container[:key], value, *container[key + 1 :]))
    container = copy.copy(container)
    if isinstance(container, (list, dict)):
        container[key] = value
    else:
        object.__setattr__(container, key, value)
    return container


def take_out(value: Any, destinations: list[Destination], path: Path = ()) -> Any:
    """The sample with holes in place of its placeholders, which are added to `destinations`."""
    if is_placeholder(value):
        if not all(type(key) in (int, str) for key in path):
            raise Unsplittable("keeps the result of its pipeline under a key that is no string or number")
        destinations.append((path, value._call, value._path))
        return HOLE
    fields = _fields_of(value) if len(path) < _DEEPEST else None
    if fields is None:
        if holds_a_placeholder(value):
            raise Unsplittable(f"keeps the result of its pipeline in a {type(value).__name__}")
        return value
    for key, field in fields.items():
        if (emptied := take_out(field, destinations, (*path, key))) is not field:
            value = _with_field(value, key, emptied)
    return value


def with_leaves(value: Any, replace: Callable[[Any], Any]) -> Any:
    """The sample with `replace` applied to all that is no container."""
    return with_leaves_by_path(value, lambda leaf, _: replace(leaf))


def with_leaves_by_path(value: Any, replace: Callable[[Any, Path], Any], path: Path = ()) -> Any:
    fields = _fields_of(value) if len(path) < _DEEPEST else None
    if fields is None:
        return replace(value, path)
    for key, field in fields.items():
        if (replaced := with_leaves_by_path(field, replace, (*path, key))) is not field:
            value = _with_field(value, key, replaced)
    return value


def _field(container: Any, key: Any) -> Any:
    return container[key] if isinstance(container, (list, tuple, dict)) else getattr(container, key)


def put_in(sample: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    return _with_field(sample, path[0], put_in(_field(sample, path[0]), path[1:], value))


def field_at(sample: Any, path: Path) -> Any:
    return functools.reduce(_field, path, sample)


def picked(result: Any, path: Path) -> Any:
    return functools.reduce(operator.getitem, path, result)
