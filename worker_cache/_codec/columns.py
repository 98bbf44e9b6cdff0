"""Builds the batch that `default_collate` would, a field at a time, straight from bodies that share a layout."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from worker_cache._codec import arrays
from worker_cache._codec.arrays import Allocate
from worker_cache._codec.deserialize import Plan, build_instance, dict_builder
from worker_cache._codec.layout import Kind, Node
from worker_cache._errors import DamageError
from worker_cache._system import mappings

Numbers = NDArray[np.int64] | int

_BRIEF_COPY, _LONG_ROW = 2 << 20, 16 << 10
_NUMBERS = {Kind.BOOL: torch.bool, Kind.INT: torch.int64, Kind.FLOAT: torch.float64}


@functools.lru_cache(maxsize=256)
def _item(size: int) -> np.dtype[Any]:
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


class Bodies:
    """The bodies of one batch, at `offsets` in one array. A `start` says where a field is in the first of them."""

    __slots__ = ("_data", "_lengths", "_offsets", "_own_starts")

    def __init__(
        self,
        data: arrays.Bytes,
        offsets: NDArray[np.int64],
        lengths: NDArray[np.int64],
        own_starts: Mapping[int, NDArray[np.int64]] | None = None,
    ) -> None:
        self._data, self._offsets, self._lengths, self._own_starts = data, offsets, lengths, own_starts

    @classmethod
    def of(cls, bodies: Sequence[memoryview]) -> Bodies:
        """From bodies that lie anywhere. Small ones are quicker to copy than to find."""
        lengths = np.fromiter(map(len, bodies), np.int64, len(bodies))
        if lengths.sum() < _BRIEF_COPY or not lengths.all():
            return cls(np.frombuffer(b"".join(bodies), np.uint8), np.cumsum(lengths) - lengths, lengths)
        return cls(*mappings.span_of([np.frombuffer(body, np.uint8) for body in bodies]), lengths)

    def with_own_starts(self, starts: list[list[int]]) -> Bodies:
        """For bodies that have the same fields in other places. `starts` lists those of each body."""
        own_starts = dict(zip(starts[0], np.array(starts, np.int64).T, strict=True))
        return Bodies(self._data, self._offsets, self._lengths, own_starts)

    def __len__(self) -> int:
        return len(self._offsets)

    def split(self, counts: Sequence[int]) -> list[Bodies]:
        """Into runs of so many bodies."""
        if len(counts) == 1:
            return [self]
        runs = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(counts, initial=0)))
        return [Bodies(self._data, self._offsets[run], self._lengths[run], self._starts_in(run)) for run in runs]

    def _starts_in(self, run: slice) -> Mapping[int, NDArray[np.int64]] | None:
        return self._own_starts and {start: own[run] for start, own in self._own_starts.items()}

    @property
    def have_own_starts(self) -> bool:
        return self._own_starts is not None

    def starts_of(self, start: int) -> Numbers:
        return start if self._own_starts is None else self._own_starts[start]

    def column(self, start: int, size: int, allocate: Allocate = None) -> arrays.Bytes:
        """A new array with a row for each body: `size` bytes from `start`. Only its bytes count, not its dtype."""
        if self._own_starts is None:
            return _rows(self._data, self._offsets, start, size, allocate)
        return _rows(self._data, self._offsets + self._own_starts[start], 0, size, allocate)

    def numbers(self, start: int, count: int) -> NDArray[np.int64]:
        """For each of `count` integers from `start`, a row with every body's value."""
        return np.frombuffer(self.column(start, 8 * count), np.int64).reshape(-1, count).T

    def texts(self, start: int, texts_start: int) -> list[memoryview]:
        """Each body's bytes of the text field at `start`."""
        starts, sizes = self.numbers(start, 2)
        starts = starts + self.starts_of(texts_start)
        if self._reach_outside(starts, sizes):
            raise DamageError("a string reaches past the end of its record")
        data, starts = self._data.data, self._offsets + starts
        return [data[start:stop] for start, stop in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]

    def addresses(self) -> tuple[int, int, int]:
        """Those of the array, of the offsets and of the lengths, for compiled code."""
        self._offsets, self._lengths = np.ascontiguousarray(self._offsets), np.ascontiguousarray(self._lengths)
        return self._data.ctypes.data, self._offsets.ctypes.data, self._lengths.ctypes.data

    def _reach_outside(self, starts: Numbers, sizes: Numbers) -> bool:
        rest = self._lengths - starts
        # One of these numbers is negative if the bits of all of them together are.
        return bool(np.count_nonzero((starts | sizes | rest | rest - sizes) < 0))


def _rows(data: arrays.Bytes, offsets: NDArray[np.int64], start: int, size: int, allocate: Allocate) -> arrays.Bytes:
    count = len(data) - start - size + 1
    # NumPy cannot index into memory that it is given. It also refuses a huge view, though that takes no memory.
    if (allocate is not None and size >= _LONG_ROW) or count * size > sys.maxsize:
        column = arrays.allocated(len(offsets) * size, allocate).reshape(len(offsets), size)
        for row, offset in zip(column, (offsets + start).tolist(), strict=True):
            row[:] = data[offset : offset + size]
        return column
    # Row i of the views below starts at byte i, so indexing one copies every sample in one step.
    if 0 < size * len(offsets) < _BRIEF_COPY:
        items: arrays.Bytes = np.ndarray(count, _item(size), data, start, (1,))
        return items[offsets]
    # This form is slower to start, but releases the GIL.
    rows: arrays.Bytes = np.ndarray((count, size), np.uint8, data, start, (1, 1))
    return rows[offsets]


Collator = Callable[[Bodies, Allocate], Any]


class NotColumnar(Exception):
    """A layout has a field that must be read sample by sample."""


def collator(plan: Plan, node: Node, holes: Container[int], as_worker: bool) -> Collator | None:
    """A function from bodies to the batch of one node. None if that has to be collated sample by sample.

    The nodes whose `id` is among the holes become the number 0. Workers stack into contiguous memory, while the
    main process keeps channels last. `as_worker` says which to match.
    """
    try:
        return _compile(plan, node, holes, list, as_worker)
    except NotColumnar:
        return None


def builder(node: Node) -> Callable[[Any], Any] | None:
    """A function from the fields of a container to the container, with a list for a tuple. None for other nodes."""
    if node[0] in (Kind.DICT, Kind.ORDERED_DICT):
        return dict_builder(node)
    if node[0] == Kind.NAMED_TUPLE:
        return functools.partial(build_instance, node)
    return list if node[0] in (Kind.TUPLE, Kind.LIST) else None


def _compile(plan: Plan, node: Node, holes: Container[int], strings: type, as_worker: bool) -> Collator:
    kind = node[0]
    if id(node) in holes:
        return lambda bodies, _: 0
    if (build := builder(node)) is not None:
        # torch leaves strings in the sequence that it had them in: a tuple from `zip`, or a list.
        sequence = list if kind in (Kind.DICT, Kind.ORDERED_DICT) else tuple
        fields = [_compile(plan, child, holes, sequence, as_worker) for child in node[-1]]
        return lambda bodies, allocate: build([field(bodies, allocate) for field in fields])
    if id(node) not in plan.offsets:
        raise NotColumnar
    start = plan.offsets[id(node)]
    if kind in (Kind.STR, Kind.BYTES):
        return lambda bodies, _: strings(texts(plan, node, bodies))
    if kind in _NUMBERS:
        return _tensors(start, _NUMBERS[kind], [], None, as_worker)
    if kind == Kind.TENSOR and not node[4]:
        return _tensors(start, arrays.torch_dtype(node[1]), node[2], node[3], as_worker)
    if kind in (Kind.ARRAY, Kind.NUMPY_SCALAR):
        try:
            dtype = torch.from_numpy(np.empty(0, arrays.numpy_dtype(node[1]))).dtype
        except (TypeError, ValueError):
            raise NotColumnar from None
        shape, strides = node[2:] or ([], None)
        return _tensors(start, dtype, shape, strides, as_worker)
    raise NotColumnar


def texts(plan: Plan, node: Node, bodies: Bodies) -> list[Any]:
    """Each body's value of a field of strings or bytes."""
    spans = bodies.texts(plan.offsets[id(node)], plan.size)
    return [str(span, "utf-8", "surrogatepass") for span in spans] if node[0] == Kind.STR else list(map(bytes, spans))


def _tensors(start: int, dtype: torch.dtype, shape: list[int], strides: arrays.Strides, as_worker: bool) -> Collator:
    count = math.prod(shape)
    size = count * dtype.itemsize

    @functools.lru_cache(maxsize=4)
    def maker(length: int) -> Callable[[Any], torch.Tensor]:
        return arrays.tensor_maker(dtype, (length, *shape), strides and [count, *strides])

    def collate(bodies: Bodies, allocate: Allocate) -> torch.Tensor:
        rows = bodies.column(start, size, allocate if strides is None else None)
        batch = maker(len(rows))(rows)
        if strides is None:
            return batch
        return batch.clone(memory_format=torch.contiguous_format) if as_worker else torch.stack(batch.unbind())

    return collate
