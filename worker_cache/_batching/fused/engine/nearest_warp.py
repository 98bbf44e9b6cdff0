"""Maps the tile through an affine matrix, taking the very pixels that Pillow or torch takes for the nearest."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.kernels import helper, warps
from worker_cache._batching.fused.engine.memory import nearest_level, reserve

_HALF, _ONE = np.float32(0.5), np.float32(1)


@helper
def _trace_like_torch(matrix: Any, y: int, width: int, height: int, xs: Any, ys: Any) -> None:
    """torch works in single precision, from the centre, in halves of the image. Its rounding decides many ties."""
    half_width, half_height = np.float32(width / 2), np.float32(height / 2)
    x_offset = np.float32(matrix.xx * half_width + matrix.xy * half_height + matrix.x - half_width) / half_width
    y_offset = np.float32(matrix.yx * half_width + matrix.yy * half_height + matrix.y - half_height) / half_height
    xx, xy = np.float32(matrix.xx) / half_width, np.float32(matrix.xy) / half_width
    yx, yy = np.float32(matrix.yx) / half_height, np.float32(matrix.yy) / half_height
    down = np.float32(y) + _HALF - half_height
    for x in range(width):
        across = np.float32(np.int32(x)) + _HALF - half_width
        grid_x = machine.multiply_add(down, xy, across * xx) + x_offset
        grid_y = machine.multiply_add(down, yy, across * yx) + y_offset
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
def warp(step: Any, matrix: Any, filter: int, canvas: Any) -> bool:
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
            _trace_like_torch(matrix, y, width, height, xs, ys)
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
