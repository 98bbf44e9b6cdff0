"""Maps the tile through an affine matrix, taking the very pixels that Pillow or torch takes for the nearest."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.kernels import Kernel, helper, warps
from worker_cache._batching.fused.engine.memory import nearest_level, reserve

_HALF, _ONE = np.float32(0.5), np.float32(1)


@functools.cache
def kernel() -> Kernel:
    """The one that rounds as torch's product of matrices does, which depends on the processor."""
    points = np.random.default_rng(0).random((1024, 3), np.float32)
    matrix = np.array([[0.3, 0], [0.7, 0], [0, 0]], np.float32)
    theirs = torch.from_numpy(points)[None].bmm(torch.from_numpy(matrix)[None])[0, :, 0]
    rounded_twice = points[:, 0] * matrix[0, 0] + points[:, 1] * matrix[1, 0]
    return warp_rounding_twice if theirs.tolist() == rounded_twice.tolist() else warp_rounding_once


@helper
def _add_product(first: Any, second: Any, addend: Any, rounds_once: bool) -> Any:
    return machine.multiply_add(first, second, addend) if rounds_once else first * second + addend


@helper
def _trace_like_torch(matrix: Any, y: int, width: int, height: int, xs: Any, ys: Any, rounds_once: bool) -> None:
    """torch works in single precision, from the centre, in halves of the image. Its rounding decides many ties."""
    half_width, half_height = np.float32(width / 2), np.float32(height / 2)
    x_offset = np.float32(matrix.xx * half_width + matrix.xy * half_height + matrix.x - half_width) / half_width
    y_offset = np.float32(matrix.yx * half_width + matrix.yy * half_height + matrix.y - half_height) / half_height
    xx, xy = np.float32(matrix.xx) / half_width, np.float32(matrix.xy) / half_width
    yx, yy = np.float32(matrix.yx) / half_height, np.float32(matrix.yy) / half_height
    down = np.float32(y) + _HALF - half_height
    for x in range(width):
        across = np.float32(np.int32(x)) + _HALF - half_width
        grid_x = _add_product(down, xy, across * xx, rounds_once) + x_offset
        grid_y = _add_product(down, yy, across * yx, rounds_once) + y_offset
        xs[x] = machine.multiply_add(grid_x + _ONE, half_width, -_HALF)
        ys[x] = machine.multiply_add(grid_y + _ONE, half_height, -_HALF)


@helper
def _fixed(number: float, unit: float) -> float:
    return math.floor(number * unit + 0.5) / unit


@helper
def _trace_like_pillow(matrix: Any, y: int, width: int, unit: float, xs: Any, ys: Any) -> None:
    """Gives the pixel that each centre falls into, from a matrix that is rounded to parts of a `unit`."""
    xx, yx = _fixed(matrix.xx, unit), _fixed(matrix.yx, unit)
    first_x = _fixed(matrix.x + matrix.xx / 2 + matrix.xy / 2, unit) + y * _fixed(matrix.xy, unit)
    first_y = _fixed(matrix.y + matrix.yx / 2 + matrix.yy / 2, unit) + y * _fixed(matrix.yy, unit)
    for x in range(width):
        xs[x] = np.floor(first_x + np.int32(x) * xx)
        ys[x] = np.floor(first_y + np.int32(x) * yx)


@warps
def warp_rounding_once(step: Any, matrix: Any, filter: int, canvas: Any) -> bool:
    return _warp(step, matrix, canvas, True)


@warps
def warp_rounding_twice(step: Any, matrix: Any, filter: int, canvas: Any) -> bool:
    return _warp(step, matrix, canvas, False)


@helper
def _warp(step: Any, matrix: Any, canvas: Any, rounds_once: bool) -> bool:
    height, width = canvas.height, canvas.width
    area = height * width
    # Each plane is followed by its fill, which is where a place outside the image points.
    if area >= 1 << 31 or not reserve(canvas.scratch, 12 * width + 3 * (area + 1)):
        return False
    xs, ys = machine.floats_at(canvas.scratch.address), machine.floats_at(canvas.scratch.address + 4 * width)
    places, planes = machine.integers_at(canvas.scratch.address + 8 * width), canvas.scratch.address + 12 * width
    for channel in range(canvas.depth):
        plane = planes + channel * (area + 1)
        machine.copy(plane, canvas.pixels + channel * area, area)
        machine.bytes_at(plane)[area] = nearest_level(machine.record_at(step.channels, structs.CHANNEL, channel).fill)
    # Pillow turns and shears in fixed point, with 16 bits after the point.
    unit = 2.0**16 if matrix.xy or matrix.yx else 2.0**32
    for y in range(height):
        if step.arithmetic == structs.PILLOW:
            _trace_like_pillow(matrix, y, width, unit, xs, ys)
        else:
            _trace_like_torch(matrix, y, width, height, xs, ys, rounds_once)
        for x in range(width):
            column, row = np.rint(xs[x]), np.rint(ys[x])
            is_inside = (column >= 0) & (column < np.float32(width)) & (row >= 0) & (row < np.float32(height))
            places[x] = np.int32(row) * width + np.int32(column) if is_inside else area
        for channel in range(canvas.depth):
            source = machine.bytes_at(planes + channel * (area + 1))
            line = machine.bytes_at(canvas.pixels + channel * area + y * width)
            for x in range(width):
                line[x] = source[places[x]]
    return True
