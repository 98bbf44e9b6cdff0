"""Does what the canvas's window says, reading only its box, into the tile or the output."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine, structs, windows
from worker_cache._batching.fused.engine.kernels import NUMBER, helper, kernel
from worker_cache._batching.fused.engine.memory import nearest_level, reserve
from worker_cache._batching.fused.engine.writing import scaling_of

_TARGET_SIZE = structs.TARGET.itemsize


@helper
def _repeat_sides(columns: Any, step: int, row: int, window: int) -> None:
    first, count = windows.visible(columns)
    for x in range(columns.first, columns.first + columns.length):
        if not first <= x < first + count:
            source = row + windows.repeated(x, columns.resized, columns.mode) * step
            machine.copy(window + (x - columns.first) * step, source, step)


@helper
def _gather(canvas: Any, window: int) -> None:
    """Copy the window's pixels, and the padding that repeats them."""
    rows, columns, mode = canvas.rows, canvas.columns, canvas.rows.mode
    step = 1 if canvas.is_planar else canvas.depth
    source_pitch, pitch, height, top = canvas.width * step, columns.length * step, rows.length, rows.first
    first_column, width = windows.visible(columns)
    first_row, count = windows.visible(rows) if mode == structs.CONSTANT else (top, height)
    skipped, margin, size = first_column * step, (first_column - columns.first) * step, width * step
    # Writing the pixels backwards flips both axes, so the rows are turned over to make up for that.
    is_turned_over = rows.is_flipped != columns.is_flipped
    for plane in range(canvas.depth if canvas.is_planar else 1):
        box = canvas.pixels + (plane * canvas.height + rows.box_start) * source_pitch + columns.box_start * step
        for y in range(first_row, first_row + count):
            row = box + (y if mode == structs.CONSTANT else windows.repeated(y, rows.resized, mode)) * source_pitch
            line = window + (plane * height + (height - 1 - (y - top) if is_turned_over else y - top)) * pitch
            machine.copy(line + margin, row + skipped, size)
            if mode != structs.CONSTANT:
                _repeat_sides(columns, step, row, line)


@helper
def _is_in_order(axis: Any, length: int) -> Any:
    return axis.box_start == 0 and axis.first == 0 and axis.length == axis.resized == length


@helper
def _grey_fill(canvas: Any) -> int:
    """The one whole level with which all channels are padded, or -1."""
    first = machine.record_at(canvas.padding, structs.CHANNEL, 0).fill
    for channel in range(canvas.depth):
        if machine.record_at(canvas.padding, structs.CHANNEL, channel).fill != nearest_level(first):
            return -1
    return int(first)


@helper
def _copy(canvas: Any, target: Any, background: int) -> Any:
    """Put the window's bytes together first, so that all of its pixels can be written in one long run."""
    rows, columns, window = canvas.rows, canvas.columns, canvas.pixels
    is_whole = _is_in_order(rows, canvas.height) and _is_in_order(columns, canvas.width)
    if not is_whole or rows.is_flipped != columns.is_flipped:
        if not reserve(canvas.scratch, target.plane * canvas.depth):
            return False
        window = canvas.scratch.address
        if background >= 0:
            machine.fill(window, np.uint8(background), target.plane * canvas.depth)
        _gather(canvas, window)
    return machine.call(
        canvas.write, (window, target.plane, canvas.depth, canvas.is_planar, columns.is_flipped, target, 0)
    )


@helper
def _fill_borders_of(plane: Any, value: Any, rows: Any, columns: Any) -> None:
    height, width = windows.visible(rows)[1], windows.visible(columns)[1]
    pitch, area = columns.length, rows.length * columns.length
    first = windows.corner_of(rows, columns) if height and width else area
    for at in range(first):
        plane[at] = value
    # Between two rows of the image lies the padding to the right of one and to the left of the next.
    for y in range(height - 1 if 0 < width < pitch else 0):
        for at in range(first + y * pitch + width, first + (y + 1) * pitch):
            plane[at] = value
    for at in range(first + (height - 1) * pitch + width if first < area else area, area):
        plane[at] = value


@helper
def _fill_borders(canvas: Any, target: Any) -> None:
    for channel in range(canvas.depth):
        fill, start = machine.record_at(canvas.padding, structs.CHANNEL, channel).fill, channel * target.plane
        if target.layout == structs.PLANAR_FLOATS:
            scale, shift = scaling_of(target, channel)
            floats = machine.floats_at(target.address + 4 * start)
            _fill_borders_of(floats, fill * scale + shift, canvas.rows, canvas.columns)
        else:
            _fill_borders_of(machine.bytes_at(target.address + start), nearest_level(fill), canvas.rows, canvas.columns)


@kernel(structs.CANVAS, NUMBER)
def flush(canvas: Any, destination: int) -> bool:
    rows, columns, target = canvas.rows, canvas.columns, canvas.output
    height, width = rows.length, columns.length
    if destination == windows.TILE:
        # A grey image may be given three channels in place.
        if not reserve(canvas.spare, 3 * height * width):
            return False
        target = machine.record_at(machine.on_the_stack(_TARGET_SIZE), structs.TARGET, 0)
        target.address, target.plane = canvas.spare.address, height * width
        target.layout, target.channels = structs.PLANAR_BYTES, canvas.output.channels
    has_borders = columns.mode == structs.CONSTANT and (windows.is_padded(rows) or windows.is_padded(columns))
    # On a small image, it is quicker to copy onto a background than to fill the borders afterwards.
    background = _grey_fill(canvas) if has_borders and not windows.is_resized(canvas) else -1
    if windows.is_resized(canvas):
        is_done = machine.call(canvas.resample, (canvas, target))
    else:
        is_done = _copy(canvas, target, background)
    if has_borders and background < 0:
        _fill_borders(canvas, target)
    if destination == windows.TILE:
        tile, spare = canvas.tile, canvas.spare
        tile.address, tile.size, spare.address, spare.size = spare.address, spare.size, tile.address, tile.size
        windows.show(canvas, tile.address, height, width, 1)
        canvas.is_settled = True
    else:
        canvas.is_written = True
    return bool(is_done)
