"""The memory of a canvas, and the levels that are written to it."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.kernels import helper

_LOWEST, _HIGHEST = np.float32(0), np.float32(255)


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
def clamped(value: Any) -> Any:
    value = value if value > _LOWEST else _LOWEST
    return value if value < _HIGHEST else _HIGHEST


@helper
def level_below(value: Any) -> Any:
    """The value must fit into 32 bits."""
    return np.uint8(min(max(np.int32(value), np.int32(0)), np.int32(255)))


@helper
def nearest_level(value: Any) -> Any:
    return level_below(np.rint(value))
