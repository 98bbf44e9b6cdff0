"""Writes runs of pixels to their planes, as bytes or as scaled floats."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.kernels import NUMBER, helper, kernel


@helper
def scaling_of(target: Any, channel: int) -> Any:
    settings = machine.record_at(target.channels, structs.CHANNEL, channel)
    return settings.scale, settings.shift


@helper
def take_apart(pixels: Any, count: int, planes: Any, plane: int, scalings: Any, is_reversed: int) -> None:
    """From three channels that come last to three planes, which lie `plane` apart."""
    (red, red_shift), (green, green_shift), (blue, blue_shift) = scalings
    # The two directions are spelt out so that the compiler vectorises them.
    if is_reversed:
        for x in range(count):
            planes[count - 1 - x] = pixels[3 * x] * red + red_shift
            planes[count - 1 - x + plane] = pixels[3 * x + 1] * green + green_shift
            planes[count - 1 - x + 2 * plane] = pixels[3 * x + 2] * blue + blue_shift
    else:
        for x in range(count):
            planes[x] = pixels[3 * x] * red + red_shift
            planes[x + plane] = pixels[3 * x + 1] * green + green_shift
            planes[x + 2 * plane] = pixels[3 * x + 2] * blue + blue_shift


@helper
def write_plane(levels: Any, count: int, written: Any, scaling: Any, is_reversed: int) -> None:
    scale, shift = scaling
    if is_reversed:
        for x in range(count):
            written[x] = levels[count - 1 - x] * scale + shift
    else:
        for x in range(count):
            written[x] = levels[x] * scale + shift


@kernel(NUMBER, NUMBER, NUMBER, NUMBER, NUMBER, structs.TARGET, NUMBER)
def write(source: int, count: int, depth: int, is_planar: int, is_reversed: int, target: Any, at: int) -> bool:
    """Write `count` pixels of `depth` channels, from pixel `at` of the target on."""
    as_floats, plane, as_it_is = target.layout == structs.PLANAR_FLOATS, target.plane, (1, 0)
    if depth == 3 and not is_planar:
        pixels = machine.bytes_at(source)
        if as_floats:
            scalings = scaling_of(target, 0), scaling_of(target, 1), scaling_of(target, 2)
            take_apart(pixels, count, machine.floats_at(target.address + 4 * at), plane, scalings, is_reversed)
        else:
            planes = machine.bytes_at(target.address + at)
            take_apart(pixels, count, planes, plane, (as_it_is, as_it_is, as_it_is), is_reversed)
        return True
    for channel in range(depth):
        levels, start = machine.bytes_at(source + channel * count), at + channel * plane
        if as_floats:
            floats = machine.floats_at(target.address + 4 * start)
            write_plane(levels, count, floats, scaling_of(target, channel), is_reversed)
        else:
            write_plane(levels, count, machine.bytes_at(target.address + start), as_it_is, is_reversed)
    return True
