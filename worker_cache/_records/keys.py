"""Indices and arguments as keys. Equal values give one key, and different values never do."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import enum
import hashlib
import operator
import os
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray

from worker_cache._codec import arrays
from worker_cache._codec.classes import attributes, class_name
from worker_cache._codec.layout import MAX_DEPTH
from worker_cache._records.stores.protocol import NAMED_KEYS

Index = int | str | bytes | tuple["Index", ...]

_PLAIN = {type(None), bool, int, float, str, bytes}
_TUPLE = class_name(tuple)
#: As an index, one of these is a batch. Under a shuffle it would never come again.
_BATCHES = (list, set, frozenset, dict, range)


def named_key(data: bytes) -> bytes:
    digest = bytearray(hashlib.blake2b(data, digest_size=16).digest())
    digest[7] |= 0x80  # sets it apart from every dense key, and from an empty slot
    return bytes(digest)


def named_keys(data: Iterable[bytes]) -> NDArray[np.void]:
    """The same for many."""
    digests = bytearray().join([hashlib.blake2b(each, digest_size=16).digest() for each in data])
    np.frombuffer(digests, np.uint8)[7::16] |= 0x80
    return np.frombuffer(digests, NAMED_KEYS)


def as_argument(index: Any) -> Any:
    """What the dataset is given. Integers of any kind are one index, so they become an `int`."""
    with contextlib.suppress(TypeError):
        return _plain_index(index)
    return index


def key_of_index(index: Any) -> bytes | None:
    """None if nothing in the index itself can be a key."""
    with contextlib.suppress(TypeError):
        return named_key(index_label(_plain_index(index)))
    with contextlib.suppress(TypeError):
        if not isinstance(index, _BATCHES) and not getattr(index, "ndim", 0):
            return named_key(b"\xc1" + argument_bytes(index))  # no value starts with this byte in msgpack
    return None


def _plain_index(index: Any) -> Index:
    """Raises TypeError unless it is made of integers, strings and bytes."""
    if isinstance(index, str):
        return str.__str__(index) if type(index) in (str, np.str_) or not isinstance(index, enum.Enum) else index
    if isinstance(index, bytes):
        return bytes(index)
    if isinstance(index, tuple):
        items = map(_plain_index, index)
        return tuple.__new__(type(index), items) if hasattr(index, "_fields") else tuple(items)
    if not getattr(index, "ndim", 0) and hasattr(index, "__index__"):
        try:
            return int(operator.index(index))
        except TypeError:
            pass
    raise TypeError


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
    return _plain_index(unpacked)


def argument_bytes(value: Any) -> bytes:
    """Raises TypeError, with the offending type as its message, for a value that cannot be a key."""
    return _pack(_canonical(value, 0))


def bytes_of_many(values: Iterable[Any]) -> list[bytes]:
    """The same for many."""
    pack = msgpack.Packer(unicode_errors="surrogatepass", default=_big_integer).pack
    return [pack(_canonical(value, 0)) for value in values]


def _canonical(value: Any, depth: int) -> Any:
    """Plain data. Every list in it starts with a tag, so no two kinds of value look alike."""
    cls = type(value)
    if cls in _PLAIN:
        return value
    if depth > MAX_DEPTH:
        raise TypeError("cycle or very deep structure")
    if cls is tuple:  # first, because a dataset may have millions of such keys
        return ["sequence", _TUPLE, *[each if type(each) in _PLAIN else _canonical(each, depth + 1) for each in value]]
    if isinstance(value, enum.Enum):
        return ["enum", class_name(cls), _canonical(value.value, depth + 1)]
    if isinstance(value, (np.bool_, np.integer, np.float16, np.float32, np.float64, np.str_, np.bytes_)):
        if not isinstance(value, np.timedelta64):
            return value.item()
    elif isinstance(value, PurePath):
        return ["path", os.fspath(value)]
    elif cls in (complex, range, torch.dtype, type(...)):
        return ["text", cls.__name__, repr(value)]
    elif isinstance(value, (datetime.date, datetime.time, datetime.timedelta)):
        # pandas' classes are among these, and show their nanoseconds only as text.
        return ["time", class_name(cls), str(value), str(getattr(value, "tzinfo", None)), getattr(value, "fold", 0)]
    elif cls is slice:
        return ["slice", _canonical((value.start, value.stop, value.step), depth + 1)]
    elif cls in (list, torch.Size) or (isinstance(value, tuple) and hasattr(cls, "_fields")):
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
