"""What the steps draw with: random numbers, and the crop and resize of one `structs.AXIS`.

These functions are plain Python until `compiled.draws` hands them to Numba, so importing a step needs no Numba.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from worker_cache._batching.fused import structs

F = TypeVar("F", bound=Callable[..., Any])

#: The functions that compiled code may call.
COMPILABLE: list[Callable[..., Any]] = []
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def compilable(function: F) -> F:
    COMPILABLE.append(function)
    return function


@compilable
def scrambled(seed: Any, number: int) -> Any:
    """Output `number` of the generator SplitMix64."""
    bits = seed + np.uint64(number + 1) * _GOLDEN_RATIO
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compilable
def uniform(seed: Any, number: int, low: float, high: float) -> Any:
    share = (scrambled(seed, number) >> np.uint64(11)) * 2.0**-53
    return low + share * (high - low)


@compilable
def up_to(seed: Any, number: int, highest: int) -> int:
    return int(uniform(seed, number, 0.0, highest + 1.0))


@compilable
def begin(axis: Any, length: int) -> None:
    axis.box_start = axis.first = axis.is_flipped = 0
    axis.box_length = axis.resized = axis.length = length
    axis.filter = structs.BILINEAR
    axis.mode = structs.CONSTANT


@compilable
def crop(axis: Any, start: int, length: int) -> None:
    """`start` counts from the edge of the image as it is now, which is the far edge if it has been flipped."""
    axis.first += axis.length - start - length if axis.is_flipped else start
    axis.length = length


@compilable
def resize(axis: Any, length: int, filter: int) -> None:
    axis.box_start, axis.box_length = axis.first, axis.length
    axis.first = 0
    axis.resized = axis.length = length
    axis.filter = filter


@compilable
def resize_both(step: Any, seed: Any, rows: Any, columns: Any, height: int, width: int) -> None:
    filter = up_to(seed, 0, structs.BICUBIC) if step.filter == structs.EITHER_FILTER else step.filter
    resize(rows, height, filter)
    resize(columns, width, filter)
