"""Crops, resizes, flips and normalises images in one pass, reading only their boxes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numba
import numpy as np

from worker_cache._batching.fused import structs
from worker_cache._batching.fused.compiled import tools
from worker_cache._batching.fused.compiled.tools import LANES, entry_point, helper, inlined, table_of
from worker_cache._batching.fused.structs import Table

#: Rows are filtered four at a time, so that they share the work of loading each weight.
_BAND = 4
_HIGHEST_LEVEL = np.float32(255)
#: An index of this type spares Numba's test for a negative one, which would keep a loop from being vectorised.
_unsigned = np.uintp


class Picture(NamedTuple):
    """A value of channel `c` in row `y` and column `x` is at `c * channel_step + y * row_step + x * pixel_step`."""

    values: Any
    channels: int
    channel_step: int
    row_step: int
    pixel_step: int


@helper
def _picture(values: Any, height: int, width: int, channels: int, is_planar: bool) -> Picture:
    if is_planar:
        return Picture(values, channels, height * width, width, 1)
    return Picture(values, channels, 1, width * channels, channels)


@inlined
def _write(source: Picture, start: int, out: Picture, at: int, count: int, is_flipped: bool, channels: Table) -> None:
    """Scale and shift `count` pixels from index `start` of the source to index `at` of the output."""
    values, written = source.values, out.values
    if source.pixel_step == 3 and out.pixel_step == 1:
        # This is the usual case, spelt out so that the compiler vectorises it.
        red, green, blue = channels[0], channels[1], channels[2]
        scales, shifts = (red.scale, green.scale, blue.scale), (red.shift, green.shift, blue.shift)
        plane = out.channel_step
        if is_flipped:
            for x in range(count):
                pixel, place = start + 3 * x, at + count - 1 - x
                for c in range(3):
                    written[_unsigned(place + c * plane)] = values[_unsigned(pixel + c)] * scales[c] + shifts[c]
        else:
            for x in range(count):
                pixel, place = start + 3 * x, at + x
                for c in range(3):
                    written[_unsigned(place + c * plane)] = values[_unsigned(pixel + c)] * scales[c] + shifts[c]
        return
    step = -source.pixel_step if is_flipped else source.pixel_step
    first = start + (count - 1) * source.pixel_step if is_flipped else start
    for c in range(source.channels):
        scale, shift = channels[c].scale, channels[c].shift
        pixel, place = first + c * source.channel_step, at + c * out.channel_step
        for x in range(count):
            written[_unsigned(place + x * out.pixel_step)] = values[_unsigned(pixel + x * step)] * scale + shift


@inlined
def _visible(axis: Any) -> tuple[int, int]:
    """The first of the resized pixels that are in the window, and their count. The rest of the window is padding."""
    first = min(max(axis.first, 0), axis.resized)
    return first, max(min(axis.first + axis.length, axis.resized) - first, 0)


@inlined
def _place(axis: Any, first: int, count: int) -> int:
    """Where in the output a range of the resized pixels begins."""
    offset: int = first - axis.first
    return int(axis.length - offset - count) if axis.is_flipped else offset


@inlined
def _padded(axis: Any, index: int) -> int:
    """The pixel that padding repeats at this index, or -1 for the constant."""
    last: int = axis.resized - 1
    if 0 <= index <= last:
        return index
    if axis.mode == structs.CONSTANT:
        return -1
    if axis.mode == structs.REFLECT:
        index = -index if index < 0 else 2 * last - index
    elif axis.mode == structs.SYMMETRIC:
        index = -index - 1 if index < 0 else 2 * last + 1 - index
    return min(max(index, 0), last)


@inlined
def _fill(out: Picture, channels: Table, top: int, bottom: int, left: int, right: int) -> None:
    for c in range(out.channels if left < right else 0):
        value = channels[c].fill * channels[c].scale + channels[c].shift
        for y in range(top, bottom):
            at = c * out.channel_step + y * out.row_step
            for x in range(left, right):
                out.values[_unsigned(at + x * out.pixel_step)] = value


@helper
def _fill_borders(out: Picture, rows: Any, columns: Any, channels: Table) -> None:
    (first_row, height), (first_column, width) = _visible(rows), _visible(columns)
    if not height or not width:
        _fill(out, channels, 0, rows.length, 0, columns.length)
        return
    top, left = _place(rows, first_row, height), _place(columns, first_column, width)
    _fill(out, channels, 0, top, 0, columns.length)
    _fill(out, channels, top, top + height, 0, left)
    _fill(out, channels, top, top + height, left + width, columns.length)
    _fill(out, channels, top + height, rows.length, 0, columns.length)


@helper
def _copy(image: Picture, rows: Any, columns: Any, channels: Table, out: Picture) -> None:
    """Put the window's bytes together first, so that all of its pixels can be written in one long loop."""
    height, width, step = rows.length, columns.length, image.pixel_step
    memory = np.empty(height * width * image.channels, np.uint8)
    window = _picture(memory, height, width, image.channels, step == 1)
    first, count = _visible(columns)
    for plane in range(image.channels // step):
        for y in range(height):
            row = _padded(rows, rows.first + y)
            if row < 0:
                continue
            start = plane * image.channel_step + (rows.box_start + row) * image.row_step + columns.box_start * step
            # Writing the pixels backwards flips both axes, so the rows are turned over to make up for that.
            place = height - 1 - y if rows.is_flipped != columns.is_flipped else y
            at = plane * window.channel_step + place * window.row_step - columns.first * step
            tools.copy_bytes(memory, at + first * step, image.values, start + first * step, count * step)
            if columns.mode == structs.CONSTANT:
                continue
            for x in range(columns.first, columns.first + width):
                if not first <= x < first + count:
                    tools.copy_bytes(memory, at + x * step, image.values, start + _padded(columns, x) * step, step)
    _write(window, 0, out, 0, height * width, columns.is_flipped, channels)


@inlined
def _filter_at(distance: float, filter: int) -> float:
    """The triangle, or Keys's cubic with a = -0.5. Pillow and torch's antialiasing both use these."""
    x = abs(distance)
    if filter == structs.BILINEAR:
        return max(1 - x, 0.0)
    if x < 1:
        return (1.5 * x - 2.5) * x * x + 1
    return ((-0.5 * x + 2.5) * x - 4) * x + 2 if x < 2 else 0.0


@helper
def _weights(axis: Any) -> tuple[Any, Any]:
    """For each visible pixel, the first of the box's pixels that it is made from, and their weights."""
    first, count = _visible(axis)
    scale = axis.box_length / axis.resized
    # Antialiasing widens the filter by the factor by which the image shrinks.
    stretch = max(scale, 1.0)
    reach = stretch if axis.filter == structs.BILINEAR else 2 * stretch
    if axis.resized == axis.box_length:
        reach = 0.5
    taps = min(math.ceil(2 * reach), axis.box_length)
    starts, weights = np.empty(count, np.int64), np.empty((count, taps), np.float32)
    for pixel in range(count):
        center = (first + pixel + 0.5) * scale
        start = starts[pixel] = min(max(int(center - reach + 0.5), 0), axis.box_length - taps)
        total = 0.0
        for tap in range(taps):
            weight = weights[pixel, tap] = _filter_at((start + tap + 0.5 - center) * (1 / stretch), axis.filter)
            total += weight
        for tap in range(taps):
            weights[pixel, tap] *= 1 / total
    return starts, weights


@inlined
def _add_row(image: Picture, start: int, count: int, weight: float, floats: Any, at: int) -> None:
    """Add `count` weighted pixels to floats that have their channels last."""
    if image.pixel_step == image.channels:
        for value in range(count * image.channels):
            floats[_unsigned(at + value)] += image.values[_unsigned(start + value)] * weight
        return
    for x in range(count):
        for c in range(3):
            floats[_unsigned(at + 3 * x + c)] += image.values[_unsigned(start + x + c * image.channel_step)] * weight


@inlined
def _filter_band(band: Any, pitch: int, starts: Any, weights: Any, depth: int, out: Any, step: int) -> None:
    """Resize four rows in width. A store has four lanes, and the next pixel overwrites those that were too many."""
    for x in range(len(starts)):
        first = second = third = fourth = tools.zero_lanes()
        index = starts[x] * depth
        for tap in range(weights.shape[1]):
            weight = weights[x, tap]
            first = tools.add_weighted(first, band, index, weight)
            second = tools.add_weighted(second, band, index + pitch, weight)
            third = tools.add_weighted(third, band, index + 2 * pitch, weight)
            fourth = tools.add_weighted(fourth, band, index + 3 * pitch, weight)
            index += depth
        place = x * depth
        tools.store_lanes(out, place, first)
        tools.store_lanes(out, place + step, second)
        tools.store_lanes(out, place + 2 * step, third)
        tools.store_lanes(out, place + 3 * step, fourth)


@inlined
def _round(floats: Any) -> None:
    for index in range(len(floats)):
        floats[index] = np.rint(min(max(floats[index], np.float32(0)), _HIGHEST_LEVEL))


@helper
def _resample(image: Picture, rows: Any, columns: Any, rounding: int, channels: Table, out: Picture) -> None:
    """Resize in height and then in width, a few rows at a time."""
    first_row, row_count = _visible(rows)
    first_column, column_count = _visible(columns)
    if not row_count or not column_count:
        return
    row_starts, row_weights = _weights(rows)
    column_starts, column_weights = _weights(columns)
    depth, taps = image.channels, row_weights.shape[1]

    left = column_starts[0]
    width = column_starts[-1] + column_weights.shape[1] - left
    for x in range(column_count):
        column_starts[x] -= left
    corner = rows.box_start * image.row_step + (columns.box_start + left) * image.pixel_step
    band_pitch = width * depth + LANES
    band = np.zeros(_BAND * band_pitch, np.float32)

    line_pitch = column_count * depth + LANES
    lines = np.zeros(_BAND * line_pitch, np.float32)
    resized = Picture(lines, depth, 1, line_pitch, depth)
    column_at = _place(columns, first_column, column_count) * out.pixel_step

    for top in range(0, row_count, _BAND):
        height = min(_BAND, row_count - top)
        for value in range(len(band)):
            band[value] = 0
        for y in range(height):
            for tap in range(taps):
                weight = row_weights[top + y, tap]
                if weight != 0:
                    start = corner + (row_starts[top + y] + tap) * image.row_step
                    _add_row(image, start, width, weight, band, y * band_pitch)
        # Only the cubic filter overshoots. With the other, rounding here would change less than one level.
        if rounding > structs.AT_THE_END and rows.filter == structs.BICUBIC:
            _round(band)
        _filter_band(band, band_pitch, column_starts, column_weights, depth, lines, line_pitch)
        if rounding != structs.NEVER:
            _round(lines)
        for y in range(height):
            at = _place(rows, first_row + top + y, 1) * out.row_step + column_at
            _write(resized, y * line_pitch, out, at, column_count, columns.is_flipped, channels)


@inlined
def _must_begin_with_width(rows: Any, columns: Any, rounding: int) -> bool:
    """The order shows only where the cubic filter's overshoot is cut off between the axes."""
    if rounding <= structs.AT_THE_END or rows.filter != structs.BICUBIC:
        return False
    lost_rows, lost_columns = rows.box_length - rows.resized, columns.box_length - columns.resized
    return bool(rounding == structs.WIDTH_FIRST or lost_rows <= max(2 * lost_columns, 0))


@helper
def _resized_in_width(image: Picture, rows: Any, columns: Any) -> Picture:
    """The box at its new width. The axes are changed to what is left to do with it."""
    axes = np.zeros(2, structs.AXIS)
    for axis, given in ((axes[0], rows), (axes[1], columns)):
        axis.box_start, axis.box_length, axis.filter = given.box_start, given.box_length, given.filter
    axes[0].resized = axes[0].length = rows.box_length
    axes[1].resized = axes[1].length = columns.resized
    unchanged: Any = np.zeros(image.channels, structs.CHANNEL)
    for channel in unchanged:
        channel.scale = 1
    memory = np.empty(rows.box_length * columns.resized * image.channels, np.uint8)
    result: Picture = _picture(memory, rows.box_length, columns.resized, image.channels, np.bool_(False))
    _resample(image, axes[0], axes[1], np.int64(structs.AT_THE_END), unchanged, result)
    rows.box_start = columns.box_start = 0
    columns.box_length = columns.resized
    return result


@helper
def _render_one(image: Picture, rows: Any, columns: Any, rounding: int, channels: Table, out: Picture) -> None:
    if columns.resized != columns.box_length and _must_begin_with_width(rows, columns, rounding):
        image = _resized_in_width(image, rows, columns)
    if rows.resized == rows.box_length and columns.resized == columns.box_length:
        _copy(image, rows, columns, channels, out)
    else:
        _resample(image, rows, columns, rounding, channels, out)
    if columns.mode == structs.CONSTANT:
        _fill_borders(out, rows, columns, channels)


@inlined
def _is_inside(axis: Any, length: int) -> bool:
    has_pixels = min(axis.box_length, axis.resized, axis.length) > 0
    return bool(has_pixels and axis.box_start >= 0 and axis.box_length <= length - axis.box_start)


@helper
def _is_sound(image: Any, rows: Any, columns: Any, channels: int) -> bool:
    """Whether everything that will be read lies within the image's bytes. Dividing cannot overflow."""
    if image.channels != channels or not (channels == 1 or channels == 3) or min(image.height, image.width) <= 0:
        return False
    has_its_bytes = image.height <= image.size // channels // image.width
    return bool(has_its_bytes and _is_inside(rows, image.height) and _is_inside(columns, image.width))


@entry_point(
    table_of(structs.IMAGE),
    table_of(structs.AXIS, 2),
    numba.int64,
    table_of(structs.CHANNEL),
    numba.int64,
    numba.int64,
    numba.int64,
    releases_the_gil=True,
)
def render(images: Table, windows: Table, rounding: int, channels: Table, output: int, address: int, size: int) -> bool:
    """Write the results one after the other from `address`. False if a size is impossible, as in a damaged record."""
    # This is no argument, because FFCV changes Numba's type for an array of bytes in the whole process.
    memory = numba.carray(tools.pointer_to(address), size)
    used = 0
    for number in range(len(images)):
        image, rows, columns = images[number], windows[number, 0], windows[number, 1]
        if not _is_sound(image, rows, columns, len(channels)):
            return False
        pixel_size = image.channels * (4 if output == structs.PLANAR_FLOATS else 1)
        if rows.length > (len(memory) - used) // pixel_size // columns.length:
            return False
        room = memory[used : used + rows.length * columns.length * pixel_size]
        used += len(room)
        pixels = numba.carray(tools.pointer_to(image.address), image.size)
        source = _picture(pixels, image.height, image.width, image.channels, image.is_planar != 0)
        is_planar = output != structs.INTERLEAVED_BYTES
        if output == structs.PLANAR_FLOATS:
            floats = _picture(room.view(np.float32), rows.length, columns.length, image.channels, is_planar)
            _render_one(source, rows, columns, rounding, channels, floats)
        else:
            levels = _picture(room, rows.length, columns.length, image.channels, is_planar)
            _render_one(source, rows, columns, rounding, channels, levels)
    return True
