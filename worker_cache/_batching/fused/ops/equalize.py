"""`RandomEqualize`, which spreads the levels of each channel evenly."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.kernels import applies, helper
from worker_cache._batching.fused.engine.memory import plane_of
from worker_cache._batching.fused.ops.amounts import effect
from worker_cache._batching.fused.ops.operation import Operation
from worker_cache._batching.fused.ops.random_apply import sometimes
from worker_cache._batching.fused.ops.settings import on_floats_only_in_v2

#: Neighbours are often equal, and would wait for each other's count if they shared one histogram.
_HISTOGRAMS = 4
_HISTOGRAMS_SIZE = _HISTOGRAMS * 256 * 4


def read(step: Any) -> Operation:
    return on_floats_only_in_v2(step, sometimes(step.p, EFFECT))


@helper
def _count(levels: Any, area: int, histograms: int) -> None:
    """The first histogram gets the totals."""
    machine.fill(histograms, 0, _HISTOGRAMS_SIZE)
    counts, most = machine.integers_at(histograms), area - area % _HISTOGRAMS
    for index in range(0, most, _HISTOGRAMS):
        for histogram in range(_HISTOGRAMS):
            counts[256 * histogram + levels[index + histogram]] += 1
    for index in range(most, area):
        counts[levels[index]] += 1
    for index in range(256, 256 * _HISTOGRAMS):
        counts[index & 255] += counts[index]


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    area, histograms = canvas.height * canvas.width, machine.on_the_stack(_HISTOGRAMS_SIZE)
    counts, table = machine.integers_at(histograms), machine.bytes_at(machine.on_the_stack(256))
    if area >= 1 << 31:
        return False
    for channel in range(canvas.depth):
        levels, highest = plane_of(canvas, channel), 255
        _count(levels, area, histograms)
        while not counts[highest]:
            highest -= 1
        pixels_per_level = (area - counts[highest]) // 255
        if pixels_per_level:
            below = pixels_per_level // 2
            for level in range(256):
                table[level] = min(below // pixels_per_level, 255)
                below += counts[level]
            for index in range(area):
                levels[index] = table[levels[index]]
    return True


EFFECT = effect(apply)
