"""What the steps draw with.

A draw depends only on the seed, the sample's place in its batch and the step's place in its pipeline. So it is the
same whether the sample is made alone or with others, and in whichever process.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.kernels import helper

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_ACTION_SIZE, _DRAWN_AT = structs.ACTION.itemsize, structs.ACTION["step"].itemsize


@helper
def scrambled(seed: Any, number: int) -> Any:
    """Output `number` of the generator SplitMix64."""
    bits = seed + np.uint64(number + 1) * _GOLDEN_RATIO
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper
def uniform(seed: Any, number: int, low: float, high: float) -> float:
    share = (scrambled(seed, number) >> np.uint64(11)) * 2.0**-53
    return float(low + share * (high - low))


@helper
def happens(seed: Any, number: int, probability: float) -> bool:
    return uniform(seed, number, 0.0, 1.0) < probability


@helper
def up_to(seed: Any, number: int, highest: int) -> int:
    return int(uniform(seed, number, 0.0, highest + 1.0))


def _layers(count: int, widest: float, area: float) -> Any:
    """The half widths of a stack of equal rectangles that covers the bell curve. The lowest stands for the tail too."""
    widths = [area / math.exp(-widest * widest / 2), widest]
    while len(widths) < count:
        widths.append(math.sqrt(-2 * math.log(area / widths[-1] + math.exp(-(widths[-1] ** 2) / 2))))
    return np.array([*widths, 0.0])


_TAIL = 3.6541528853610088
_LAYERS = _layers(256, _TAIL, 0.00492867323399)


@helper
def _beyond_the_layers(seed: Any) -> float:
    attempt = 0
    while True:
        extra = -math.log(1 - uniform(seed, attempt, 0.0, 1.0)) / _TAIL
        if -2 * math.log(1 - uniform(seed, attempt + 1, 0.0, 1.0)) > extra * extra:
            return _TAIL + extra
        attempt += 2


@helper
def normal(seed: Any, number: int) -> float:
    """By the ziggurat of Marsaglia and Tsang, which nearly always takes one look into a table."""
    bits = scrambled(seed, number)
    while True:
        layer = bits & np.uint64(255)
        outer, inner = _LAYERS[layer], _LAYERS[layer + np.uint64(1)]
        x = float(np.int64(bits) * 2.0**-63 * outer)
        if abs(x) < inner:
            return x
        if not layer:
            return math.copysign(_beyond_the_layers(bits), x)
        if uniform(bits, 0, math.exp(-outer * outer / 2), math.exp(-inner * inner / 2)) < math.exp(-x * x / 2):
            return x
        bits = scrambled(bits, 1)


@helper
def drawn_at(actions: int, number: int) -> int:
    return actions + number * _ACTION_SIZE + _DRAWN_AT


@helper
def add_action(plan: Any, step: Any, drawn: Any) -> None:
    """Have the step's `apply` called with these numbers."""
    machine.record_at(plan.actions, structs.ACTION, plan.action_count).step = step.number
    machine.write(drawn_at(plan.actions, plan.action_count), drawn)
    plan.action_count += 1


@helper
def draw_part(step: Any, number: int, seed: Any, plan: Any) -> Any:
    part = machine.record_at(step.parts, structs.STEP, number)
    return machine.call(part.draw, (part, seed, plan))
