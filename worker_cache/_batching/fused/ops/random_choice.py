"""`RandomChoice`, and whatever else picks some of its steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.drawing import draw_part, scrambled, uniform
from worker_cache._batching.fused.engine.kernels import draws, helper
from worker_cache._batching.fused.ops.operation import ANYTHING, Operation, UnknownOption

#: Those that have been picked are the bits of one number.
_MOST_DISTINCT = 63


class Picks(NamedTuple):
    """A weight for each part follows these numbers."""

    times: int
    are_distinct: bool


_WEIGHTS_AT = 8 * len(Picks._fields)


def some_of(
    parts: Sequence[Operation], weights: Sequence[float] | None = None, *, times: int = 1, are_distinct: bool = False
) -> Operation:
    shares = [1.0] * len(parts) if weights is None else list(map(float, weights))
    is_sound = len(shares) == len(parts) and all(0 <= share < math.inf for share in shares)
    enough = times if are_distinct else min(times, 1)
    if not is_sound or not 0 <= enough <= sum(map(bool, shares)) or (are_distinct and len(parts) > _MOST_DISTINCT):
        raise UnknownOption(f"{times} picks by the weights {shares}")
    distribution = (*Picks(times, are_distinct), *shares)
    return Operation(draw, distribution, parts=tuple(parts), repeats=1 if are_distinct else times, takes=ANYTHING)


def read(step: Any, read_part: Callable[[Any], Operation]) -> Operation:
    return some_of(list(map(read_part, step.transforms)), step.p)


@helper
def _pick(weights: Any, count: int, taken: int, share: float) -> int:
    total = 0.0
    for number in range(count):
        total += 0.0 if taken and taken >> number & 1 else weights[number]
    left, picked = share * total, 0
    for number in range(count):
        if left >= 0 and weights[number] > 0 and not (taken and taken >> number & 1):
            left, picked = left - weights[number], number
    return picked


@draws
def draw(step: Any, seed: Any, plan: Any) -> bool:
    picks, weights = machine.read(Picks, step.distribution), machine.doubles_at(step.distribution + _WEIGHTS_AT)
    taken = 0
    for turn in range(picks.times):
        number = _pick(weights, step.part_count, taken, uniform(seed, 2 * turn, 0.0, 1.0))
        if picks.are_distinct:
            taken |= 1 << number
        if not draw_part(step, number, scrambled(seed, 2 * turn + 1), plan):
            return False
    return True
