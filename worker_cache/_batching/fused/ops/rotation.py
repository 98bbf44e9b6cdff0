"""`RandomRotation`. The amount is the angle in degrees, against the clock."""

from __future__ import annotations

import math
from typing import Any

from worker_cache._batching.fused.engine.kernels import applies
from worker_cache._batching.fused.ops.amounts import amount_at, between
from worker_cache._batching.fused.ops.operation import Operation, require
from worker_cache._batching.fused.ops.settings import bounds, mask_fill, v2_functions
from worker_cache._batching.fused.ops.warps import Sampling, center_argument, center_settings, warp_around_the_center


def effect(sampling: Sampling, center: Any = None) -> Operation:
    return sampling.effect(apply, center_settings(center))


def read(step: Any) -> Operation:
    require(not step.expand, step, "expand")
    return between(effect(Sampling.of(step), step.center), *bounds(step, "degrees"))._replace(move=move)


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    angle = math.radians(amount_at(drawn))
    cos, sin = math.cos(angle), math.sin(angle)
    return warp_around_the_center(step, canvas, (cos, -sin, sin, cos), 0.0, 0.0)


def move(annotation: Any, operation: Operation, drawn: list[float]) -> Any:
    return v2_functions().rotate(annotation, drawn[0], center=center_argument(operation), fill=mask_fill(operation))
