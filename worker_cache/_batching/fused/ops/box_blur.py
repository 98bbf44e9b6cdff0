"""Pillow's Gaussian blur, which timm uses. It is three blurs with a box whose outermost pixels count in part."""

from __future__ import annotations

import math
from typing import Any

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.convolving import LONGEST_REACH, WEIGHTS_SIZE, convolve
from worker_cache._batching.fused.engine.kernels import applies
from worker_cache._batching.fused.ops.amounts import amount_at, effect

_PASSES = 3


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    """The amount is the sigma. The box is the one with that variance, after Gwosdek and others, 2011."""
    variance = amount_at(drawn) * amount_at(drawn) / _PASSES
    whole = math.floor((math.sqrt(12 * variance + 1) - 1) / 2)
    reach = whole + 1
    if reach > LONGEST_REACH:
        return False
    part = (2 * whole + 1) * (whole * reach - 3 * variance) / (6 * (variance - reach * reach))
    address = machine.on_the_stack(WEIGHTS_SIZE)
    weights = machine.floats_at(address)
    for tap in range(2 * reach + 1):
        weights[tap] = (part if abs(tap - reach) == reach else 1.0) / (2 * (whole + part) + 1)
    for _ in range(_PASSES):
        if not machine.call(step.subroutine, (canvas, address, reach, address, reach, structs.EDGE)):
            return False
    return True


EFFECT = effect(apply, subroutine=convolve)
