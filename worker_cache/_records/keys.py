"""Indices and arguments as keys. Equal values give one key, and different values never do."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import operator
import os
from pathlib import PurePath
from typing import Any

import msgpack
import numpy as np
import torch

from worker_cache._codec import arrays
from worker_cache._codec.classes import attributes, class_name
from worker_cache._codec.layout import MAX_DEPTH

Index = int | str | bytes | tuple["Index", ...]


def named_key(data: bytes) -> bytes:
    digest = bytearray(hashlib.blake2b(data, digest_size=16).digest())
    digest[7] |= 0x80  # sets it apart from every dense key, and from an empty slot
    return bytes(digest)


def plain_index(index: Any) -> Index:
    """An index in builtins, so that the dataset decodes the same sample whichever kind of integer asked for it."""
    if isinstance(index, str):
        return str.__str__(index) if type(index) in (str, np.str_) or not isinstance(index, enum.Enum) else index
    if isinstance(index, bytes):
        return bytes(index)
    if isinstance(index, tuple):
        items = map(plain_index, index)
        return tuple.__new__(type(index), items) if hasattr(index, "_fields") else tuple(items)
    if not getattr(index, "ndim", 0) and hasattr(index, "__index__"):
        try:
            return int(operator.index(index))
        except TypeError:
            pass
    raise TypeError(
        f"cannot use a {type(index).__name__} as an index of a CachedDataset: it takes an integer, a string, bytes or "
        "a tuple of those. If your dataset takes a whole batch as its index, put @cached on the step for one sample."
    )


def _pack(value: Any) -> bytes:
    return bytes(msgpack.packb(value, unicode_errors="surrogatepass", default=_big_integer))


def _big_integer(value: int) -> msgpack.ExtType:
    return msgpack.ExtType(0, hex(value).encode())


def index_label(index: Index) -> bytes:
    return _pack(index)


def labelled_index(label: bytes) -> Index:
    unpacked = msgpack.unpackb(
        label, use_list=False, unicode_errors="surrogatepass", ext_hook=lambda _, text: int(text, 16)
    )
    return plain_index(unpacked)


def argument_bytes(value: Any) -> bytes:
    """Raises TypeError, with the offending type as its message, for a value that cannot be a key."""
    return _pack(_canonical(value, 0))


def _canonical(value: Any, depth: int) -> Any:
    """Plain data. Every list in it starts with a tag, so no two kinds of value look alike."""
    cls = type(value)
    if value is None or cls in (bool, int, float, str, bytes):
        return value
    if depth > MAX_DEPTH:
        raise TypeError("cycle or very deep structure")
    if isinstance(value, enum.Enum):
        return ["enum", class_name(cls), _canonical(value.value, depth + 1)]
    if isinstance(value, (np.bool_, np.integer, np.float16, np.float32, np.float64, np.str_, np.bytes_)):
        if not isinstance(value, np.timedelta64):
            return value.item()
    elif isinstance(value, PurePath):
        return ["path", os.fspath(value)]
    elif cls in (complex, range, torch.dtype):
        return ["text", cls.__name__, repr(value)]
    elif cls is slice:
        return ["slice", _canonical((value.start, value.stop, value.step), depth + 1)]
    elif cls in (list, tuple, torch.Size) or (isinstance(value, tuple) and hasattr(cls, "_fields")):
        return ["sequence", class_name(cls), *(_canonical(item, depth + 1) for item in value)]
    elif cls in (set, frozenset, dict):
        items = value.items() if cls is dict else value
        return ["dict" if cls is dict else "set", *sorted(_pack(_canonical(item, depth + 1)) for item in items)]
    elif dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__"):
        return ["object", class_name(cls), _canonical(attributes(value), depth + 1)]
    elif arrays.is_plain(value):
        return ["tensor", str(value.dtype), list(value.shape), arrays.tensor_bytes(value.contiguous())[0].data]
    if (cls is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return ["array", arrays.describe_dtype(value.dtype), list(value.shape), value.tobytes()]
    raise TypeError(f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins."))
