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


@helper
def normal(seed: Any) -> float:
    """By the method of Box and Muller."""
    radius = math.sqrt(-2 * math.log(1 - uniform(seed, 0, 0.0, 1.0)))
    return radius * math.cos(uniform(seed, 1, 0.0, 2 * math.pi))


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
