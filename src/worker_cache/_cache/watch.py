"""Notices when a dataset is changed after it was wrapped, cheaply enough to ask before every read."""

from __future__ import annotations

import enum
import functools
import itertools
import operator
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from worker_cache._cache.identity import bytecode, origins
from worker_cache._cache.randomness import GENERATOR_TYPES
from worker_cache._codec.encode import attributes
from worker_cache._system.forks import ForkAware

T = TypeVar("T")

_SCALARS = (bool, int, float, complex, str, bytes, PurePath, enum.Enum, np.generic, range, slice, type, torch.dtype)
_WATCHED_DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64)
_MOST_VALUES = 2000
_MOST_ITEMS = 32
_DEEPEST = 6
_PROBES = 8
_ENTRY_POINTS = {"__getitem__", "__iter__", "__next__", "__call__", "__getattr__", "forward"}


class _Scan:
    """A bounded look at an object: a digest for each attribute path, and what to poll to see that it still holds."""

    def __init__(self, root: object) -> None:
        self.values: dict[str, int] = {}
        self.generators: list[Any] = []
        self.code: list[Any] = []
        self._views: list[Collection[Any]] = []
        self._sized: list[Collection[Any]] = []
        self._places: list[tuple[Any, Any]] = []
        self._windows: list[np.ndarray[Any, Any]] = []
        seen: dict[int, object] = {}
        pending: deque[tuple[str, Any, int]] = deque([("", root, 0)])
        for _ in range(_MOST_VALUES):
            if not pending:
                break
            path, value, depth = pending.popleft()
            if isinstance(value, _SCALARS):
                self._note(path, hex(value) if type(value) is int else value[:4096] if type(value) is bytes else value)
            elif isinstance(value, GENERATOR_TYPES):
                self.generators.append(value)
            elif value is not None and id(value) not in seen and not origins.is_handle(value):
                if not isinstance(value, tuple):
                    seen[id(value)] = value
                members = self._open(path, value) if depth < _DEEPEST else ()
                pending.extend((name, member, depth + 1) for name, member in members)
        self._items = list(self._polled_items())
        self._polled = self._poll()

    def _note(self, path: str, value: object) -> None:
        self.values[path] = xxh3_64_intdigest(ascii(value).encode(), self.values.get(path, 0))

    def _open(self, path: str, value: Any) -> list[tuple[str, Any]]:
        """Note what `value` is, and return its members. Items of a container belong to the container's path."""
        if isinstance(value, (np.ndarray, torch.Tensor)):
            self._array(path, value)
            return []
        if isinstance(value, (list, tuple, dict, set, frozenset)):
            return [(path, item) for item in self._container(path, value)]
        if isinstance(value, types.MethodType):
            return [(path, value.__func__), (path, value.__self__)]
        if isinstance(value, functools.partial):
            return [(path, value.func), (path, value.args), (path, value.keywords)]
        if isinstance(value, types.FunctionType):
            self.code.append(value)
            self._note(path, (value.__qualname__, value.__code__.co_firstlineno, value.__code__.co_code))
            return [(path, item) for item in (value.__defaults__, *origins.closure_values(value))]
        self._note(path, getattr(value, "__name__", None) if callable(value) else None)
        self._note(path, type(value).__qualname__)
        if isinstance(value, types.ModuleType):
            return []
        self.code.append(type(value))
        members = attributes(value)
        if type(value).__module__.startswith("worker_cache"):
            members = {name: members.get(name) for name in ("dataset", "transform")}
        state = getattr(value, "__dict__", {})
        self._views.append(state.values())
        self._sized.append(state)
        self._places.extend((_Slots(value), name) for name in members.keys() - state.keys() if hasattr(value, name))
        return [(f"{path}.{name}".lstrip("."), member) for name, member in members.items()]

    def _container(self, path: str, value: Any) -> list[Any]:
        self._note(path, len(value))
        if isinstance(value, (list, dict, set)) and (value or "._" not in f".{path}"):
            self._sized.append(value)
        if isinstance(value, (set, frozenset)):
            return sorted(item for item in value if type(item) is str) if len(value) <= _MOST_ITEMS else []
        if isinstance(value, dict):
            if 0 < len(value) <= 4 * _MOST_ITEMS:
                self._views.append(value.values())
                return [*value.keys(), *value.values()]
            return list(itertools.islice(value.items(), _PROBES))
        if len(value) <= _MOST_ITEMS:
            if value and isinstance(value, list):
                self._views.append(value)
            return list(value)
        # A few items of a long list are enough to see it shuffled or resampled.
        places = range(0, len(value), len(value) // (_PROBES // 2))
        self._places.extend((value, place) for place in places)
        return [value[place] for place in places]

    def _array(self, path: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            usable = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
            # Memory that other processes write to is their channel, such as a counter, and not this dataset's state.
            if not usable or value.is_nested or value.is_shared() or value.dtype not in _WATCHED_DTYPES:
                return self._note(path, "tensor")
            value = np.from_dlpack(value.detach())  # plain `numpy()` would forbid resizing it
        elif type(value) is not np.ndarray or value.dtype.hasobject or _is_borrowed(value):
            return self._note(path, value.shape)
        steps = (
            slice(None, None, max(size // (_PROBES if axis == 0 else 2), 1)) for axis, size in enumerate(value.shape)
        )
        window = value[(*steps, ...)]
        self._windows.append(window)
        self._note(path, (value.shape, xxh3_64_intdigest(window.tobytes())))

    def _poll(self) -> list[Any]:
        return [*map(len, self._sized), *map(np.ndarray.tobytes, self._windows)]

    def _polled_items(self) -> Iterator[Any]:
        return itertools.chain(*self._views, itertools.starmap(operator.getitem, self._places))

    def holds(self) -> bool:
        """Whether a new scan would find the same. False alarms are harmless."""
        try:
            if self._polled != self._poll():
                return False
            return all(map(operator.is_, self._polled_items(), self._items))
        except (RuntimeError, LookupError, AttributeError):  # changed under our hands
            return False


class _Slots:
    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self.owner, name)


def _is_borrowed(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return array is not None and (not isinstance(array, torch.Tensor) or array.is_shared())


class Watch(ForkAware):
    """The attributes of `root` that differ from when it was wrapped.

    What decoding itself changes, such as a lazy handle or a counter, is its working state and does not count.
    """

    def __init__(self, root: object, inherited: dict[str, int] | None = None) -> None:
        super().__init__()
        self._root: Callable[[], object]
        try:
            self._root = weakref.ref(root)
        except TypeError:
            self._root = lambda: root
        self._scan = _Scan(root)
        self._baseline = dict(self._scan.values)
        self._inherited = dict(inherited or {})
        self._changes = dict(self._inherited)
        self._decoding = 0
        self._names: set[str] | None = None
        #: Paths that decoding has changed in this process.
        self.working: set[str] = set()

    def after_fork(self) -> None:
        self._decoding = 0

    @property
    def generators(self) -> list[Any]:
        return self._scan.generators

    def changes(self) -> dict[str, int]:
        """Path to digest. The same object is returned for as long as nothing changes."""
        if not self._decoding and not self._scan.holds():
            with self.mutex:
                if not self._decoding:
                    self._rescan(by_decoding=False)
        return self._changes

    def decoding(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the user's code."""
        with self.mutex:
            self._decoding += 1
        try:
            return function(*arguments)
        finally:
            with self.mutex:
                if self._decoding <= 1 and not self._scan.holds():
                    self._rescan(by_decoding=True)
                self._decoding = max(self._decoding - 1, 0)

    def _rescan(self, *, by_decoding: bool) -> None:
        scan = _Scan(self._root())
        if by_decoding:
            self.working.update(_differences(self._scan.values, scan.values))
        changes = {**self._inherited, **_differences(self._baseline, scan.values)}
        changes = {path: digest for path, digest in changes.items() if path not in self.working}
        if changes != self._changes:
            self._changes = changes
        if scan.code != self._scan.code:
            self._names = None
        self._scan = scan

    def is_read(self, path: str) -> bool:
        """Whether the code that decodes mentions this attribute at all."""
        if self._names is None:
            self._names = _mentioned_names(self._scan.code)
        return not path or path.rpartition(".")[2] in self._names


def _differences(old: dict[str, int], new: dict[str, int]) -> dict[str, int]:
    return {path: new.get(path, 0) for path in old.keys() | new.keys() if old.get(path) != new.get(path)}


def _mentioned_names(code: list[Any]) -> set[str]:
    """Names in the entry points of these classes and functions, and in whatever those mention in turn."""
    names = set(_ENTRY_POINTS)
    holders = {base for cls in code if isinstance(cls, type) for base in cls.__mro__}
    pending = [function for function in code if not isinstance(function, type)]
    seen: dict[int, object] = {}
    while True:
        members = (vars(holder)[name] for holder in holders for name in names & vars(holder).keys())
        pending += [each for member in members for each in origins.functions_in(member) if id(each) not in seen]
        if not pending:
            return names
        while pending:
            item = pending.pop()
            if id(item) in seen:
                continue
            seen[id(item)] = item
            if isinstance(item, types.ModuleType) and origins.is_users(vars(item)):
                holders.add(item)  # type: ignore[arg-type]
            if callable(item) and "__wrapped__" in getattr(item, "__dict__", ()):
                pending.append(item.__wrapped__)
            if isinstance(item, types.FunctionType):
                summary = bytecode.summarize(item.__code__)
                names |= summary.names
                if origins.is_users(item.__globals__):
                    pending += [item.__globals__.get(name) for name in summary.globals] + origins.closure_values(item)
