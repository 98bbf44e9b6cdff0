"""Folds crops, resizes and flips into the canvas's window, so that they cost one pass together.

What does not fit into the window has it flushed first.
"""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.kernels import helper

#: Where `flush` puts the window's pixels.
TILE, OUTPUT = range(2)


@helper
def _whole(axis: Any, length: int) -> None:
    axis.box_start = axis.first = axis.is_flipped = 0
    axis.box_length = axis.resized = axis.length = length
    axis.mode = structs.CONSTANT


@helper
def show(canvas: Any, pixels: int, height: int, width: int, is_planar: int) -> None:
    """Put these pixels on the canvas, with a window that changes nothing."""
    canvas.pixels, canvas.height, canvas.width, canvas.is_planar = pixels, height, width, is_planar
    _whole(canvas.rows, height)
    _whole(canvas.columns, width)


@helper
def settle(canvas: Any) -> Any:
    """Afterwards the image lies in the tile, where a step may change it."""
    return canvas.is_settled != 0 or machine.call(canvas.flush, (canvas, TILE))


@helper
def write_output(canvas: Any) -> Any:
    return canvas.is_written != 0 or machine.call(canvas.flush, (canvas, OUTPUT))


@helper
def is_resized(canvas: Any) -> Any:
    return canvas.rows.resized != canvas.rows.box_length or canvas.columns.resized != canvas.columns.box_length


@helper
def is_padded(axis: Any) -> Any:
    return axis.first < 0 or axis.first + axis.length > axis.resized


@helper
def visible(axis: Any) -> tuple[int, int]:
    """The first of the resized pixels that are in the window, and their count. The rest of the window is padding."""
    first = min(max(axis.first, 0), axis.resized)
    return first, max(min(axis.first + axis.length, axis.resized) - first, 0)


@helper
def _margin(axis: Any) -> int:
    first, count = visible(axis)
    before: int = first - axis.first
    return int(axis.length - before - count) if axis.is_flipped else before


@helper
def corner_of(rows: Any, columns: Any) -> Any:
    """The first pixel of the result that is no padding."""
    return _margin(rows) * columns.length + _margin(columns)


@helper
def repeated(index: int, length: int, mode: int) -> int:
    """The pixel that padding other than a constant repeats at this index."""
    last = length - 1
    if mode == structs.REFLECT and last:
        index %= 2 * last
        return min(index, 2 * last - index)
    if mode == structs.SYMMETRIC:
        index %= 2 * length
        return min(index, 2 * length - 1 - index)
    return min(max(index, 0), last)


@helper
def _narrow(axis: Any) -> None:
    axis.box_start += axis.first
    axis.box_length = axis.resized = axis.length
    axis.first = 0


@helper
def make_the_window_the_box(canvas: Any) -> bool:
    """Afterwards the box is the image as it is now, but for its flips."""
    if is_resized(canvas) or is_padded(canvas.rows) or is_padded(canvas.columns):
        return bool(settle(canvas))
    _narrow(canvas.rows)
    _narrow(canvas.columns)
    return True


@helper
def _crop(axis: Any, start: int, length: int) -> None:
    """`start` counts from the edge of the image as it is now, which is the far edge if it has been flipped."""
    axis.first += axis.length - start - length if axis.is_flipped else start
    axis.length = length


@helper
def crop(canvas: Any, top: int, left: int, height: int, width: int) -> None:
    """The box must lie inside the image."""
    _crop(canvas.rows, top, height)
    _crop(canvas.columns, left, width)
    canvas.is_settled = False


@helper
def _is_whole(axis: Any) -> Any:
    return axis.first == 0 and axis.length == axis.resized


@helper
def crop_or_pad(canvas: Any, step: Any, top: int, left: int, height: int, width: int, mode: int) -> bool:
    """What lies outside the image is padding, in this mode or with the step's fill."""
    rows, columns = canvas.rows, canvas.columns
    if min(top, left, rows.length - top - height, columns.length - left - width) < 0:
        # A resized image can be padded only as a whole, and only with a constant.
        has_room = mode == structs.CONSTANT and _is_whole(rows) and _is_whole(columns)
        if not has_room and not make_the_window_the_box(canvas):
            return False
        rows.mode = columns.mode = mode
        canvas.padding = step.channels
    crop(canvas, top, left, height, width)
    return True
