"""`RandomAutocontrast`, which stretches each channel from black to white."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine.kernels import applies
from worker_cache._batching.fused.engine.memory import NUDGE, level_below, plane_of
from worker_cache._batching.fused.ops.amounts import effect
from worker_cache._batching.fused.ops.blending import rounding_of
from worker_cache._batching.fused.ops.operation import Operation
from worker_cache._batching.fused.ops.random_apply import sometimes


def read(step: Any) -> Operation:
    return sometimes(step.p, EFFECT)


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    area, rounding = canvas.height * canvas.width, rounding_of(step) + NUDGE
    for channel in range(canvas.depth):
        levels, lowest, highest = plane_of(canvas, channel), np.uint8(255), np.uint8(0)
        for index in range(area):
            lowest, highest = min(lowest, levels[index]), max(highest, levels[index])
        if lowest < highest:
            black, scale = np.float32(lowest), np.float32(255 / (highest - lowest))
            for index in range(area):
                levels[index] = level_below((levels[index] - black) * scale + rounding)
    return True


EFFECT = effect(apply)
