"""Builds the batch that `default_collate` would, a field at a time, straight from bodies that share a layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from worker_cache._codec import arrays
from worker_cache._codec.decode import Plan, build_instance, dict_builder
from worker_cache._codec.layout import Kind, Node

_BRIEF_COPY = 2 << 20
_NUMBERS = {Kind.BOOL: torch.bool, Kind.INT: torch.int64, Kind.FLOAT: torch.float64}


@functools.lru_cache(maxsize=256)
def _item(size: int) -> np.dtype[Any]:
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


class Bodies(Protocol):
    """The bodies of one batch."""

    def column(self, start: int, size: int) -> arrays.Bytes:
        """A new array with a row for each body: `size` bytes from `start`. Only its bytes count, not its dtype."""

    def spans(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        """One range of each body."""


class MappedBodies:
    """Bodies at `offsets` in one buffer."""

    def __init__(self, data: arrays.Bytes, offsets: NDArray[np.int64]) -> None:
        self._data, self._offsets = data, offsets

    def column(self, start: int, size: int) -> arrays.Bytes:
        # Row i of these views starts at byte i, so indexing one copies every sample in one step.
        count = len(self._data) - start - size + 1
        if 0 < size * len(self._offsets) < _BRIEF_COPY:
            items: arrays.Bytes = np.ndarray(count, _item(size), self._data, start, (1,))
            return items[self._offsets]
        # This form is slower to start, but releases the GIL.
        rows: arrays.Bytes = np.ndarray((count, size), np.uint8, self._data, start, (1, 1))
        return rows[self._offsets]

    def spans(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        data = self._data.data
        places = zip((self._offsets + starts).tolist(), sizes, strict=True)
        return [bytes(data[start : start + size]) for start, size in places]


class SeparateBodies:
    def __init__(self, bodies: Sequence[memoryview]) -> None:
        self._bodies = bodies

    def column(self, start: int, size: int) -> arrays.Bytes:
        joined = bytearray().join([body[start : start + size] for body in self._bodies])
        return np.ndarray((len(self._bodies), size), np.uint8, joined)

    def spans(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        return [bytes(body[at : at + size]) for body, at, size in zip(self._bodies, starts, sizes, strict=True)]


Collator = Callable[[Bodies], Any]


class _NotColumnar(Exception):
    pass


def collator(packed: bytes, *, as_worker: bool) -> Collator | None:
    """A function from bodies to their batch, or None for a layout that has to be collated sample by sample.

    Workers stack into contiguous memory, while the main process keeps channels last. `as_worker` says which to match.
    """
    plan = Plan(packed)
    try:
        return _compile(plan, plan.root, list, as_worker)
    except _NotColumnar:
        return None


def _compile(plan: Plan, node: Node, strings: type, as_worker: bool) -> Collator:
    kind = node[0]
    if kind in (Kind.TUPLE, Kind.LIST, Kind.NAMED_TUPLE, Kind.DICT, Kind.ORDERED_DICT):
        is_dict = kind in (Kind.DICT, Kind.ORDERED_DICT)
        # torch leaves strings in the sequence that it had them in: a tuple from `zip`, or a list.
        fields = [_compile(plan, child, list if is_dict else tuple, as_worker) for child in node[-1]]
        build: Callable[[list[Any]], Any] = list
        if is_dict:
            build = dict_builder(node)
        elif kind == Kind.NAMED_TUPLE:
            build = functools.partial(build_instance, node)
        return lambda bodies: build([field(bodies) for field in fields])
    if id(node) not in plan.offsets:
        raise _NotColumnar
    start = plan.offsets[id(node)]
    if kind in (Kind.STR, Kind.BYTES):
        return functools.partial(_texts, start, plan.size, kind == Kind.STR, strings)
    if kind in _NUMBERS:
        return _tensors(start, _NUMBERS[kind], [], None, as_worker)
    if kind == Kind.TENSOR and not node[4]:
        return _tensors(start, arrays.torch_dtype(node[1]), node[2], node[3], as_worker)
    if kind in (Kind.ARRAY, Kind.NUMPY_SCALAR):
        try:
            dtype = torch.from_numpy(np.empty(0, arrays.numpy_dtype(node[1]))).dtype
        except (TypeError, ValueError):
            raise _NotColumnar from None
        shape, strides = node[2:] or ([], None)
        return _tensors(start, dtype, shape, strides, as_worker)
    raise _NotColumnar


def _texts(place: int, texts_start: int, is_str: bool, collect: type, bodies: Bodies) -> Any:
    spans = np.frombuffer(bodies.column(place, 16), np.int64).reshape(-1, 2)
    texts = bodies.spans((spans[:, 0] + texts_start).tolist(), spans[:, 1].tolist())
    return collect([str(text, "utf-8", "surrogatepass") for text in texts] if is_str else texts)


def _tensors(start: int, dtype: torch.dtype, shape: list[int], strides: arrays.Strides, as_worker: bool) -> Collator:
    count = math.prod(shape)
    size = count * dtype.itemsize

    @functools.lru_cache(maxsize=4)
    def maker(length: int) -> Callable[[Any], torch.Tensor]:
        return arrays.tensor_maker(dtype, (length, *shape), strides and [count, *strides])

    def collate(bodies: Bodies) -> torch.Tensor:
        rows = bodies.column(start, size)
        batch = maker(len(rows))(rows)
        if strides is None:
            return batch
        return batch.clone(memory_format=torch.contiguous_format) if as_worker else torch.stack(batch.unbind())

    return collate
