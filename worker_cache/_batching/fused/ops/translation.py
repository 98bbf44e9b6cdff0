"""The shift of a policy. The amount is how far the image goes to the right or down."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.kernels import applies
from worker_cache._batching.fused.ops.amounts import amount_at
from worker_cache._batching.fused.ops.operation import Operation
from worker_cache._batching.fused.ops.warps import Sampling, warp_by

#: A share that was rounded to single precision may fall this much short of a whole number of pixels.
_SLACK = 1e-4


class Settings(NamedTuple):
    filter: int
    is_vertical: bool
    #: Whether the amount is a share of the image, and whether the fraction of a pixel is dropped.
    is_relative: bool
    is_whole: bool


def effect(sampling: Sampling, *, is_vertical: bool, is_relative: bool, is_whole: bool) -> Operation:
    return sampling.effect(apply, (is_vertical, is_relative, is_whole))


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    settings, pixels = machine.read(Settings, step.settings), amount_at(drawn)
    if settings.is_relative:
        pixels *= canvas.height if settings.is_vertical else canvas.width
    if settings.is_whole:
        pixels = np.trunc(pixels + math.copysign(_SLACK, pixels))
    across, down = (0.0, pixels) if settings.is_vertical else (pixels, 0.0)
    return warp_by(step, canvas, 1.0, 0.0, -across, 0.0, 1.0, -down)
