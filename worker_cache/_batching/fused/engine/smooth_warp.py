"""Maps the tile through an affine matrix, with a bilinear or bicubic filter, as Pillow or torch does."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.kernels import helper, warps
from worker_cache._batching.fused.engine.memory import NUDGE, clamped, level_below, nearest_level, plane_of, reserve
from worker_cache._batching.fused.engine.sums import add_up

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
#: The pixels around the image that a filter may read.
_MARGIN = 3


@helper
def _spread_out(step: Any, canvas: Any, padded: int, repeats_the_edge: bool) -> None:
    """Copy the tile with four bytes for each pixel, and a margin of its edge or of the level that stands for 0."""
    zero = 0
    for channel in range(3):
        settings = machine.record_at(step.channels, structs.CHANNEL, channel)
        zero |= int(nearest_level(-settings.shift / settings.scale)) << 8 * channel
    height, width = canvas.height, canvas.width
    pitch, last = width + 2 * _MARGIN, canvas.depth - 1
    red, green, blue = plane_of(canvas, 0), plane_of(canvas, last // 2), plane_of(canvas, last)
    for y in range(-_MARGIN, height + _MARGIN):
        line = machine.integers_at(padded + 4 * ((y + _MARGIN) * pitch + _MARGIN))
        start = min(max(y, 0), height - 1) * width
        is_shown = repeats_the_edge or 0 <= y < height
        for x in range(width):
            pixel = np.int32(red[start + x] | green[start + x] << 8 | blue[start + x] << 16)
            line[x] = pixel if is_shown else np.int32(zero)
        for x in range(_MARGIN):
            line[-1 - x] = line[0] if repeats_the_edge else zero
            line[width + x] = line[width - 1] if repeats_the_edge else zero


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
        column = clamped(np.float32(source_x - 0.5), -_ONE, np.float32(right))
        row = clamped(np.float32(source_y - 0.5), -_ONE, np.float32(bottom))
        left, top = np.floor(column), np.floor(row)
        across[x], down[x] = column - left, row - top
        places[x] = 4 * ((np.int32(top) + _MARGIN) * pitch + np.int32(left) + _MARGIN)
        fade_x = clamped(column + _ONE, _ZERO, _ONE) * clamped(np.float32(right) - column, _ZERO, _ONE)
        fade_y = clamped(row + _ONE, _ZERO, _ONE) * clamped(np.float32(bottom) - row, _ZERO, _ONE)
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


@helper
def _weigh(fraction: float, filter: int, weights: Any) -> None:
    """Four weights, for the pixels from the one before a place's own on."""
    if filter == structs.BICUBIC:
        weights[0] = fraction
        _cubic_weights(weights, weights, 1)
    else:
        weights[0], weights[1], weights[2], weights[3] = 0, 1 - fraction, fraction, 0


@helper
def _slide_rows(step: Any, matrix: Any, filter: int, canvas: Any) -> bool:
    """Pillow's result where each row is only shifted, so that all of its pixels have the same weights."""
    height, width = canvas.height, canvas.width
    size = (height + 2 * _MARGIN) * width
    if not reserve(canvas.scratch, 8 * (width + _MARGIN) + size):
        return False
    results, line = machine.floats_at(canvas.scratch.address), canvas.scratch.address + 4 * (width + _MARGIN)
    old, floats = line + 4 * (width + _MARGIN) + _MARGIN * width, machine.floats_at(line)
    across, down = machine.floats_at(machine.on_the_stack(16)), machine.floats_at(machine.on_the_stack(16))
    rows_up = math.floor(matrix.y)
    _weigh(matrix.y - rows_up, filter, down)
    for channel in range(canvas.depth):
        plane = canvas.pixels + channel * height * width
        fill = nearest_level(machine.record_at(step.channels, structs.CHANNEL, channel).fill)
        for y in range(-_MARGIN, height + _MARGIN):
            machine.copy(old + y * width, plane + min(max(y, 0), height - 1) * width, width)
        machine.fill(plane, fill, height * width)
        for y in range(height):
            shift = matrix.xy * (y + 0.5) + matrix.x
            if not 0 <= y + 0.5 + matrix.y < height or not abs(shift) < width:
                continue
            first, stop = max(math.ceil(-shift - 0.5), 0), min(math.ceil(width - shift - 0.5), width)
            add_up(machine.bytes_at(old + (y + rows_up - 1) * width), width, down, 4, floats, width)
            for x in range(_MARGIN):
                floats[-1 - x], floats[width + x] = floats[0], floats[width - 1]
            columns_back = math.floor(shift)
            _weigh(shift - columns_back, filter, across)
            add_up(machine.floats_at(line + 4 * (first + columns_back - 1)), 1, across, 4, results, stop - first)
            levels = machine.bytes_at(plane + y * width + first)
            for x in range(stop - first):
                levels[x] = level_below(results[x] + NUDGE)
    return True


@warps
def warp(step: Any, matrix: Any, filter: int, canvas: Any) -> bool:
    height, width, is_pillow = canvas.height, canvas.width, step.arithmetic == structs.PILLOW
    if is_pillow and matrix.xx == 1 and matrix.yx == 0 and matrix.yy == 1:
        return _slide_rows(step, matrix, filter, canvas)
    pitch = 4 * (width + 2 * _MARGIN)
    size = pitch * (height + 2 * _MARGIN)
    if size >= 1 << 31 or not reserve(canvas.scratch, 64 * width + size):
        return False
    # For each pixel of a row, these hold 1, 3, 8 and 4 numbers of four bytes.
    places = machine.integers_at(canvas.scratch.address)
    numbers, weights = canvas.scratch.address + 4 * width, canvas.scratch.address + 16 * width
    results, padded = machine.floats_at(canvas.scratch.address + 48 * width), canvas.scratch.address + 64 * width
    _spread_out(step, canvas, padded, is_pillow)
    covers = machine.floats_at(numbers + 8 * width)
    # Pillow drops the fraction of a level, and torch rounds.
    rounding = NUDGE if is_pillow else _HALF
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
