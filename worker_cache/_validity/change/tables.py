"""Remembers the contents of long lists, arrays, tensors and data frames, to tell when they are edited in place."""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import mmap
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.managers import DictProxy, ListProxy, NamespaceProxy, ValueProxy  # type: ignore[attr-defined]
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from worker_cache._codec import arrays
from worker_cache._codec.classes import attributes, package_name
from worker_cache._reflection import bytecode, origins
from worker_cache._reflection.generators import GENERATOR_TYPES
from worker_cache._reflection.objects import SCALARS
from worker_cache._system.lazy import lazy
from worker_cache._torch import tensors
from worker_cache._validity.identity.hasher import Hasher

#: What a `multiprocessing.Manager` gives.
PROXIES = (ValueProxy, NamespaceProxy, DictProxy, ListProxy)

_ROWS_IN_A_PART = 256
_BYTES_IN_A_PART = 4 << 20
#: Up to this size, copying an array's bytes is quicker than making a view of them.
_SMALL_ARRAY = 16 << 10
#: A mapped file that is larger than this is source data, and is not read just to be watched.
_LARGEST_MAPPING = 1 << 20

# Rough costs in seconds. They are fixed and not measured, so that what is checked when does not depend on the load.
_PER_CALL, _PER_POINTER, _PER_ENTRY, _PER_BYTE, _PER_PACKED_BYTE, _PER_MESSAGE = 3e-6, 1e-9, 2e-8, 1e-10, 5e-9, 1e-4


class Part(NamedTuple):
    holds: Callable[[], bool]
    seconds: float


class Table:
    """What one object held when this was made. It is checked a part at a time."""

    def __init__(self, source: Any, parts: list[Part], digest: Callable[[], object] | None) -> None:
        """Without `digest`, the contents are not all known, and the table equals only itself."""
        self.source, self.parts, self._digest = source, parts, digest
        self.seconds = sum(part.seconds for part in parts)
        self.marks = marks_of(source)
        #: Whether another process can change it.
        self.is_shared = is_shared(source)
        self.is_stale = False

    @property
    def is_portable(self) -> bool:
        """Whether another process would find the same digest for the same contents."""
        return self._digest is not None and bool(self.parts)

    @lazy
    def digest(self) -> object:
        return (id(self.source), time.time_ns()) if self._digest is None else self._digest()

    def check(self, parts: Iterable[Part] | None = None) -> bool:
        try:
            for part in self.parts if parts is None else parts:
                if not part.holds():
                    self.is_stale = True
        except Exception:  # it has changed so much that it cannot be compared
            self.is_stale = True
        return not self.is_stale


def marks_of(value: Any) -> tuple[Any, ...]:
    """What shows at almost no cost that a table has changed."""
    if isinstance(value, torch.Tensor):
        return (tensors.edit_count(value),)
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    if is_frame(value):
        # pandas replaces one of these when a column or the index is assigned.
        manager = origins.own_dict(value).get("_mgr")
        return id(manager), id(getattr(manager, "blocks", None)), id(value.index)
    base = next((base for base in (list, dict, set) if isinstance(value, base)), None)
    return () if base is None else (base.__len__(value),)


def is_frame(value: object) -> bool:
    return any(
        base.__name__ in ("DataFrame", "Series") and package_name(base) == "pandas" for base in type(value).__mro__
    )


def _owner_of(array: Any) -> Any:
    while isinstance(array, np.ndarray):
        array = array.base
    return array.obj if isinstance(array, memoryview) else array


def is_shared(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.layout is torch.strided and value.is_shared()
    owner = _owner_of(value)
    return is_shared(owner) if isinstance(owner, torch.Tensor) else origins.is_handle(owner)


class RowHasher(Hasher):
    """Hashes the rows of a table without running their code, and without what decoding writes to them."""

    def __init__(self, ignored_in: Callable[[type], set[str]]) -> None:
        super().__init__(_describe_code, operator.attrgetter("__qualname__"), None)
        self._ignored_in = functools.cache(ignored_in)
        #: An estimate of the time that hashing has taken so far.
        self.seconds = 0.0

    def _pack(self, value: Any) -> bytes:
        packed = super()._pack(value)
        self.seconds += len(packed) * _PER_PACKED_BYTE
        return packed

    def _contents(self, value: Any) -> Any:
        self.seconds += _PER_CALL
        if isinstance(value, GENERATOR_TYPES):
            return []
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return [tensors.edit_count(value)]
        if isinstance(value, (np.ndarray, torch.Tensor)):
            self.seconds += getattr(value, "nbytes", 0) * _PER_BYTE
        elif not isinstance(value, (dict, list, tuple, enum.Enum)) and not is_frame(value) and attributes(value):
            ignored = self._ignored_in(type(value))  # type: ignore[arg-type]
            return {name: item for name, item in self.attributes(value).items() if name not in ignored}
        return super()._contents(value)


def _describe_code(code: Any) -> Any:
    return bytecode.summarize(code.__code__).digest if hasattr(code, "__code__") else code.__name__


def table_of(value: Any, hasher: RowHasher, deadline: float) -> Table:
    """Whatever has not been read by the `deadline` of `time.monotonic` goes unwatched."""
    if isinstance(value, (list, tuple, dict, set, frozenset)):
        return _flat_table(value, hasher) or _hashed_table(value, _row_readers(value, hasher), hasher, deadline)
    if is_frame(value):
        return _hashed_table(value, _column_readers(value, hasher), hasher, deadline)
    if isinstance(value, (np.ndarray, torch.Tensor)):
        readers = _array_readers(value, hasher) if _is_in_memory(value) else None
        return Table(value, [], None) if readers is None else _hashed_table(value, readers, hasher, deadline)
    if isinstance(value, PROXIES):
        return _hashed_table(value, [(lambda: hasher.digest(_behind(value)), _PER_MESSAGE)], hasher, deadline)
    if isinstance(value, collections.deque):
        return _hashed_table(value, [(lambda: hasher.digest(list(value)), _PER_CALL)], hasher, deadline)
    if (size := buffer_size(value)) is not None:
        reader = (lambda: xxh3_64_intdigest(value), _PER_CALL + size * _PER_BYTE)
        return _hashed_table(value, [reader], hasher, deadline)
    # Native objects cannot be watched, but one that takes another's place can be compared with it.
    is_large = hasattr(type(value), "__array__") or hasattr(type(value), "__arrow_c_stream__")
    return Table(value, [], None if is_large else lambda: hasher.digest(value))


def _behind(proxy: Any) -> object:
    value = proxy._getvalue()
    return value if isinstance(value, (dict, list)) else vars(value)


def buffer_size(value: object) -> int | None:
    """The bytes in an object that is a plain block of memory."""
    try:
        with memoryview(value) as view:  # type: ignore[arg-type]
            return view.nbytes if view.c_contiguous else None
    except (TypeError, ValueError, BufferError):
        return None


def _flat_table(value: Any, hasher: RowHasher) -> Table | None:
    """For rows that cannot change. Comparing with a shallow copy is a hundred times as quick as hashing."""
    base: Any = next(base for base in (list, tuple, dict, set, frozenset) if isinstance(value, base))
    copy = dict(dict.items(value)) if base is dict else base(base.__iter__(value))
    rows = copy.values() if base is dict else copy
    kinds = set(map(type, rows))
    if all(issubclass(kind, tuple) for kind in kinds):
        kinds = set(map(type, itertools.chain.from_iterable(rows)))
    if not all(issubclass(kind, (*SCALARS, type(None))) for kind in kinds):
        return None
    seconds = len(copy) * (_PER_POINTER if base in (list, tuple) else _PER_ENTRY)
    part = Part(functools.partial(base.__eq__, value, copy), seconds)
    return Table(value, [part], lambda: hasher.attribute("", copy))


#: A function that hashes one part of a table, and its cost beyond what the hasher counts.
_Reader = tuple[Callable[[], object], float]


def _hashed_table(value: Any, readers: Iterable[_Reader], hasher: RowHasher, deadline: float) -> Table:
    parts: list[Part] = []
    digests = []
    for read, seconds in readers:
        if parts and time.monotonic() > deadline:
            return Table(value, parts, None)
        before = hasher.seconds
        digests.append(read())
        parts.append(Part(functools.partial(_reads_as, read, digests[-1]), seconds + hasher.seconds - before))
    return Table(value, parts, lambda: digests)


def _reads_as(read: Callable[[], object], digest: object) -> bool:
    return read() == digest


def _row_readers(value: Any, hasher: RowHasher) -> Iterator[_Reader]:
    keys = list(dict.keys(value)) if isinstance(value, dict) else None
    rows = value if isinstance(value, (list, tuple)) else keys or list(value)
    base: Any = tuple if isinstance(rows, tuple) else list

    def read(start: int) -> object:
        some = base.__getitem__(rows, slice(start, start + _ROWS_IN_A_PART))
        return hasher.digest(some if keys is None else [some, [dict.__getitem__(value, key) for key in some]])

    for start in range(0, base.__len__(rows), _ROWS_IN_A_PART):
        yield functools.partial(read, start), _PER_CALL


def _column_readers(frame: Any, hasher: RowHasher) -> Iterator[_Reader]:
    def read(place: int) -> object:
        column = frame.iloc[:, place] if frame.ndim == 2 else frame
        return str(column.name), _column_digest(column, hasher)

    yield lambda: hasher.digest(_labels_of(frame.index)), 10 * _PER_CALL
    for place in range(frame.shape[1] if frame.ndim == 2 else 1):
        yield functools.partial(read, place), 20 * _PER_CALL + len(frame) * 8 * _PER_BYTE


def _labels_of(index: Any) -> object:
    """The labels alone, because an index also keeps what earlier look-ups have worked out."""
    return (index.start, index.stop, index.step) if type(index).__name__ == "RangeIndex" else index.tolist()


def _column_digest(column: Any, hasher: RowHasher) -> object:
    if isinstance(column.dtype, np.dtype):
        return _array_digest(column.to_numpy(), hasher)
    hasher.seconds += len(column) * _PER_ENTRY
    return str(column.dtype), hasher.digest(column.to_numpy(object).tolist())


def _is_in_memory(array: Any) -> bool:
    if isinstance(array, torch.Tensor):
        return array.is_cpu and array.layout is torch.strided and not (array.is_quantized or array.is_nested)
    return not isinstance(_owner_of(array), mmap.mmap) or array.nbytes <= _LARGEST_MAPPING


def _array_readers(array: Any, hasher: RowHasher) -> Iterator[_Reader]:
    if array.nbytes <= _BYTES_IN_A_PART:
        yield functools.partial(_array_digest, array, hasher), _PER_CALL + array.nbytes * _PER_BYTE
        return
    step = max(_BYTES_IN_A_PART * len(array) // array.nbytes, 1)
    for start in range(0, len(array), step):
        # The view is made anew each time, because a tensor's memory can move.
        yield lambda start=start: _array_digest(array[start : start + step], hasher), _BYTES_IN_A_PART * _PER_BYTE  # type: ignore[misc]


def _array_digest(array: Any, hasher: RowHasher) -> object:
    if isinstance(array, torch.Tensor):
        with tensors.ignoring_subclasses():
            return str(array.dtype), *array.shape, xxh3_64_intdigest(arrays.tensor_bytes(array.contiguous())[0].data)
    if array.dtype.hasobject:
        return hasher.digest(array.tolist())
    if array.nbytes <= _SMALL_ARRAY:
        return array.dtype.str, *array.shape, xxh3_64_intdigest(array.tobytes())
    contiguous = np.ascontiguousarray(array).reshape(-1)
    return array.dtype.str, *array.shape, xxh3_64_intdigest(contiguous.view(np.uint8).data)
