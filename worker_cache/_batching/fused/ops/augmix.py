"""timm's AugMix. Several chains of operations each change the image, and a weighted mean of them is blended with it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.drawing import add_action, draw_part, normal, scrambled, uniform, up_to
from worker_cache._batching.fused.engine.kernels import applies, draws, helper
from worker_cache._batching.fused.engine.memory import level_below, plane_of, reserve
from worker_cache._batching.fused.ops.blending import blend
from worker_cache._batching.fused.ops.operation import PILLOW, Operation, require

_BEGIN, _END_A_CHAIN, _END = range(3)
_MOST_CHAINS, _LONGEST_CHAIN = 16, 16


class Chains(NamedTuple):
    width: int
    shortest: int
    longest: int
    #: Of the Dirichlet distribution of their weights, and of the beta distribution of their share in the result.
    alpha: float


class Drawn(NamedTuple):
    stage: int
    weight: float


def read(step: Any, read_part: Callable[[Any], Operation]) -> Operation:
    count, depth = operator.index(step.width), operator.index(step.depth)
    require(not step.blended, step, "blended")
    require(0 < count <= _MOST_CHAINS, step, "width")
    require(depth <= _LONGEST_CHAIN, step, "depth")
    # With less, all the weights could be too small for a double.
    require(0.05 <= step.alpha < math.inf, step, "alpha")
    require(len(step.ops), step, "ops")
    shortest, longest = (depth, depth) if depth > 0 else (1, 3)
    parts = tuple(map(read_part, step.ops))
    require(all(type(op).__name__ == "AugmentOp" for op in step.ops), step, "ops")
    chains = Chains(count, shortest, longest, float(step.alpha))
    return Operation(draw, chains, apply, parts=parts, repeats=count * longest + 2, takes=(PILLOW,))


@helper
def _gamma(seed: Any, shape: float) -> float:
    """By the method of Marsaglia and Tsang. That needs a shape above 1, so this draws for one more and scales down."""
    middle, attempt = shape + 2 / 3, 0
    while True:
        attempt += 2
        x = normal(seed, attempt)
        root = 1 + x / math.sqrt(9 * middle)
        cube = root * root * root
        if cube > 0 and math.log(uniform(seed, attempt + 1, 0.0, 1.0)) < x * x / 2 + middle * (
            1 - cube + math.log(cube)
        ):
            return middle * cube * math.pow(1 - uniform(seed, 0, 0.0, 1.0), 1 / shape)


@draws
def draw(step: Any, seed: Any, plan: Any) -> bool:
    chains, total = machine.read(Chains, step.distribution), 0.0
    for chain in range(chains.width):
        total += _gamma(scrambled(seed, 2 + 2 * chain), chains.alpha)
    add_action(plan, step, (_BEGIN, 0.0))
    for chain in range(chains.width):
        chain_seed = scrambled(seed, 3 + 2 * chain)
        for link in range(chains.shortest + up_to(chain_seed, 0, chains.longest - chains.shortest)):
            part = up_to(chain_seed, 1 + 2 * link, step.part_count - 1)
            if not draw_part(step, part, scrambled(chain_seed, 2 + 2 * link), plan):
                return False
        add_action(plan, step, (_END_A_CHAIN, _gamma(scrambled(seed, 2 + 2 * chain), chains.alpha) / total))
    mixed, plain = _gamma(scrambled(seed, 0), chains.alpha), _gamma(scrambled(seed, 1), chains.alpha)
    add_action(plan, step, (_END, mixed / (mixed + plain)))
    return True


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    """The sum and the unchanged image are kept where only a resize would write, and no chain has one."""
    stage, share = machine.read(Drawn, drawn)
    size, levels, weight = canvas.depth * canvas.height * canvas.width, plane_of(canvas, 0), np.float32(share)
    if not reserve(canvas.between, 5 * size):
        return False
    sums, unchanged = machine.floats_at(canvas.between.address), canvas.between.address + 4 * size
    if stage == _BEGIN:
        machine.fill(canvas.between.address, 0, 4 * size)
        machine.copy(unchanged, canvas.pixels, size)
    elif stage == _END_A_CHAIN:
        for index in range(size):
            sums[index] += weight * levels[index]
        machine.copy(canvas.pixels, unchanged, size)
    else:
        for index in range(size):
            levels[index] = blend(level_below(sums[index]), np.float32(levels[index]), weight, np.float32(0))
    return True
