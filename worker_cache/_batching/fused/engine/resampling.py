"""Resizes the box of the canvas's window, with a bilinear or bicubic filter, as Pillow and torch do."""

from __future__ import annotations

import math
from typing import Any

from worker_cache._batching.fused.engine import machine, structs, windows
from worker_cache._batching.fused.engine.kernels import helper, kernel
from worker_cache._batching.fused.engine.memory import nearest_level, reserve
from worker_cache._batching.fused.engine.sums import add_up
from worker_cache._batching.fused.engine.writing import scaling_of, take_apart, write_plane

#: Rows are filtered four at a time, so that they share the work of loading each weight.
_BAND = 4
#: A pixel's channels are filtered at once, in a vector that has more lanes than that.
_LANES = 4
_TARGET_SIZE = structs.TARGET.itemsize


@helper
def _filter_at(distance: float, filter: int) -> float:
    """The triangle, or Keys's cubic with a = -0.5. Pillow and torch's antialiasing both use these."""
    x = abs(distance)
    if filter == structs.BILINEAR:
        return max(1 - x, 0.0)
    if x < 1:
        return (1.5 * x - 2.5) * x * x + 1
    return ((-0.5 * x + 2.5) * x - 4) * x + 2 if x < 2 else 0.0


@helper
def _reach(axis: Any) -> float:
    """How far from its centre a new pixel takes old ones. Antialiasing widens that as the image shrinks."""
    if axis.resized == axis.box_length:
        return 0.5
    stretch: float = max(axis.box_length / axis.resized, 1.0)
    return stretch if axis.filter == structs.BILINEAR else 2 * stretch


@helper
def _taps(axis: Any) -> Any:
    return min(math.ceil(2 * _reach(axis)), axis.box_length)


@helper
def _weigh(axis: Any, taps: int, starts: Any, weights: Any) -> None:
    """For each visible pixel, in the order of the result: the first of the box's pixels that it takes, and weights."""
    first, count = windows.visible(axis)
    scale, reach = axis.box_length / axis.resized, _reach(axis)
    narrowing = 1 / max(scale, 1.0)
    for pixel in range(count):
        place = count - 1 - pixel if axis.is_flipped else pixel
        center = (first + pixel + 0.5) * scale
        start = starts[place] = min(max(int(center - reach + 0.5), 0), axis.box_length - taps)
        total = 0.0
        for tap in range(taps):
            weight = weights[place * taps + tap] = _filter_at((start + tap + 0.5 - center) * narrowing, axis.filter)
            total += weight
        for tap in range(taps):
            weights[place * taps + tap] *= 1 / total


@helper
def _filter_height(canvas: Any, corner: int, weights: int, taps: int, width: int, row: int, plane: int) -> None:
    """Set `row` to one row at the new height, as floats with their channels last. `plane` is room for one channel."""
    step = 1 if canvas.is_planar else canvas.depth
    factors = machine.floats_at(weights)
    while taps > 1 and factors[taps - 1] == 0:
        taps -= 1
    for channel in range(canvas.depth // step):
        values = machine.bytes_at(canvas.pixels + (channel * canvas.height * canvas.width + corner) * step)
        totals = machine.floats_at(row if step == canvas.depth else plane)
        add_up(values, canvas.width * step, factors, taps, totals, width * step)
        interleaved = machine.floats_at(row + 4 * channel)
        for x in range(0 if step == canvas.depth else width):
            interleaved[3 * x] = totals[x]


@helper
def _filter_width(
    band: Any, pitch: int, starts: Any, weights: Any, taps: int, count: int, depth: int, lines: Any, step: int
) -> None:
    """Resize four rows in width. A store has four lanes, and the next pixel overwrites those that were too many."""
    for x in range(count):
        first = second = third = fourth = machine.zeros4()
        index = starts[x] * depth
        for tap in range(taps):
            weight = weights[x * taps + tap]
            first = machine.add_weighted_at_once(first, band, index, weight)
            second = machine.add_weighted_at_once(second, band, index + pitch, weight)
            third = machine.add_weighted_at_once(third, band, index + 2 * pitch, weight)
            fourth = machine.add_weighted_at_once(fourth, band, index + 3 * pitch, weight)
            index += depth
        place = x * depth
        machine.store(lines, place, first)
        machine.store(lines, place + step, second)
        machine.store(lines, place + 2 * step, third)
        machine.store(lines, place + 3 * step, fourth)


@helper
def _write_unrounded(line: Any, count: int, depth: int, target: Any, at: int) -> None:
    floats = machine.floats_at(target.address + 4 * at)
    if depth == 1:
        write_plane(line, count, floats, scaling_of(target, 0), 0)
    else:
        scalings = scaling_of(target, 0), scaling_of(target, 1), scaling_of(target, 2)
        take_apart(line, count, floats, target.plane, scalings, 0)


@helper
def _write_line(canvas: Any, line: Any, count: int, target: Any, at: int, room: int) -> None:
    depth = canvas.depth
    if canvas.rounding == structs.NEVER and target.layout == structs.PLANAR_FLOATS:
        _write_unrounded(line, count, depth, target, at)
        return
    is_in_place = target.layout == structs.INTERLEAVED_BYTES
    levels = machine.bytes_at(target.address + at * depth if is_in_place else room)
    for index in range(count * depth):
        levels[index] = nearest_level(line[index])
    if not is_in_place:
        machine.call(canvas.write, (room, count, depth, 0, 0, target, at))


@helper
def _resample(canvas: Any, rows: Any, columns: Any, target: Any) -> bool:
    """Resize in height and then in width, a few rows at a time."""
    height, width = windows.visible(rows)[1], windows.visible(columns)[1]
    if not height or not width:
        return True
    depth, row_taps, column_taps = canvas.depth, _taps(rows), _taps(columns)
    band_pitch, line_pitch = columns.box_length * depth + _LANES, width * depth + _LANES
    tables = height * (1 + row_taps) + width * (1 + column_taps)
    # All that lies in the scratch has four bytes for each item. After the band and the lines is room for one more row.
    if not reserve(canvas.scratch, 4 * (tables + (_BAND + 1) * (band_pitch + line_pitch))):
        return False
    row_weights = canvas.scratch.address + 4 * height
    column_starts = row_weights + 4 * height * row_taps
    column_weights = column_starts + 4 * width
    band = column_weights + 4 * width * column_taps
    lines = band + 4 * _BAND * band_pitch
    room = lines + 4 * _BAND * line_pitch
    # The lanes that are too many must not hold numbers that are slow to multiply.
    machine.fill(band, 0, lines - band)

    tops, lefts = machine.integers_at(canvas.scratch.address), machine.integers_at(column_starts)
    _weigh(rows, row_taps, tops, machine.floats_at(row_weights))
    _weigh(columns, column_taps, lefts, machine.floats_at(column_weights))
    left = min(lefts[0], lefts[width - 1])
    span = max(lefts[0], lefts[width - 1]) + column_taps - left
    for x in range(width):
        lefts[x] -= left
    corner = windows.corner_of(rows, columns)
    keeps_width = columns.resized == columns.box_length and not columns.is_flipped
    # Only the cubic filter overshoots. With the other, rounding between the axes would change less than one level.
    rounds_twice = canvas.rounding > structs.AT_THE_END and rows.filter == structs.BICUBIC
    rounds_twice = rounds_twice and row_taps > 1 and not keeps_width

    for top in range(0, height, _BAND):
        count = min(_BAND, height - top)
        for y in range(count):
            start = (rows.box_start + tops[top + y]) * canvas.width + columns.box_start + left
            weights = row_weights + 4 * (top + y) * row_taps
            _filter_height(canvas, start, weights, row_taps, span, band + 4 * y * band_pitch, room)
        floats = machine.floats_at(band)
        for index in range(count * band_pitch if rounds_twice else 0):
            floats[index] = nearest_level(floats[index])
        if not keeps_width:
            factors, results = machine.floats_at(column_weights), machine.floats_at(lines)
            _filter_width(floats, band_pitch, lefts, factors, column_taps, width, depth, results, line_pitch)
        for y in range(count):
            line = machine.floats_at(band + 4 * y * band_pitch if keeps_width else lines + 4 * y * line_pitch)
            _write_line(canvas, line, width, target, corner + (top + y) * columns.length, room)
    return True


@helper
def _must_begin_with_width(rows: Any, columns: Any, rounding: int) -> bool:
    """The order shows only where the cubic filter's overshoot is cut off between the axes."""
    lost_rows, lost_columns = rows.box_length - rows.resized, columns.box_length - columns.resized
    if rounding <= structs.AT_THE_END or rows.filter != structs.BICUBIC or not lost_rows or not lost_columns:
        return False
    return bool(rounding == structs.WIDTH_FIRST or lost_rows <= max(2 * lost_columns, 0))


@helper
def _resize_in_width(canvas: Any) -> bool:
    """Put the box at its new width on the canvas, and leave in the window what is still to do with it."""
    rows, columns = canvas.rows, canvas.columns
    height, width = rows.box_length, columns.resized
    if not reserve(canvas.between, height * width * canvas.depth):
        return False
    target = machine.record_at(machine.on_the_stack(_TARGET_SIZE), structs.TARGET, 0)
    target.address, target.layout = canvas.between.address, structs.INTERLEAVED_BYTES
    later_rows = rows.resized, rows.first, rows.length, rows.is_flipped
    later_columns = columns.first, columns.length
    rows.resized, rows.first, rows.length, rows.is_flipped = height, 0, height, 0
    columns.first, columns.length = 0, width
    is_done = machine.call(canvas.resample, (canvas, target))
    rows.resized, rows.first, rows.length, rows.is_flipped = later_rows
    columns.first, columns.length = later_columns
    if columns.is_flipped:
        columns.first, columns.is_flipped = width - columns.first - columns.length, 0
    rows.box_start, columns.box_start, columns.box_length = 0, 0, width
    canvas.pixels, canvas.height, canvas.width, canvas.is_planar = target.address, height, width, 0
    return bool(is_done)


@kernel(structs.CANVAS, structs.TARGET)
def resample(canvas: Any, target: Any) -> bool:
    """Write the part of the window that is no padding."""
    rows, columns = canvas.rows, canvas.columns
    if _must_begin_with_width(rows, columns, canvas.rounding) and not _resize_in_width(canvas):
        return False
    return _resample(canvas, rows, columns, target)
