"""`RandomApply`, and whatever else does some steps in order, or none of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.drawing import draw_part, happens, scrambled
from worker_cache._batching.fused.engine.kernels import draws
from worker_cache._batching.fused.ops.operation import ANYTHING, Operation


def sometimes(probability: float, *parts: Operation) -> Operation:
    return Operation(draw, (float(probability),), parts=parts, takes=ANYTHING)


def in_order(*parts: Operation) -> Operation:
    return sometimes(1, *parts)


def read(step: Any, read_part: Callable[[Any], Operation]) -> Operation:
    return sometimes(step.p, *map(read_part, step.transforms))


def read_identity(step: Any) -> Operation:
    return in_order()


@draws
def draw(step: Any, seed: Any, plan: Any) -> bool:
    if happens(seed, 0, machine.doubles_at(step.distribution)[0]):
        for number in range(step.part_count):
            if not draw_part(step, number, scrambled(seed, 1 + number), plan):
                return False
    return True
