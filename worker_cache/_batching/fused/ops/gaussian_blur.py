"""torchvision's `GaussianBlur`, which runs its code for tensors on a PIL image too."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.convolving import LONGEST_REACH, WEIGHTS_SIZE, convolve
from worker_cache._batching.fused.engine.kernels import applies, helper
from worker_cache._batching.fused.ops.amounts import amount_at, between, effect
from worker_cache._batching.fused.ops.operation import LEVELS, Operation, require
from worker_cache._batching.fused.ops.settings import bounds, lengths

#: The pixels that are further away than this many sigmas have less than a quarter of a level between them.
_SIGMAS_THAT_COUNT = 3.3


class Reach(NamedTuple):
    across: int
    down: int


def read(step: Any) -> Operation:
    width, height = lengths(step, "kernel_size")
    require(width % 2 and height % 2 and max(width, height) // 2 <= LONGEST_REACH, step, "kernel_size")
    low, high = bounds(step, "sigma")
    require(low > 0, step, "sigma")
    return between(effect(apply, settings=Reach(width // 2, height // 2), subroutine=convolve, takes=LEVELS), low, high)


@helper
def _weigh(weights: Any, sigma: float, longest_reach: int) -> int:
    """Returns how far the weights reach."""
    reach, total = min(longest_reach, int(_SIGMAS_THAT_COUNT * sigma + 0.75)), 0.0
    for tap in range(2 * reach + 1):
        weights[tap] = math.exp(-0.5 * (tap - reach) * (tap - reach) / (sigma * sigma))
        total += weights[tap]
    for tap in range(2 * reach + 1):
        weights[tap] /= total
    return reach


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    reach, sigma = machine.read(Reach, step.settings), amount_at(drawn)
    # torchvision refuses to mirror an image more than once.
    if reach.across >= canvas.width or reach.down >= canvas.height:
        return False
    x_weights, y_weights = machine.on_the_stack(WEIGHTS_SIZE), machine.on_the_stack(WEIGHTS_SIZE)
    x_reach = _weigh(machine.floats_at(x_weights), sigma, reach.across)
    y_reach = _weigh(machine.floats_at(y_weights), sigma, reach.down)
    if not x_reach and not y_reach:
        return True
    return bool(machine.call(step.subroutine, (canvas, x_weights, x_reach, y_weights, y_reach, structs.REFLECT)))
