"""`Grayscale` and `RandomGrayscale`."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.kernels import applies
from worker_cache._batching.fused.engine.memory import plane_of
from worker_cache._batching.fused.ops.amounts import amount_at, effect, exactly
from worker_cache._batching.fused.ops.blending import grey_of, grey_shares
from worker_cache._batching.fused.ops.operation import Operation, require
from worker_cache._batching.fused.ops.random_apply import sometimes


def read(step: Any) -> Operation:
    channels = step.num_output_channels
    require(channels in (1, 3), step, "num_output_channels")
    return exactly(effect(apply, channels=int(channels)), channels)


def read_random(step: Any) -> Operation:
    return sometimes(step.p, effect(apply))


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    """The amount is the number of channels to give, or 0 for as many as the image has."""
    area, shares = canvas.height * canvas.width, grey_shares(step)
    reds, greens, blues = plane_of(canvas, 0), plane_of(canvas, 1), plane_of(canvas, 2)
    for index in range(area if canvas.depth == 3 else 0):
        reds[index] = np.int32(grey_of(reds[index], greens[index], blues[index], shares))
    canvas.depth = int(amount_at(drawn)) or canvas.depth
    for channel in range(1, canvas.depth):
        machine.copy(canvas.pixels + channel * area, canvas.pixels, area)
    return True
