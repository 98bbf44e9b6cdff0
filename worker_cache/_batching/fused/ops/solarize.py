"""`RandomSolarize`, which inverts the levels from a threshold on, and timm's step that brightens those below 128."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.kernels import applies
from worker_cache._batching.fused.engine.memory import plane_of
from worker_cache._batching.fused.ops.amounts import amount_at, effect, exactly
from worker_cache._batching.fused.ops.operation import BYTES, PILLOW, PLAIN, Operation, described
from worker_cache._batching.fused.ops.random_apply import sometimes


def read(step: Any) -> Operation:
    threshold = float(step.threshold)
    # The code for tensors refuses a threshold above white.
    takes = PLAIN if threshold <= 1 else (PILLOW, BYTES) if threshold <= 255 else (PILLOW,)
    operation = EFFECT._replace(settings=(255,), takes=takes, narrowed_by=described(step, "threshold"))
    return sometimes(step.p, exactly(operation, threshold))


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    """The setting is the number of levels in one unit of the threshold, where the image is floats."""
    threshold = amount_at(drawn)
    if step.arithmetic == structs.FLOATS:
        threshold *= machine.doubles_at(step.settings)[0]
    if step.arithmetic != structs.PILLOW:
        threshold = np.float32(threshold)
    if threshold <= 255:
        levels, first = plane_of(canvas, 0), np.uint8(np.ceil(max(threshold, 0.0)))
        for index in range(canvas.depth * canvas.height * canvas.width):
            levels[index] ^= np.uint8(255 if levels[index] >= first else 0)
    return True


@applies
def add(step: Any, drawn: int, canvas: Any) -> bool:
    """The amount goes from 0 to 128."""
    levels, amount = plane_of(canvas, 0), np.uint8(amount_at(drawn))
    for index in range(canvas.depth * canvas.height * canvas.width):
        levels[index] += amount if levels[index] < 128 else np.uint8(0)
    return True


#: The threshold of this one is a level, whatever the image is.
EFFECT = effect(apply, settings=(1,))
ADDITION = effect(add)
