"""A layout and a body to the sample. Each layout is checked once and turned into a tree of small functions."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import pathlib
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from worker_cache._codec import arrays, images, layout, sparse
from worker_cache._codec.classes import find_class
from worker_cache._codec.layout import Kind, Node
from worker_cache._codec.libraries.known import adapter_for
from worker_cache._errors import CacheError, DamageError, UnreadableError
from worker_cache._torch import tensors

Reader = Callable[[memoryview], Any]
Planner = Callable[[bytes], "Plan"]
P = TypeVar("P", bound="Plan")

_SPAN = struct.Struct("<QQ")
_NUMBERS = {Kind.BOOL: struct.Struct("?"), Kind.INT: struct.Struct("<q"), Kind.FLOAT: struct.Struct("<d")}
_TEXTS: dict[int, Callable[[memoryview], Any]] = {
    Kind.BIG_INT: lambda data: int.from_bytes(data, "little", signed=True),
    Kind.STR: lambda data: str(data, "utf-8", "surrogatepass"),
    Kind.BYTES: bytes,
    Kind.BYTEARRAY: bytearray,
}
_COLLECTIONS: dict[int, Callable[[list[Any]], Any]] = {
    Kind.TUPLE: tuple,
    Kind.LIST: list,
    Kind.SET: set,
    Kind.FROZENSET: frozenset,
    Kind.SIZE: torch.Size,
    Kind.RANGE: lambda bounds: range(*bounds),
    Kind.SLICE: lambda bounds: slice(*bounds),
}
_WRAPPERS: dict[int, Callable[[Any], Any]] = {
    Kind.IMAGE: images.build_image,
    Kind.SPARSE: sparse.build_sparse,
    Kind.QUANTIZED: lambda parts: tensors.make_quantized(*parts),
}
_PATHS = {cls.__name__: cls for cls in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)}
_SMALL_FIELD = 1 << 16
_SHORT, _LONG = 256, 1 << 16


def deserialize(packed: bytes, body: memoryview, *, allow_pickle: bool = False, plan_for: Planner | None = None) -> Any:
    """The sample. It takes over `body` if that is writable."""
    try:
        plan = (plan_for or _plain_plans)(packed)
        if len(body) < plan.size:
            raise DamageError("a record is shorter than its layout")
        value = plan.read(body)
    except CacheError:
        raise
    except Exception as error:
        raise DamageError(f"a record is malformed: {error!r}") from error
    if not plan.pickled:
        return value
    if not allow_pickle:
        raise UnreadableError("it was stored with pickle. Pass allow_pickle=True if you trust who wrote this cache.")
    try:
        return pickle.loads(value[0], buffers=value[1:])
    except Exception as error:
        raise UnreadableError(f"unpickling it failed with {error!r}. Return plain data instead.") from error


class Plan:
    """How to read the bodies of one layout. `offsets` says where each leaf starts, by the `id` of its node."""

    def __init__(self, packed: bytes, depth: int = 0) -> None:
        self.root = layout.unpack(packed)
        self.size = 0
        self.offsets: dict[int, int] = {}
        self.pickled = self.root[0] == Kind.PICKLE and depth == 0
        self.read = self._reader_of(self.root[1] if self.pickled else self.root, depth)

    def _take(self, node: Node, size: int, alignment: int = 1) -> int:
        start = self.offsets[id(node)] = self.size + -self.size % alignment
        self.size = start + size
        return start

    def _reader_of(self, node: Node, depth: int) -> Reader:
        if depth > layout.MAX_DEPTH + 1:
            raise DamageError(f"a layout is nested deeper than the limit of {layout.MAX_DEPTH}")
        kind = node[0]
        if kind == Kind.TENSOR:
            return self._tensor(node)
        if kind in _NUMBERS:
            unpack, start = _NUMBERS[kind].unpack_from, self._take(node, _NUMBERS[kind].size)
            return lambda body: unpack(body, start)[0]
        if kind in _TEXTS:
            return self._text(node, _TEXTS[kind])
        if kind in _WRAPPERS:
            wrap, inner = _WRAPPERS[kind], self._reader_of(node[1], depth + 1)
            return lambda body: wrap(inner(body))
        if kind == Kind.LIBRARY_TYPE:
            fields = self._reader_of(node[2], depth + 1)
            return lambda body: _library_value(node, fields(body))
        if kind in _COLLECTIONS:
            collect = _COLLECTIONS[kind]
        elif kind in (Kind.DICT, Kind.ORDERED_DICT):
            collect = dict_builder(node, depth)
        elif kind in (Kind.NAMED_TUPLE, Kind.DATACLASS):
            collect = functools.partial(build_instance, node)
        else:
            return self._rare_leaf(node)
        readers = [self._reader_of(child, depth + 1) for child in node[-1]]
        if kind == Kind.TUPLE and len(readers) == 2:  # most samples are a pair
            first, second = readers
            return lambda body: (first(body), second(body))
        return lambda body: collect([read(body) for read in readers])

    def _rare_leaf(self, node: Node) -> Reader:
        kind = node[0]
        if kind == Kind.ARRAY:
            return self._array(node)
        if kind == Kind.NONE:
            return lambda body: None
        if kind == Kind.COMPLEX:
            start = self._take(node, 16)
            return lambda body: complex(*struct.unpack_from("<dd", body, start))
        if kind == Kind.NUMBER_LIST and node[1] in ("q", "d"):
            numbers = struct.Struct(f"<{node[2]:d}{node[1]}")
            start = self._take(node, numbers.size)
            return lambda body: list(numbers.unpack_from(body, start))
        if kind == Kind.NUMPY_SCALAR:
            dtype = arrays.numpy_dtype(node[1])
            start = self._take(node, dtype.itemsize)
            return lambda body: np.ndarray((), dtype, bytearray(body[start : start + dtype.itemsize]))[()]
        if kind == Kind.PATH:
            cls = _PATHS[node[1]]
            return self._text(node, lambda data: cls(_TEXTS[Kind.STR](data)))
        if kind == Kind.TORCH_DTYPE:
            constant = arrays.torch_dtype(node[1])
            return lambda body: constant
        if kind == Kind.ENUM:
            return lambda body: _member(node)
        raise DamageError(f"a layout has a node of unknown kind {kind!r}")

    def _text(self, node: Node, convert: Callable[[memoryview], Any]) -> Reader:
        place = self._take(node, _SPAN.size)

        def read(body: memoryview) -> Any:
            start, length = _SPAN.unpack_from(body, place)
            start += self.size
            if start + length > len(body):
                raise DamageError("a string reaches past the end of its record")
            return convert(body[start : start + length])

        return read

    def _buffer(self, node: Node, itemsize: int, make: Callable[[Any], Any]) -> Reader:
        shape, strides = node[2], node[3]
        if any(type(size) is not int or size < 0 for size in shape) or len(shape) > 64:
            raise DamageError("a layout has an impossible shape")
        if strides is not None and not arrays.is_dense(shape, strides):
            raise DamageError("a layout has impossible strides")
        size = math.prod(shape) * itemsize
        start = self._take(node, size, layout.ARRAY_ALIGNMENT)
        stop = start + size

        def read(body: memoryview) -> Any:
            # Only a field that is most of the record may keep the record alive. A kept label must not hold an image.
            shares = 2 * size >= len(body) or (size > _SMALL_FIELD and isinstance(body.obj, arrays.CopyOnWrite))
            return make(body[start:stop] if shares and not body.readonly else bytearray(body[start:stop]))

        return read

    def _tensor(self, node: Node) -> Reader:
        dtype = arrays.torch_dtype(node[1])
        if node[1].startswith("q"):
            raise DamageError("a layout has a quantized tensor without its scale")
        read = self._buffer(node, dtype.itemsize, arrays.tensor_maker(dtype, node[2], node[3]))
        return (lambda body: read(body).requires_grad_()) if node[4] else read

    def _array(self, node: Node) -> Reader:
        dtype, shape = arrays.numpy_dtype(node[1]), node[2]
        strides = node[3] and [step * dtype.itemsize for step in node[3]]
        return self._buffer(node, dtype.itemsize, lambda buffer: np.ndarray(shape, dtype, buffer, strides=strides))


def remembering(make: Callable[[bytes], P]) -> Callable[[bytes], P]:
    """Ragged samples have a layout for each length, and making a plan takes as long as reading 100 kB."""
    short, long, huge = (functools.lru_cache(maxsize=count)(make) for count in (4096, 256, 8))

    def plan_for(packed: bytes) -> P:
        size = len(packed)
        return (short if size <= _SHORT else long if size <= _LONG else huge)(packed)

    return plan_for


_plain_plans = remembering(Plan)


def dict_builder(node: Node, depth: int = 0) -> Callable[[list[Any]], Any]:
    cls = dict if node[0] == Kind.DICT else OrderedDict
    if all(type(key) is str for key in node[1]):
        return lambda values: cls(zip(node[1], values, strict=True))
    plans = [key if type(key) is str else (Plan(key[0], depth + 1), key[1]) for key in node[1]]

    def build(values: list[Any]) -> Any:
        keys = (key if isinstance(key, str) else key[0].read(memoryview(bytearray(key[1]))) for key in plans)
        return cls(zip(keys, values, strict=True))

    return build


def _class(node: Node, fits: Callable[[Any], bool]) -> Any:
    # Looked up on every read, because a notebook can define the class again.
    cls = find_class(*node[1])
    if cls is None or not fits(cls):
        name = ".".join(node[1])
        raise UnreadableError(f"its class {name} is not imported, or has changed. Import it before reading.")
    return cls


def build_instance(node: Node, values: list[Any]) -> Any:
    """A named tuple or dataclass, made without running any code of its class."""
    names = node[2]
    if node[0] == Kind.NAMED_TUPLE:
        cls = _class(node, lambda cls: issubclass(cls, tuple) and list(getattr(cls, "_fields", [None])) == names)
        return tuple.__new__(cls, values)
    cls = _class(node, lambda cls: dataclasses.is_dataclass(cls) and _required_fields(cls) <= set(names))
    instance = object.__new__(cls)
    for name, value in zip(names, values, strict=True):
        slot = getattr(cls, name, None)
        if type(slot).__name__ == "member_descriptor":
            slot.__set__(instance, value)  # type: ignore[union-attr]
        else:
            vars(instance)[name] = value
    return instance


def _library_value(node: Node, fields: Any) -> Any:
    cls = _class(node, lambda cls: adapter_for(cls) is not None)
    return adapter_for(cls).build(cls, fields)  # type: ignore[union-attr]


def _required_fields(cls: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(cls) if field.init}


def _member(node: Node) -> Any:
    key = node[2]
    if isinstance(key, str):
        return _class(node, lambda cls: issubclass(cls, enum.Enum) and key in cls.__members__)[key]
    return _class(node, lambda cls: issubclass(cls, enum.Flag))(key)
