"""`RandomHorizontalFlip` and `RandomVerticalFlip`."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.drawing import add_action, happens
from worker_cache._batching.fused.engine.kernels import applies, draws
from worker_cache._batching.fused.ops.operation import NOT_ERASED, Operation
from worker_cache._batching.fused.ops.settings import v2_functions


def read(step: Any) -> Operation:
    is_vertical = type(step).__name__ == "RandomVerticalFlip"
    return Operation(
        draw,
        (float(step.p),),
        apply,
        (is_vertical,),
        needs_tile=False,
        takes=NOT_ERASED,
        move=move,
        is_exact_on_masks=True,
    )


@draws
def draw(step: Any, seed: Any, plan: Any) -> bool:
    if happens(seed, 0, machine.doubles_at(step.distribution)[0]):
        add_action(plan, step, ())
    return True


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    axis = canvas.rows if machine.doubles_at(step.settings)[0] else canvas.columns
    axis.is_flipped ^= 1
    canvas.is_settled = False
    return True


def move(annotation: Any, operation: Operation, drawn: list[float]) -> Any:
    (is_vertical,) = operation.settings
    return (v2_functions().vertical_flip if is_vertical else v2_functions().horizontal_flip)(annotation)
