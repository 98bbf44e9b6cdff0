"""The layout: a sample's tree, dtypes and shapes, without its values. This module does not import torch.

A node is a list that starts with its kind. Leaves take their bytes from the body in order: first all that have a
fixed size, then the text of strings. Samples that differ only in their values share one layout.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import msgpack

from worker_cache._errors import DamageError

MAX_DEPTH = 64
MAX_LAYOUT = 16 << 20
ARRAY_ALIGNMENT = 16

Node = list[Any]


class Kind(IntEnum):
    """The numbers are part of the stored format."""

    NONE = 0
    BOOL = 1
    INT = 2
    FLOAT = 3
    COMPLEX = 4
    BIG_INT = 5
    STR = 6
    BYTES = 7
    BYTEARRAY = 8
    PATH = 9  # class name
    TUPLE = 10  # children
    LIST = 11  # children
    SET = 12  # children
    FROZENSET = 13  # children
    DICT = 14  # keys, children
    ORDERED_DICT = 15  # keys, children
    NUMBER_LIST = 16  # struct code, count
    ARRAY = 17  # dtype, shape, strides
    NUMPY_SCALAR = 18  # dtype
    TENSOR = 19  # dtype, shape, strides, requires_grad
    QUANTIZED = 20  # child
    SIZE = 21  # children
    RANGE = 22  # children
    SLICE = 23  # children
    TORCH_DTYPE = 24  # name
    IMAGE = 25  # child
    NAMED_TUPLE = 26  # class, field names, children
    DATACLASS = 27  # class, field names, children
    ENUM = 28  # class, member name or flag value
    PICKLE = 29  # child
    SPARSE = 30  # child
    LIBRARY_TYPE = 31  # class, child


def pack(root: Node) -> bytes:
    return bytes(msgpack.packb(root, unicode_errors="surrogatepass"))


def unpack(layout: bytes) -> Node:
    if len(layout) > MAX_LAYOUT:
        raise DamageError(f"a layout is larger than the limit of {MAX_LAYOUT} bytes")
    try:
        root: Node = msgpack.unpackb(layout, unicode_errors="surrogatepass")
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise DamageError(f"a layout is malformed: {error!r}") from error
    return root


def describe(layout: bytes) -> str:
    """A layout as a person would write it, such as `(tensor uint8[3, 32, 32], int)`."""
    try:
        return _describe(unpack(layout))
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise DamageError(f"a layout is malformed: {error!r}") from error


def _describe(node: Node) -> str:
    kind = Kind(node[0])
    if kind in (Kind.ARRAY, Kind.TENSOR):
        return f"{kind.name.lower()} {node[1]}{node[2]}"
    if kind in (Kind.TUPLE, Kind.LIST):
        return ("({})" if kind == Kind.TUPLE else "[{}]").format(_few([_describe(child) for child in node[1]]))
    if kind in (Kind.DICT, Kind.ORDERED_DICT, Kind.NAMED_TUPLE, Kind.DATACLASS):
        names = (key if isinstance(key, str) else "<key>" for key in node[-2])
        fields = _few([f"{name}: {_describe(child)}" for name, child in zip(names, node[-1], strict=True)])
        return f"{node[1][1] if len(node) == 4 else ''}{{{fields}}}"
    if kind == Kind.LIBRARY_TYPE:
        return str(node[1][1])
    return kind.name.lower().replace("_", " ")


def _few(items: list[str]) -> str:
    return ", ".join(items if len(items) <= 8 else [*items[:6], f"and {len(items) - 6} more"])
