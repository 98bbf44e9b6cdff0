"""Maps the tile through an affine matrix, as Pillow's `transform` or torch's `grid_sample` does."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.kernels import NUMBER, helper, kernel
from worker_cache._batching.fused.engine.memory import level_below, nearest_level, plane_of, reserve

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
#: Keeps a sum of weights that falls just short of 1 from costing a level.
_NUDGE = np.float32(1e-3)
#: The pixels around the image that a filter may read.
_MARGIN = 3
warps = kernel(structs.STEP, structs.MATRIX, NUMBER, structs.CANVAS)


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
def to_the_nearest(step: Any, matrix: Any, filter: int, canvas: Any) -> bool:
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


@helper
def _spread_out(canvas: Any, padded: int, repeats_the_edge: bool) -> None:
    """Copy the tile with four bytes for each pixel, and a margin of zeros or of its edge."""
    height, width = canvas.height, canvas.width
    pitch, last = width + 2 * _MARGIN, canvas.depth - 1
    red, green, blue = plane_of(canvas, 0), plane_of(canvas, last // 2), plane_of(canvas, last)
    for y in range(-_MARGIN, height + _MARGIN):
        line = machine.integers_at(padded + 4 * ((y + _MARGIN) * pitch + _MARGIN))
        start = min(max(y, 0), height - 1) * width
        shown = -1 if repeats_the_edge or 0 <= y < height else 0
        for x in range(width):
            line[x] = (red[start + x] | green[start + x] << 8 | blue[start + x] << 16) & shown
        for x in range(_MARGIN):
            line[-1 - x] = line[0] if repeats_the_edge else 0
            line[width + x] = line[width - 1] if repeats_the_edge else 0


@helper
def _between(value: Any, low: Any, high: Any) -> Any:
    value = value if value > low else low
    return value if value < high else high


@helper
def _locate(matrix: Any, y: int, width: int, height: int, is_pillow: bool, places: Any, numbers: int) -> None:
    """For each pixel of a row: the pixel above and left of its place, the fractions beyond that, and its cover.

    Pillow takes a place for inside or outside. In torch, the image fades out over one pixel.
    """
    across, down = machine.floats_at(numbers), machine.floats_at(numbers + 4 * width)
    covers, pitch = machine.floats_at(numbers + 8 * width), np.int32(width + 2 * _MARGIN)
    xx, yx, right, bottom = matrix.xx, matrix.yx, float(width), float(height)
    first_x, first_y = matrix.xy * (y + 0.5), matrix.yy * (y + 0.5)
    x_offset, y_offset = matrix.x, matrix.y
    for x in range(width):
        center = np.int32(x) + 0.5
        source_x, source_y = xx * center + first_x + x_offset, yx * center + first_y + y_offset
        is_inside = (source_x >= 0) & (source_x < right) & (source_y >= 0) & (source_y < bottom)
        column = _between(np.float32(source_x - 0.5), -_ONE, np.float32(right))
        row = _between(np.float32(source_y - 0.5), -_ONE, np.float32(bottom))
        left, top = np.floor(column), np.floor(row)
        across[x], down[x] = column - left, row - top
        places[x] = 4 * ((np.int32(top) + _MARGIN) * pitch + np.int32(left) + _MARGIN)
        fade_x = _between(column + _ONE, _ZERO, _ONE) * _between(np.float32(right) - column, _ZERO, _ONE)
        fade_y = _between(row + _ONE, _ZERO, _ONE) * _between(np.float32(bottom) - row, _ZERO, _ONE)
        covers[x] = (_ONE if is_inside else _ZERO) if is_pillow else fade_x * fade_y


@helper
def _cubic_weights(fractions: Any, weights: Any, count: int) -> None:
    """Those of Pillow's `transform`, which is Keys's cubic with a = -1."""
    for x in range(count):
        after = fractions[x]
        before = _ONE - after
        weights[x] = -after * before * before
        weights[count + x] = before * (_ONE + after * before)
        weights[2 * count + x] = after * (_ONE + after * before)
        weights[3 * count + x] = -after * after * before


@helper
def _sample_cubic(padded: Any, pitch: int, places: Any, weights: Any, width: int, results: Any) -> None:
    columns = machine.floats_at(machine.on_the_stack(64))
    for x in range(width):
        corner, block, total = places[x] - pitch - 4, machine.zeros16(), machine.zeros4()
        for tap in range(4):
            block = machine.add_weighted_at_once(
                block, padded, corner + tap * pitch, weights[(2 * tap + 1) * width + x]
            )
        machine.store(columns, 0, block)
        for tap in range(4):
            total = machine.add_weighted_at_once(total, columns, 4 * tap, weights[2 * tap * width + x])
        machine.store(results, 4 * x, total)


@helper
def _sample_linear(padded: Any, pitch: int, places: Any, fractions: Any, width: int, results: Any) -> None:
    columns = machine.floats_at(machine.on_the_stack(32))
    for x in range(width):
        across, down = fractions[x], fractions[width + x]
        block = machine.add_weighted_at_once(machine.zeros8(), padded, places[x], _ONE - down)
        machine.store(columns, 0, machine.add_weighted_at_once(block, padded, places[x] + pitch, down))
        total = machine.add_weighted_at_once(machine.zeros4(), columns, 0, _ONE - across)
        machine.store(results, 4 * x, machine.add_weighted_at_once(total, columns, 4, across))


@warps
def smoothly(step: Any, matrix: Any, filter: int, canvas: Any) -> bool:
    height, width, is_pillow = canvas.height, canvas.width, step.arithmetic == structs.PILLOW
    pitch = 4 * (width + 2 * _MARGIN)
    size = pitch * (height + 2 * _MARGIN)
    if size >= 1 << 31 or not reserve(canvas.scratch, 64 * width + size):
        return False
    # For each pixel of a row, these hold 1, 3, 8 and 4 numbers of four bytes.
    places = machine.integers_at(canvas.scratch.address)
    numbers, weights = canvas.scratch.address + 4 * width, canvas.scratch.address + 16 * width
    results, padded = machine.floats_at(canvas.scratch.address + 48 * width), canvas.scratch.address + 64 * width
    _spread_out(canvas, padded, is_pillow)
    covers = machine.floats_at(numbers + 8 * width)
    # Pillow drops the fraction of a level, and torch rounds.
    rounding = _NUDGE if is_pillow else _HALF
    for y in range(height):
        _locate(matrix, y, width, height, is_pillow, places, numbers)
        if filter == structs.BICUBIC:
            _cubic_weights(machine.floats_at(numbers), machine.floats_at(weights), 2 * width)
            _sample_cubic(machine.bytes_at(padded), pitch, places, machine.floats_at(weights), width, results)
        else:
            _sample_linear(machine.bytes_at(padded), pitch, places, machine.floats_at(numbers), width, results)
        # With no fill at all, torch's zeros around the image are all there is to its edge.
        for x in range(0 if is_pillow or step.has_fill else width):
            covers[x] = _ONE
        for channel in range(canvas.depth):
            fill = machine.record_at(step.channels, structs.CHANNEL, channel).fill
            line = machine.bytes_at(canvas.pixels + (channel * height + y) * width)
            for x in range(width):
                line[x] = level_below((results[4 * x + channel] - fill) * covers[x] + fill + rounding)
    return True
