"""Filters the tile along its rows and then along its columns."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.kernels import NUMBER, kernel
from worker_cache._batching.fused.engine.memory import nearest_level, reserve
from worker_cache._batching.fused.engine.sums import add_up
from worker_cache._batching.fused.engine.windows import repeated

#: The most pixels that a filter may take on each side, and the bytes that its weights then need.
LONGEST_REACH = 127
WEIGHTS_SIZE = 4 * (2 * LONGEST_REACH + 1)


@kernel(structs.CANVAS, NUMBER, NUMBER, NUMBER, NUMBER, NUMBER)
def convolve(canvas: Any, x_weights: int, x_reach: int, y_weights: int, y_reach: int, mode: int) -> bool:
    """`mode` says which pixels stand for those beyond the border."""
    height, width = canvas.height, canvas.width
    if not reserve(canvas.scratch, 4 * (width + 2 * x_reach + (height + 2 * y_reach) * width)):
        return False
    padded_line = machine.floats_at(canvas.scratch.address)
    line = machine.floats_at(canvas.scratch.address + 4 * x_reach)
    row_size = 4 * width
    rows = canvas.scratch.address + 4 * (width + 2 * x_reach) + y_reach * row_size
    for channel in range(canvas.depth):
        plane = canvas.pixels + channel * height * width
        for y in range(height):
            levels = machine.bytes_at(plane + y * width)
            for x in range(width):
                line[x] = levels[x]
            for x in range(x_reach):
                line[-1 - x] = levels[repeated(-1 - x, width, mode)]
                line[width + x] = levels[repeated(width + x, width, mode)]
            totals = machine.floats_at(rows + y * row_size)
            add_up(padded_line, 1, machine.floats_at(x_weights), 2 * x_reach + 1, totals, width)
        for y in range(y_reach):
            machine.copy(rows - (1 + y) * row_size, rows + repeated(-1 - y, height, mode) * row_size, row_size)
            machine.copy(rows + (height + y) * row_size, rows + repeated(height + y, height, mode) * row_size, row_size)
        for y in range(height):
            above = machine.floats_at(rows + (y - y_reach) * row_size)
            add_up(above, width, machine.floats_at(y_weights), 2 * y_reach + 1, line, width)
            levels = machine.bytes_at(plane + y * width)
            for x in range(width):
                levels[x] = nearest_level(line[x])
    return True
