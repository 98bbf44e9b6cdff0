"""`CenterCrop`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.drawing import add_action
from worker_cache._batching.fused.engine.kernels import draws, helper
from worker_cache._batching.fused.ops import pad
from worker_cache._batching.fused.ops.operation import Operation
from worker_cache._batching.fused.ops.settings import lengths, v2_functions


class Size(NamedTuple):
    height: int
    width: int


def read(step: Any) -> Operation:
    return pad.taking_a_box(draw, Size(*lengths(step, "size")))._replace(move=move)


@helper
def _start(length: int, cropped: int) -> int:
    spare = length - cropped
    return int(np.rint(spare / 2)) if spare >= 0 else -(-spare // 2)


@draws
def draw(step: Any, seed: Any, plan: Any) -> bool:
    height, width = machine.read(Size, step.distribution)
    add_action(plan, step, (_start(plan.height, height), _start(plan.width, width), height, width))
    plan.height, plan.width = height, width
    return True


def move(annotation: Any, operation: Operation, drawn: list[float]) -> Any:
    return v2_functions().center_crop(annotation, list(operation.distribution))
