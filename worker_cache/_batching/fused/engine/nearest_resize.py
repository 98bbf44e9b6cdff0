"""Resizes the box of the canvas's window by taking the very pixels that Pillow or torch takes for the nearest."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine, structs, windows
from worker_cache._batching.fused.engine.kernels import helper, kernel
from worker_cache._batching.fused.engine.memory import reserve


@helper
def _nearest(axis: Any, pixel: int, pillows_center: float) -> Any:
    """Where a centre falls on the border of two pixels, the library's own rounding decides."""
    scale = np.float32(axis.box_length) / np.float32(axis.resized)
    if axis.filter == structs.NEAREST:
        return int(np.float32(pixel) * scale)
    if axis.filter == structs.NEAREST_EXACT:
        return int(np.float32(pixel + 0.5) * scale)
    if axis.filter == structs.LARGE_NEAREST_EXACT:
        return int(np.float32((pixel + 0.5) * scale - 0.5) + np.float32(0.5))
    return int(pillows_center)


@helper
def _find_sources(axis: Any, step: int, offsets: Any) -> None:
    """For each visible pixel, in the order of the result: where its source is, if pixels lie `step` apart."""
    first, count = windows.visible(axis)
    # Pillow adds the distances up one by one.
    distance = axis.box_length / axis.resized
    center = distance / 2
    for pixel in range(first + count):
        if pixel >= first:
            source = axis.box_start + min(_nearest(axis, pixel, center), axis.box_length - 1)
            offsets[first + count - 1 - pixel if axis.is_flipped else pixel - first] = source * step
        center += distance


@kernel(structs.CANVAS, structs.TARGET)
def pick_the_nearest(canvas: Any, target: Any) -> bool:
    """Write the part of the window that is no padding."""
    rows, columns, depth = canvas.rows, canvas.columns, canvas.depth
    height, width = windows.visible(rows)[1], windows.visible(columns)[1]
    if not height or not width:
        return True
    if not reserve(canvas.scratch, 8 * (height + width) + depth * width):
        return False
    tops, lefts = machine.longs_at(canvas.scratch.address), machine.longs_at(canvas.scratch.address + 8 * height)
    line = canvas.scratch.address + 8 * (height + width)
    pixel_step, channel_step = (1, canvas.height * canvas.width) if canvas.is_planar else (depth, 1)
    _find_sources(rows, canvas.width * pixel_step, tops)
    _find_sources(columns, pixel_step, lefts)
    corner = windows.corner_of(rows, columns)
    for y in range(height):
        for channel in range(depth):
            row = machine.bytes_at(canvas.pixels + tops[y] + channel * channel_step)
            levels = machine.bytes_at(line + channel * width)
            for x in range(width):
                levels[x] = row[lefts[x]]
        machine.call(canvas.write, (line, width, depth, 1, 0, target, corner + y * columns.length))
    return True
