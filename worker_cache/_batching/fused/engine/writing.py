"""Writes runs of bytes to their planes, as bytes or as scaled floats."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.kernels import NUMBER, helper, kernel

#: This many pixels are taken apart at a time, so that they stay in the processor's first cache.
_CHUNK = 1024
_CHUNK_SIZE = 3 * _CHUNK


@helper
def _take_apart(source: int, planes: int, plane: int, count: int) -> None:
    pixels = machine.bytes_at(source)
    red, green, blue = machine.bytes_at(planes), machine.bytes_at(planes + plane), machine.bytes_at(planes + 2 * plane)
    for x in range(count):
        red[x], green[x], blue[x] = pixels[3 * x], pixels[3 * x + 1], pixels[3 * x + 2]


@helper
def _write_channel(source: int, count: int, is_reversed: int, target: Any, channel: int, at: int) -> None:
    levels, last = machine.bytes_at(source), count - 1
    at += channel * target.plane
    if target.layout == structs.PLANAR_FLOATS:
        floats = machine.floats_at(target.address + 4 * at)
        settings = machine.record_at(target.channels, structs.CHANNEL, channel)
        scale, shift = settings.scale, settings.shift
        if is_reversed:
            for x in range(count):
                floats[x] = levels[last - x] * scale + shift
        else:
            for x in range(count):
                floats[x] = levels[x] * scale + shift
    elif is_reversed:
        written = machine.bytes_at(target.address + at)
        for x in range(count):
            written[x] = levels[last - x]
    else:
        machine.copy(target.address + at, source, count)


@kernel(NUMBER, NUMBER, NUMBER, NUMBER, NUMBER, structs.TARGET, NUMBER)
def write(source: int, count: int, depth: int, is_planar: int, is_reversed: int, target: Any, at: int) -> bool:
    """Write `count` pixels of `depth` channels, from pixel `at` of the target on."""
    chunk = machine.on_the_stack(_CHUNK_SIZE)
    is_interleaved = depth > 1 and not is_planar
    most = _CHUNK if is_interleaved else count
    for start in range(0, count, most):
        planes, length = source, min(most, count - start)
        if is_interleaved:
            planes = chunk
            _take_apart(source + 3 * start, planes, length, length)
        place = at + (count - start - length if is_reversed else start)
        for channel in range(depth):
            _write_channel(planes + channel * length, length, is_reversed, target, channel, place)
    return True
