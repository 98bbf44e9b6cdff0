"""A bounded look at an object's state, and a quick way to see that it still holds."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import itertools
import operator
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from xxhash import xxh3_64_intdigest

from worker_cache._codec import arrays
from worker_cache._codec.classes import attributes
from worker_cache._identity import bytecode, origins, released
from worker_cache._identity.generators import GENERATOR_TYPES
from worker_cache._identity.mentions import Mentions
from worker_cache._torch import tensors

_SCALARS = (bool, int, float, complex, str, bytes, PurePath, enum.Enum, np.generic, range, slice, type, torch.dtype)
_MOST_VALUES = 2000
_MOST_ITEMS = 32
#: A longer sequence is a table, such as files or labels, and not a setting, such as a size.
_LONGEST_SETTING = 4
_DEEPEST = 32
_PROBES = 8


class Snapshot:
    """Paths are attribute names joined by dots. The items of a container belong to the container's path."""

    def __init__(self, root: object, find_mentions: Callable[[list[Any]], Mentions]) -> None:
        #: A digest for each path. For tables it covers only a few items.
        self.values: dict[str, int] = {}
        self.tables: dict[str, list[Any]] = defaultdict(list)
        self.generators: list[Any] = []
        #: The path of each list of datasets, such as the members of a ConcatDataset, with a dot at its end.
        self.in_parts: tuple[str, ...] = ()
        self._code: list[Any] = []
        self._shared: list[tuple[str, Any]] = []
        self._views: list[Collection[Any]] = []
        self._sized: list[Collection[Any]] = []
        self._places: list[tuple[Any, Any]] = []
        self._probes: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}
        self._walk([("", root)])
        mentions = find_mentions(self._code)
        self.variables = {label for label, *_ in mentions.variables}
        self._places += [(namespace, name) for _, namespace, name in mentions.variables if name in namespace]
        self._walk([(label, namespace.get(name)) for label, namespace, name in mentions.variables])
        self.mentions = find_mentions(self._code)
        # A shared value that decoding writes to is a counter, which other workers move at any time.
        for path, shared in self._shared if "value" not in self.mentions.written else ():
            self._probes.append(functools.partial(getattr, shared, "value"))
            self._note(path, shared.value)
        self._seen.clear()
        self._items = list(self._polled_items())
        self._polled = self._poll()

    def _walk(self, roots: list[tuple[str, Any]]) -> None:
        pending = deque((path, value, 0) for path, value in roots)
        left = _MOST_VALUES
        while pending and left:
            path, value, depth = pending.popleft()
            left -= not (isinstance(value, (dict, set)) and not value)  # each layer of a model has a dozen of those
            if isinstance(value, _SCALARS):
                self._note(path, hex(value) if type(value) is int else value[:4096] if type(value) is bytes else value)
            elif isinstance(value, GENERATOR_TYPES):
                self.generators.append(value)
            elif origins.is_handle(value):
                if isinstance(inner := origins.own_dict(value).get("_obj", value), ctypes._SimpleCData):
                    self._shared.append((path, inner))
            elif value is not None and id(value) not in self._seen and depth < _DEEPEST:
                if not isinstance(value, tuple):
                    self._seen[id(value)] = value
                pending.extend((name, member, depth + 1) for name, member in self._open(path, value))

    def _note(self, path: str, value: object) -> None:
        self.values[path] = xxh3_64_intdigest(ascii(value).encode(), self.values.get(path, 0))

    def _open(self, path: str, value: Any) -> list[tuple[str, Any]]:
        """Note what `value` is, and return its members."""
        if isinstance(value, (list, tuple, dict, set, frozenset)):
            return [(path, item) for item in self._container(path, value)]
        if hasattr(type(value), "__array__") or hasattr(type(value), "__arrow_c_stream__"):
            self._array(path, value)
            return []
        if isinstance(value, types.MethodType):
            return [(path, value.__func__), (path, value.__self__)]
        if isinstance(value, functools.partial):
            return [(path, value.func), (path, value.args), (path, value.keywords)]
        if isinstance(value, types.FunctionType):
            return self._function(path, value)
        self._note(path, (type(value).__qualname__, isinstance(value, types.BuiltinFunctionType) and value.__name__))
        if isinstance(value, types.ModuleType):
            return []
        self._code.append(type(value))
        members, state = attributes(value), origins.own_dict(value)
        if released.is_ours(type(value).__module__):
            members = {name: state[name] for name in ("dataset", "transform") if name in state}
        self._views.append(state.values())
        self._sized.append(state)
        self._places.extend((_Attributes(value), name) for name in members.keys() - state.keys())
        return [(f"{path}.{name}".lstrip("."), member) for name, member in members.items()]

    def _function(self, path: str, function: types.FunctionType) -> list[tuple[str, Any]]:
        self._code.append(function)
        summary = bytecode.summarize(function.__code__)
        self._note(path, summary.digest)
        members = [(path, function.__defaults__)]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                if name in summary.variables and origins.is_users(function.__globals__):
                    members.append((f"{path}.<{name}>".lstrip("."), cell.cell_contents))
                    self._places.append((_Attributes(cell), "cell_contents"))
        return members

    def _container(self, path: str, value: Any) -> list[Any]:
        self._note(path, len(value))
        if isinstance(value, (list, dict, set)) and (value or "._" not in f".{path}"):
            self._sized.append(value)
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        if is_concatenation := len(value) > 1 and isinstance(first, Dataset):
            self.in_parts += (f"{path}.",)
        if isinstance(value, dict) and len(value) <= 4 * _MOST_ITEMS:
            self._views += [value.values()] if value else []
            return [*value.keys(), *value.values()]
        if len(value) > _LONGEST_SETTING:
            self.tables[path].append(value)
        if isinstance(value, (set, frozenset)):
            return sorted(map(ascii, value)) if len(value) <= _MOST_ITEMS else []
        if isinstance(value, dict):
            return list(itertools.islice(value.items(), _PROBES))
        if len(value) <= _MOST_ITEMS or is_concatenation:
            self._views += [value] if value and isinstance(value, list) else []
            return list(value)
        # A few items of a long list are enough to see it shuffled or resampled.
        places = range(0, len(value), len(value) // (_PROBES // 2))
        self._places.extend((value, place) for place in places)
        return [value[place] for place in places]

    def _array(self, path: str, value: Any) -> None:
        """Arrays, tensors and data frames. No view of their memory is kept: a tensor's can be moved or freed."""
        if torch.nn.parameter.is_lazy(value) or getattr(value, "is_nested", False) is True:
            return
        if origins.file_behind(value) is not None:
            return
        shape = tuple(getattr(value, "shape", ()))
        self._note(path, shape)
        if np.prod(shape) > _LONGEST_SETTING:
            self.tables[path].append(value)
        if isinstance(value, torch.Tensor):
            if not value.is_inference():
                self._probes.append(functools.partial(tensors.edit_count, value))
                self._note(path, tensors.edit_count(value))
            if value.is_cpu and value.layout is torch.strided and not value.is_quantized and not value.is_meta:
                some = (
                    value.detach()
                    .as_subclass(torch.Tensor)[_spread(shape)]
                    .clone(memory_format=torch.contiguous_format)
                )
                self._note(path, arrays.tensor_bytes(some)[0].tobytes())
        elif type(value) is np.ndarray and not _is_borrowed(value):
            steps = _spread(shape)
            self._probes.append(lambda: value[steps].tobytes())
            self._note(path, value[steps].tolist())
        elif hasattr(manager := origins.own_dict(value).get("_mgr"), "blocks"):
            # pandas replaces one or the other when a column is assigned.
            self._places += [(_Attributes(value), "_mgr"), (_Attributes(manager), "blocks")]
            some = value.iloc[_spread(shape[:1])[0]].to_numpy(object)
            self._note(path, some[..., : 8 * _MOST_ITEMS].tolist())

    def _poll(self) -> list[Any]:
        return [*map(len, self._sized), *[probe() for probe in self._probes]]

    def _polled_items(self) -> Iterator[Any]:
        return itertools.chain(*self._views, itertools.starmap(operator.getitem, self._places))

    def holds(self) -> bool:
        """Whether a new snapshot would find the same. False alarms are harmless."""
        try:
            return self._polled == self._poll() and all(map(operator.is_, self._polled_items(), self._items))
        except (RuntimeError, LookupError, AttributeError, ValueError):  # changed under our hands
            return False


def _spread(shape: tuple[int, ...]) -> tuple[Any, ...]:
    """An index that picks all of a short array, and a few elements from all over a long one."""
    counts = [_MOST_ITEMS if len(shape) == 1 else _PROBES, *[2] * len(shape)]
    return (*(slice(None, None, max(size // count, 1)) for size, count in zip(shape, counts, strict=False)), ...)


class _Attributes:
    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self.owner, name)


def _is_borrowed(array: Any) -> bool:
    """Whether its memory belongs to something that may share it with other processes, or free it."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array is not None
