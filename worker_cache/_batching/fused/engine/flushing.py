"""Does what the canvas's window says, reading only its box, into the tile or the output."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.engine import machine, structs, windows
from worker_cache._batching.fused.engine.kernels import NUMBER, helper, kernel
from worker_cache._batching.fused.engine.memory import nearest_level, reserve

_TARGET_SIZE = structs.TARGET.itemsize


@helper
def _gather_row(row: int, columns: Any, step: int, window: int) -> None:
    """Copy the window's part of a row of the box, in which a pixel has `step` bytes."""
    first, count = windows.visible(columns)
    start = window - columns.first * step
    machine.copy(start + first * step, row + first * step, count * step)
    if columns.mode == structs.CONSTANT:
        return
    for x in range(columns.first, columns.first + columns.length):
        if not first <= x < first + count:
            machine.copy(start + x * step, row + windows.repeated(x, columns.resized, columns.mode) * step, step)


@helper
def _gather(canvas: Any, window: int) -> None:
    rows, columns = canvas.rows, canvas.columns
    step = 1 if canvas.is_planar else canvas.depth
    for plane in range(canvas.depth if canvas.is_planar else 1):
        for y in range(rows.length):
            row = windows.repeated(rows.first + y, rows.resized, rows.mode)
            if rows.mode == structs.CONSTANT and row != rows.first + y:
                continue
            source = (plane * canvas.height + rows.box_start + row) * canvas.width + columns.box_start
            # Writing the pixels backwards flips both axes, so the rows are turned over to make up for that.
            place = rows.length - 1 - y if rows.is_flipped != columns.is_flipped else y
            at = (plane * rows.length + place) * columns.length
            _gather_row(canvas.pixels + source * step, columns, step, window + at * step)


@helper
def _is_in_order(axis: Any, length: int) -> Any:
    return axis.box_start == 0 and axis.first == 0 and axis.length == axis.resized == length


@helper
def _copy(canvas: Any, target: Any) -> Any:
    """Put the window's bytes together first, so that all of its pixels can be written in one long run."""
    rows, columns, window = canvas.rows, canvas.columns, canvas.pixels
    is_whole = _is_in_order(rows, canvas.height) and _is_in_order(columns, canvas.width)
    if not is_whole or rows.is_flipped != columns.is_flipped:
        if not reserve(canvas.scratch, target.plane * canvas.depth):
            return False
        window = canvas.scratch.address
        _gather(canvas, window)
    return machine.call(
        canvas.write, (window, target.plane, canvas.depth, canvas.is_planar, columns.is_flipped, target, 0)
    )


@helper
def _fill_borders(canvas: Any, target: Any) -> None:
    rows, columns = canvas.rows, canvas.columns
    (first_row, height), (first_column, width) = windows.visible(rows), windows.visible(columns)
    top, left = windows.place_of(rows, first_row, height), windows.place_of(columns, first_column, width)
    if not width:
        height = 0
    for channel in range(canvas.depth):
        fill = machine.record_at(canvas.padding, structs.CHANNEL, channel).fill
        settings = machine.record_at(target.channels, structs.CHANNEL, channel)
        value, level = fill * settings.scale + settings.shift, nearest_level(fill)
        # The padding is one run of pixels before each row of the image, and one after the last.
        start = channel * target.plane
        for y in range(height + 1):
            stop = channel * target.plane + ((top + y) * columns.length + left if y < height else target.plane)
            if target.layout == structs.PLANAR_FLOATS:
                floats = machine.floats_at(target.address)
                for at in range(start, stop):
                    floats[at] = value
            else:
                machine.fill(target.address + start, level, stop - start)
            start = stop + width


@kernel(structs.CANVAS, NUMBER)
def flush(canvas: Any, destination: int) -> bool:
    rows, columns, target = canvas.rows, canvas.columns, canvas.output
    height, width = rows.length, columns.length
    if destination == windows.TILE:
        # A grey image may be given three channels in place.
        if canvas.is_beyond_levels or not reserve(canvas.spare, 3 * height * width):
            return False
        target = machine.record_at(machine.on_the_stack(_TARGET_SIZE), structs.TARGET, 0)
        target.address, target.plane = canvas.spare.address, height * width
        target.layout, target.channels = structs.PLANAR_BYTES, canvas.output.channels
    is_done = machine.call(canvas.resample, (canvas, target)) if windows.is_resized(canvas) else _copy(canvas, target)
    if columns.mode == structs.CONSTANT and (windows.is_padded(rows) or windows.is_padded(columns)):
        _fill_borders(canvas, target)
    if destination == windows.TILE:
        tile, spare = canvas.tile, canvas.spare
        tile.address, tile.size, spare.address, spare.size = spare.address, spare.size, tile.address, tile.size
        windows.show(canvas, tile.address, height, width, 1)
        canvas.is_settled = True
    else:
        canvas.is_written = True
    return bool(is_done)
