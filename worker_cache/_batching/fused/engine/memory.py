"""The memory of a canvas, and the levels that are written to it."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.kernels import helper

_CACHE_LINE = 64
#: Added before a fraction is dropped, it keeps what falls just short of a whole number from losing a level.
NUDGE = np.float32(1e-3)


@helper
def reserve(buffer: Any, size: int) -> Any:
    """Have the buffer hold this many bytes. What it held may be lost. False if there is no memory."""
    if size > buffer.size:
        machine.free(buffer.address)
        buffer.address = machine.malloc(size)
        buffer.size = size if buffer.address else 0
    return buffer.address != 0


@helper
def plane_of(canvas: Any, channel: int) -> Any:
    """The bytes of one channel of the tile."""
    return machine.bytes_at(canvas.pixels + channel * canvas.height * canvas.width)


@helper
def prefetch(address: int, size: int) -> None:
    for line in range(address & -_CACHE_LINE, address + size, _CACHE_LINE):
        machine.prefetch(line)


@helper
def larger(first: Any, second: Any) -> Any:
    """Unlike `max`, this spends no instructions on floats that are not numbers."""
    return first if first > second else second


@helper
def smaller(first: Any, second: Any) -> Any:
    return first if first < second else second


@helper
def clamped(value: Any, low: Any, high: Any) -> Any:
    return smaller(larger(value, low), high)


@helper
def level_below(value: Any) -> Any:
    """The value must fit into 32 bits."""
    return np.uint8(min(max(np.int32(value), np.int32(0)), np.int32(255)))


@helper
def nearest_level(value: Any) -> Any:
    return level_below(np.rint(value))
