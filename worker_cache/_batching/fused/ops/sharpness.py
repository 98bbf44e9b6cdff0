"""`RandomAdjustSharpness`, which blends the image with a smoothed copy. The outermost pixels stay as they are."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.kernels import applies
from worker_cache._batching.fused.engine.memory import reserve
from worker_cache._batching.fused.ops.amounts import effect, exactly
from worker_cache._batching.fused.ops.blending import blend, factor_at, rounding_of
from worker_cache._batching.fused.ops.operation import Operation, require
from worker_cache._batching.fused.ops.random_apply import sometimes

#: In the smoothed copy, a pixel counts five times and each of its eight neighbours once.
_SHARE = np.float32(1 / 13)


def read(step: Any) -> Operation:
    require(step.sharpness_factor >= 0, step, "sharpness_factor")
    return sometimes(step.p, exactly(EFFECT, step.sharpness_factor))


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    height, width = canvas.height, canvas.width
    factor, rounding = factor_at(drawn), rounding_of(step)
    if min(height, width) <= 2:
        return True
    if not reserve(canvas.scratch, height * width):
        return False
    old = machine.bytes_at(canvas.scratch.address)
    for channel in range(canvas.depth):
        plane = canvas.pixels + channel * height * width
        machine.copy(canvas.scratch.address, plane, height * width)
        levels = machine.bytes_at(plane)
        # The rows are taken as one long run, and their ends are put back afterwards.
        for at in range(width + 1, (height - 1) * width - 1):
            above = old[at - width - 1] + old[at - width] + old[at - width + 1]
            below = old[at + width - 1] + old[at + width] + old[at + width + 1]
            total = np.int16(above + old[at - 1] + np.uint8(5) * old[at] + old[at + 1] + below)
            levels[at] = blend(old[at], np.rint(total * _SHARE), factor, rounding)
        for at in range(width, height * width, width):
            levels[at - 1], levels[at] = old[at - 1], old[at]
    return True


EFFECT = effect(apply)
