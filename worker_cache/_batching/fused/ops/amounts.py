"""The distributions of a step that has one number to draw: its *amount*, such as a factor, a threshold or an angle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.drawing import add_action, uniform, up_to
from worker_cache._batching.fused.engine.kernels import Kernel, draws, helper
from worker_cache._batching.fused.ops.operation import Operation


@helper
def amount_at(drawn: int) -> Any:
    return machine.doubles_at(drawn)[0]


def effect(apply: Kernel, **more: Any) -> Operation:
    """An operation that takes an amount. Until it is given a distribution, that is 0."""
    return exactly(Operation(draw_uniformly, apply=apply, **more), 0)


def exactly(operation: Operation, amount: float) -> Operation:
    return between(operation, amount, amount)


def between(operation: Operation, low: float, high: float) -> Operation:
    return operation._replace(draw=draw_uniformly, distribution=(float(low), float(high)))


def any_of(operation: Operation, amounts: Sequence[float]) -> Operation:
    return operation._replace(draw=draw_from_a_table, distribution=(len(amounts), *amounts))


@draws
def draw_uniformly(step: Any, seed: Any, plan: Any) -> bool:
    bounds = machine.doubles_at(step.distribution)
    add_action(plan, step, (uniform(seed, 0, bounds[0], bounds[1]),))
    return True


@draws
def draw_from_a_table(step: Any, seed: Any, plan: Any) -> bool:
    table = machine.doubles_at(step.distribution)
    add_action(plan, step, (table[1 + up_to(seed, 0, int(table[0]) - 1)],))
    return True
