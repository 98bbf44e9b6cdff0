"""A sample to its layout and the chunks of its body."""

from __future__ import annotations

import dataclasses
import enum
import json
import pathlib
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from worker_cache._codec import arrays, images, layout, pickling, sparse
from worker_cache._codec.classes import attributes, class_name, find_class
from worker_cache._codec.layout import Kind, Node
from worker_cache._codec.libraries.adapter import Adapter
from worker_cache._codec.libraries.known import adapter_for
from worker_cache._errors import UncacheableError
from worker_cache._system.files import Buffer

_LEAVE_OUT = "Leave it out of the sample, or add it in transform=."
_TRY_PICKLE = "Pass allow_pickle=True, or leave it out of the sample and add it in transform=."
_MOVE_LATER = "Return it on the CPU, and move the batch to the device in the training loop."
_SHORTEST_NUMBER_LIST = 32


class _Refused(Exception):
    def __init__(self, what: str, cure: str = _TRY_PICKLE) -> None:
        self.what, self.cure = what, cure
        self.path = ""


def serialize(sample: Any, *, allow_pickle: bool = False) -> tuple[bytes, list[Buffer]]:
    """The layout, and chunks that may view the sample's memory. Raises UncacheableError, naming the field."""
    try:
        return _Serializer().finish(sample)
    except _Refused as refusal:
        problem = f"cannot cache {f'the field {refusal.path}' if refusal.path else 'it'} ({refusal.what})"
        if not allow_pickle or refusal.cure is not _TRY_PICKLE:
            raise UncacheableError(f"{problem}. {refusal.cure}") from None
    # The whole sample, not the one field: fields may refer to each other.
    try:
        stream, buffers = pickling.dumps(sample, _HostPickler)
    except _Refused as refusal:
        raise UncacheableError(f"{problem}, which holds {refusal.what}. {refusal.cure}") from None
    except Exception as error:
        raise UncacheableError(f"{problem}, and pickle failed: {error}. {_LEAVE_OUT}") from error
    return _Serializer().finish([np.frombuffer(part, np.uint8) for part in (stream, *buffers)], Kind.PICKLE)


class _HostPickler(pickling.TensorPickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            _require_storable(value)
        return super().reducer_override(value)


def _require_storable(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        raise _Refused(f"a tensor on {tensor.device}", _MOVE_LATER)
    if tensor.grad_fn is not None:
        raise _Refused("a tensor in an autograd graph", "Call .detach() on it, or decode under torch.no_grad().")


def _a(value: object) -> str:
    cls = type(value)
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


class _Serializer:
    def __init__(self, depth: int = 0) -> None:
        self.fixed: list[Buffer] = []
        self.size = 0
        self.texts: list[Buffer] = []
        self.text_size = 0
        self.depth = depth

    def finish(self, sample: Any, wrapper: Kind | None = None) -> tuple[bytes, list[Buffer]]:
        root = self.node(sample)
        packed = layout.pack(root if wrapper is None else [wrapper, root])
        if len(packed) > layout.MAX_LAYOUT:
            raise _Refused("too many fields")
        return packed, self.fixed + self.texts

    def node(self, value: Any) -> Node:
        return _BY_TYPE.get(type(value), _Serializer.other)(self, value)

    def children(self, values: Iterable[Any], label: Callable[[int], str] = "[{}]".format) -> list[Node]:
        if self.depth >= layout.MAX_DEPTH:
            raise _Refused(f"a cycle, or more than {layout.MAX_DEPTH} levels of nesting")
        self.depth += 1
        nodes: list[Node] = []
        try:
            for value in values:
                nodes.append(self.node(value))
        except _Refused as refusal:
            refusal.path = (label(len(nodes)) + refusal.path)[:200]
            raise
        self.depth -= 1
        return nodes

    def wrapped(self, kind: Kind, fields: Any) -> Node:
        return [kind, *self.children([fields], lambda _: "")]

    def put(self, data: Buffer, alignment: int = 1) -> None:
        if gap := -self.size % alignment:
            self.fixed.append(bytes(gap))
        self.fixed.append(data)
        self.size += gap + len(data)

    def number(self, kind: Kind, code: str, *values: Any) -> Node:
        self.put(struct.pack(code, *values))
        return [kind]

    def text(self, kind: Kind, data: Buffer) -> Node:
        self.put(struct.pack("<QQ", self.text_size, len(data)))
        self.texts.append(data)
        self.text_size += len(data)
        return [kind]

    def string(self, value: str, kind: Kind = Kind.STR) -> Node:
        return self.text(kind, value.encode("utf-8", "surrogatepass"))

    def integer(self, value: int) -> Node:
        if -(2**63) <= value < 2**63:
            return self.number(Kind.INT, "<q", value)
        return self.text(Kind.BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))

    def sequence(self, values: list[Any]) -> Node:
        if len(values) >= _SHORTEST_NUMBER_LIST:
            types = set(map(type, values))
            if types == {float} or (types == {int} and -(2**63) <= min(values) <= max(values) < 2**63):
                code = "d" if types == {float} else "q"
                return [*self.number(Kind.NUMBER_LIST, f"<{len(values)}{code}", *values), code, len(values)]
        return [Kind.LIST, self.children(values)]

    def mapping(self, value: dict[Any, Any]) -> Node:
        if getattr(value, "__dict__", None):
            raise _Refused(f"{_a(value)} with attributes")
        keys = list(value)
        children = self.children(value.values(), lambda place: f"[{_show(keys[place])}]")
        kind = Kind.DICT if type(value) is dict else Kind.ORDERED_DICT
        return [kind, [key if type(key) is str else self.key(key) for key in keys], children]

    def key(self, key: Any) -> list[bytes]:
        """A key that is not a string, as a small sample of its own inside the layout."""
        try:
            packed, chunks = _Serializer(self.depth + 1).finish(key)
        except _Refused as refusal:
            raise _Refused(f"a dict whose key is {refusal.what}", refusal.cure) from None
        return [packed, b"".join(chunks)]

    def dtype(self, dtype: np.dtype[Any]) -> Any:
        try:
            description = arrays.describe_dtype(dtype)
            if not dtype.hasobject and dtype.metadata is None and arrays.numpy_dtype(description) == dtype:
                return description
        except (TypeError, ValueError):
            pass
        raise _Refused(f"a NumPy value of dtype {dtype}")

    def array(self, value: np.ndarray[Any, Any]) -> Node:
        description = self.dtype(value.dtype)
        raw, strides = arrays.array_bytes(np.asarray(value))
        self.put(raw.data, layout.ARRAY_ALIGNMENT)
        return [Kind.ARRAY, description, list(value.shape), strides]

    def tensor(self, value: torch.Tensor) -> Node:
        _require_storable(value)
        if value.dtype in (torch.quint8, torch.qint8, torch.qint32) and value.qscheme() == torch.per_tensor_affine:
            return self.wrapped(Kind.QUANTIZED, (value.int_repr(), value.q_scale(), value.q_zero_point()))
        if arrays.is_plain(value):
            raw, strides = arrays.tensor_bytes(value)
            self.put(raw.data, layout.ARRAY_ALIGNMENT)
            return [Kind.TENSOR, arrays.dtype_name(value.dtype), list(value.shape), strides, value.requires_grad]
        if sparse.is_sparse(value):
            return self.wrapped(Kind.SPARSE, sparse.sparse_fields(value))
        raise _Refused("a nested or quantized tensor, or one with attributes")

    def other(self, value: Any) -> Node:
        cls = type(value)
        if isinstance(value, enum.Enum):
            member = value.value if isinstance(value, enum.Flag) else value.name
            return [Kind.ENUM, self.findable(value), member]
        if isinstance(value, np.generic) and cls.__module__ == "numpy":
            array = np.asarray(value)
            # An array drops the trailing NULs of a string, which the scalar keeps.
            if type(array[()]) is cls and (array.dtype.kind not in "SU" or len(array[()]) == len(value)):  # type: ignore[arg-type]
                description = self.dtype(array.dtype)
                self.put(array.tobytes())
                return [Kind.NUMPY_SCALAR, description]
        elif isinstance(value, tuple) and hasattr(cls, "_fields") and not getattr(value, "__dict__", None):
            return self.instance(Kind.NAMED_TUPLE, value, dict(zip(cls._fields, value, strict=True)))
        elif dataclasses.is_dataclass(cls) and cls.__new__ is object.__new__:
            return self.instance(Kind.DATACLASS, value, attributes(value))
        elif images.is_image(value):
            if getattr(value, "n_frames", 1) > 1:
                raise _Refused("an image file with several frames", "Return the frames, or one frame with .copy().")
            return self.wrapped(Kind.IMAGE, images.image_fields(value))
        elif isinstance(value, torch.Tensor):
            _require_storable(value)
        adapter = adapter_for(cls)
        if adapter is None:
            raise _Refused(_a(value))
        return self.library_type(value, adapter)

    def library_type(self, value: Any, adapter: Adapter) -> Node:
        name = class_name(type(value))
        try:
            if find_class(*name) is not type(value):
                raise ValueError("of a class that is made as the program runs")
            fields = adapter.fields(value)
        except ValueError as error:
            raise _Refused(f"{_a(value)} {error}") from None
        return [Kind.LIBRARY_TYPE, name, *self.children([fields], lambda _: "")]

    def findable(self, value: object) -> list[str]:
        name = class_name(type(value))
        if find_class(*name) is not type(value):
            raise _Refused(_a(value), "Define its class at the top level of a module, under its own name.")
        return name

    def instance(self, kind: Kind, value: object, fields: dict[str, Any]) -> Node:
        names = list(fields)
        return [kind, self.findable(value), names, self.children(fields.values(), lambda place: f".{names[place]}")]


def _show(key: object) -> str:
    return json.dumps(key) if type(key) is str else repr(key)


def _collection(kind: Kind) -> Callable[[_Serializer, Any], Node]:
    return lambda serializer, values: [kind, serializer.children(values)]


def _bounds(kind: Kind) -> Callable[[_Serializer, Any], Node]:
    return lambda serializer, value: [kind, serializer.children((value.start, value.stop, value.step))]


def _path(serializer: _Serializer, path: pathlib.PurePath) -> Node:
    return [*serializer.string(str(path), Kind.PATH), type(path).__name__]


_BY_TYPE: dict[type, Callable[[_Serializer, Any], Node]] = {
    type(None): lambda serializer, value: [Kind.NONE],
    bool: lambda serializer, value: serializer.number(Kind.BOOL, "?", value),
    int: _Serializer.integer,
    float: lambda serializer, value: serializer.number(Kind.FLOAT, "<d", value),
    complex: lambda serializer, value: serializer.number(Kind.COMPLEX, "<dd", value.real, value.imag),
    str: _Serializer.string,
    bytes: lambda serializer, value: serializer.text(Kind.BYTES, value),
    bytearray: lambda serializer, value: serializer.text(Kind.BYTEARRAY, value),
    pathlib.PosixPath: _path,
    pathlib.PurePosixPath: _path,
    pathlib.PureWindowsPath: _path,
    tuple: _collection(Kind.TUPLE),
    list: _Serializer.sequence,
    set: _collection(Kind.SET),
    frozenset: _collection(Kind.FROZENSET),
    dict: _Serializer.mapping,
    OrderedDict: _Serializer.mapping,
    range: _bounds(Kind.RANGE),
    slice: _bounds(Kind.SLICE),
    np.ndarray: _Serializer.array,
    np.memmap: _Serializer.array,  # a private copy of a mapped array is a plain array
    torch.Tensor: _Serializer.tensor,
    torch.Size: _collection(Kind.SIZE),
    torch.dtype: lambda serializer, value: [Kind.TORCH_DTYPE, arrays.dtype_name(value)],
}
