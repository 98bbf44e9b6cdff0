"""Builds many samples a field at a time, from bodies that share a layout. For small ones that is twice as fast."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from worker_cache._codec import arrays, columns
from worker_cache._codec.columns import Bodies, NotColumnar
from worker_cache._codec.deserialize import Plan
from worker_cache._codec.layout import Kind, Node

Splitter = Callable[[Bodies], Iterable[Any]]

_NUMBERS = {Kind.BOOL: np.dtype("?"), Kind.INT: np.dtype("<i8"), Kind.FLOAT: np.dtype("<f8")}


@functools.lru_cache(maxsize=16)
def splitter(packed: bytes) -> Splitter | None:
    """A function from bodies to their samples, or None. An array that is kept keeps its neighbours' memory alive."""
    plan = Plan(packed)
    try:
        return _compile(plan, plan.root)
    except NotColumnar:
        return None


def _compile(plan: Plan, node: Node) -> Splitter:
    kind, start = node[0], plan.offsets.get(id(node), 0)
    if (build := columns.builder(node)) is not None and node[-1]:
        fields = [_compile(plan, child) for child in node[-1]]

        def tuples(bodies: Bodies) -> Iterable[Any]:
            return zip(*[field(bodies) for field in fields], strict=True)

        return tuples if kind == Kind.TUPLE else lambda bodies: map(build, tuples(bodies))
    if kind in (Kind.STR, Kind.BYTES):
        return functools.partial(columns.texts, plan, node)
    if kind in _NUMBERS:
        numbers = _array(start, _NUMBERS[kind], [], None)
        return lambda bodies: numbers(bodies).tolist()
    if kind == Kind.NUMPY_SCALAR and (dtype := arrays.numpy_dtype(node[1])).kind in "biuf":
        return _array(start, dtype, [], None)
    if kind == Kind.ARRAY and node[2]:
        return _array(start, arrays.numpy_dtype(node[1]), node[2], node[3])
    if kind == Kind.TENSOR and not node[4] and arrays.torch_dtype(node[1]) in arrays.NUMPY_TWINS:
        rows = _array(start, np.dtype(node[1]), node[2], node[3])
        if not node[2]:  # iterating would give NumPy scalars
            return lambda bodies: map(torch.from_numpy, map(np.array, rows(bodies)))
        return lambda bodies: map(torch.from_numpy, rows(bodies))
    raise NotColumnar


def _array(start: int, dtype: np.dtype[Any], shape: list[int], strides: arrays.Strides) -> Callable[[Bodies], Any]:
    size = math.prod(shape) * dtype.itemsize
    if not size or len(shape) >= 32:
        raise NotColumnar
    steps = strides and [size, *(step * dtype.itemsize for step in strides)]

    def read(bodies: Bodies) -> Any:
        column = bodies.column(start, size)
        return np.ndarray((len(column), *shape), dtype, column, strides=steps)

    return read
