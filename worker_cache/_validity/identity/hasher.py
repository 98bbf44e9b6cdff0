"""A digest of any Python value that is the same in every process."""

from __future__ import annotations

import enum
import operator
import os
import sys
import types
import warnings
from collections.abc import Callable, Container
from pathlib import PosixPath, PurePath
from typing import Any

import msgpack
import numpy as np
import torch
import xxhash

from worker_cache._codec import arrays, pickling
from worker_cache._codec.classes import attributes
from worker_cache._compat import released
from worker_cache._reflection import origins
from worker_cache._reflection.generators import GENERATOR_TYPES
from worker_cache._reflection.hooks import unhooked
from worker_cache._torch import tensors
from worker_cache._validity.identity.sample_tables import SampleTables

#: Starts a list that stands for something else, so that it cannot be taken for a real list.
TAG = msgpack.ExtType(0, b"")

_CODE_TYPES = (type, types.ModuleType, types.FunctionType)
_DICT_VIEWS: tuple[Any, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_PRIMITIVES = (type(None), bool, float, str, bytes, msgpack.ExtType)
#: A step of albumentations keeps its own methods in an order that differs in every process, and its last call.
_WORKING_STATE = ("_key2func", "params")
_LONG, _WIDEST = 1000, 16
# Before Python 3.12 a path is kept as its parts, and joining them takes ten times as long as all the rest.
_path_contents: Callable[[Any], Any] = operator.attrgetter("_parts") if sys.version_info < (3, 12) else str


class Hasher:
    """msgpack walks lists, dicts and strings at the speed of C, and asks `_simplify` about everything else.

    `describe_code` is given each function, class and module that is met as a value, and `describe_class` the class
    of each instance. Both return plain data.
    """

    def __init__(
        self, describe_code: Callable[[Any], Any], describe_class: Callable[[type], str], root: object
    ) -> None:
        self._describe_code, self._describe_class, self._root = describe_code, describe_class, root
        self._seen: dict[int, tuple[int, object]] = {}
        self._classes: dict[type, Any] = {}
        #: Names of attributes to leave out.
        self.ignored: Container[str] = ()
        #: Names of attributes whose handles stand for the files that they read.
        self.opened: Container[str] = ()
        #: The names of all the attributes that were seen, and of those that held a handle to data.
        self.met: set[str] = set()
        self.handles: set[str] = set()
        #: Whether one of the `opened` handles would not say which file it reads.
        self.has_nameless_handle = False
        #: The ids of the generators whose state counts, or None for all, and whether another has been met.
        self.generators: Container[int] | None = None
        self.dropped_a_generator = False
        #: What the keys of a dataset stand for, if it has any.
        self.tables: SampleTables | None = None
        self._attribute = ""

    def digest(self, value: Any) -> str:
        known = len(self._seen)
        try:
            return xxhash.xxh3_128_hexdigest(self._pack(value))
        except (ValueError, RecursionError):  # too deep for msgpack, or a list that holds itself
            self._forget(known)
            return self._digest_iteratively(value)
        finally:
            self._forget(known)

    def _pack(self, value: Any) -> bytes:
        return bytes(msgpack.packb(value, default=self._simplify, strict_types=True, unicode_errors="surrogatepass"))

    def _forget(self, count: int) -> None:
        while len(self._seen) > count:
            self._seen.popitem()

    def _digest_iteratively(self, value: Any) -> str:
        digest = xxhash.xxh3_128()
        pending = [value]
        while pending:
            value = pending.pop()
            if type(value) in _PRIMITIVES or type(value) is int:
                digest.update(self._pack(value))
            elif type(value) not in (list, dict):
                pending.append(self._simplify(value))
            elif (reference := self._reference(value)) is not None:
                pending.append(reference)
            else:
                digest.update(self._pack([type(value).__name__, len(value)]))
                pending.extend(value.items() if type(value) is dict else value)
        return digest.hexdigest()

    def _reference(self, value: object) -> Any:
        """What stands for an object that was met before, or None the first time."""
        if value is self._root:
            return [TAG, "self"]
        if id(value) in self._seen:
            return [TAG, "again", self._seen[id(value)][0]]
        self._seen[id(value)] = (len(self._seen), value)
        return None

    def _simplify(self, value: Any) -> Any:
        value = unhooked(value)
        cls = type(value)
        if cls is tuple:
            return [TAG, *value]
        if origins.is_sealed(value):
            return None
        if isinstance(value, PurePath):
            return {TAG: str(value)}
        if cls is int:
            return [TAG, "int", hex(value)]
        if cls in (set, frozenset):
            plain = set(map(type, value)) in ({str}, {int})
            return [TAG, "set", sorted(value) if plain else sorted(map(self.digest, value))]
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            return [TAG, "scalar", value.dtype.str, value.tobytes()]
        if origins.is_handle(value):
            return self._handle(value)
        if self.generators is not None and isinstance(value, GENERATOR_TYPES) and id(value) not in self.generators:
            self.dropped_a_generator = True
            return [TAG, "generator"]
        if (reference := self._reference(value)) is not None:
            return reference
        if isinstance(value, _CODE_TYPES):
            return [TAG, "code", self._describe_code(value)]
        if cls not in self._classes:
            self._classes[cls] = self._describe_class(cls)
        contents = self._contents(value)
        return self._handle(value) if contents is None else [TAG, "object", self._classes[cls], contents]

    def _handle(self, value: object) -> Any:
        if origins.is_service(value):
            return None
        self.handles.add(self._attribute)
        name = origins.file_behind(value) if self._attribute in self.opened else None
        self.has_nameless_handle |= name is None and self._attribute in self.opened
        return name and [TAG, "file", name]

    def attribute(self, name: str, value: Any) -> str:
        """The digest of a value that goes by `name`, which decides what a handle in it stands for."""
        self._attribute = name
        return self.digest(_by_columns(self.trimmed(value)))

    def trimmed(self, value: Any) -> Any:
        return value if self.tables is None else self.tables.trimmed(value)

    def attributes(self, value: object) -> dict[str, Any]:
        """The attributes that are part of an identity. None counts as absent, as a lazy handle is None at first."""
        found = attributes(value)
        self.met.update(found)
        if self.tables is not None:
            left_out = self.tables.left_out_of(value)
            found = {name: self.trimmed(item) for name, item in found.items() if name not in left_out}
        return {
            name: _by_columns(item)
            for name, item in sorted(found.items())
            if item is not None and name not in self.ignored and not self._is_idle_handle(name, item)
        }

    def _is_idle_handle(self, name: str, item: object) -> bool:
        if type(item) in _PRIMITIVES or not origins.is_handle(item):
            return False
        self.handles.add(name)
        return name not in self.opened or origins.is_service(item)

    def _contents(self, value: Any) -> Any:
        """None for an object that turns out to be a handle."""
        cls: Any = type(value)
        if isinstance(value, np.ndarray):
            return [_array(value), getattr(value, "_mask", None)]
        if isinstance(value, torch.Tensor):
            return _tensor(value)
        if isinstance(value, enum.Enum):
            return [value.name, value.value]
        if isinstance(value, types.MethodType):
            return [released.without_our_layer(value.__func__), value.__self__]
        if cls is types.MappingProxyType or cls in _DICT_VIEWS:
            return list(value.items() if cls is types.MappingProxyType else value)
        if functions := origins.functions_in(value):
            wrapped = origins.own_dict(value).get("__wrapped__")
            if not origins.is_users_class(cls):
                return functions if wrapped is None else [wrapped]
        if released.is_ours(cls.__module__):
            return [origins.own_dict(value).get(name) for name in ("dataset", "transform")]
        if (
            self.generators is not None
            and origins.is_from(value, "albumentations")
            and "_key2func" in origins.own_dict(value)
        ):
            return {name: item for name, item in self.attributes(value).items() if name not in _WORKING_STATE}
        leads_to_a_table = self.tables is not None and self.tables.is_holder(value)
        if cls.__new__ is object.__new__ and (leads_to_a_table or origins.is_users_class(cls)):
            return self.attributes(value)
        reduced = _reduced(value)
        return self.attributes(value) if reduced is None and origins.is_users_class(cls) else reduced


def _by_columns(value: Any) -> Any:
    """A long list of rows or paths in a form that needs no call to `_simplify` for each."""
    if type(value) is not list or len(value) < _LONG:
        return value
    kinds = set(map(type, value))
    if kinds == {PosixPath}:
        return [TAG, "paths", list(map(_path_contents, value))]
    if kinds == {tuple} and len(widths := set(map(len, value))) == 1 and 0 < (width := widths.pop()) <= _WIDEST:
        return [TAG, "columns", *(_by_columns(list(map(operator.itemgetter(at), value))) for at in range(width))]
    return value


def _reduced(value: Any) -> Any:
    """What pickle would keep of an object. One that refuses to be pickled is a handle."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parts = pickling.reduction(value)
    return parts[:4] if isinstance(parts, list) else parts  # not the function that sets its state


def _array(array: np.ndarray[Any, Any]) -> Any:
    shape = [str(array.dtype), list(array.shape)]
    if isinstance(array, np.memmap) and array.filename is not None:
        # It may be far larger than memory, so it stands for its place in its file.
        base: Any = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        start = array.offset + array.ctypes.data - base.ctypes.data
        return [*shape, os.fspath(array.filename), start, list(array.strides)]
    if array.dtype.hasobject:
        return [*shape, array.tolist()]
    return [*shape, xxhash.xxh3_128_digest(arrays.array_bytes(np.ascontiguousarray(array))[0].data)]


def _tensor(tensor: torch.Tensor) -> Any:
    if torch.nn.parameter.is_lazy(tensor):
        return []
    with tensors.ignoring_subclasses():
        if tensor.is_nested:
            return list(tensor.unbind())
        shape = [str(tensor.dtype), list(tensor.shape)]
        if tensor.is_meta:
            return shape
        if tensor.layout is not torch.strided:
            sparse = tensor.to_sparse().coalesce()
            return [*shape, sparse.indices(), sparse.values()]
        plain = (tensor.dequantize() if tensor.is_quantized else tensor.detach()).cpu().contiguous()
        return [*shape, xxhash.xxh3_128_digest(arrays.tensor_bytes(plain)[0].data)]
