"""`RandomAffine`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.drawing import add_action, uniform
from worker_cache._batching.fused.engine.kernels import applies, draws
from worker_cache._batching.fused.ops.operation import Operation, require
from worker_cache._batching.fused.ops.settings import bounds, mask_fill, v2_functions
from worker_cache._batching.fused.ops.warps import Sampling, center_argument, center_settings, warp_around_the_center


class Ranges(NamedTuple):
    """Angles are in degrees, and shifts in shares of the image."""

    least_angle: float
    most_angle: float
    most_shift_x: float
    most_shift_y: float
    least_scale: float
    most_scale: float
    least_shear_x: float
    most_shear_x: float
    least_shear_y: float = 0.0
    most_shear_y: float = 0.0


class Drawn(NamedTuple):
    angle: float
    shift_x: float
    shift_y: float
    scale: float
    shear_x: float
    shear_y: float


def read(step: Any) -> Operation:
    shift_x, shift_y = (0.0, 0.0) if step.translate is None else map(float, step.translate)
    scales = (1.0, 1.0) if step.scale is None else bounds(step, "scale")
    shears = [0.0, 0.0] if step.shear is None else list(map(float, step.shear))
    require(min(shift_x, shift_y) >= 0, step, "translate")
    require(scales[0] > 0, step, "scale")
    require(len(shears) in (2, 4) and shears[0] <= shears[1] and shears[-2] <= shears[-1], step, "shear")
    ranges = Ranges(*bounds(step, "degrees"), shift_x, shift_y, *scales, *shears)
    operation = Sampling.of(step).effect(apply, center_settings(step.center))
    return operation._replace(draw=draw, distribution=ranges, move=move)


@draws
def draw(step: Any, seed: Any, plan: Any) -> bool:
    ranges = machine.read(Ranges, step.distribution)
    angle = uniform(seed, 0, ranges.least_angle, ranges.most_angle)
    shift_x = np.rint(uniform(seed, 1, -1.0, 1.0) * ranges.most_shift_x * plan.width)
    shift_y = np.rint(uniform(seed, 2, -1.0, 1.0) * ranges.most_shift_y * plan.height)
    scale = uniform(seed, 3, ranges.least_scale, ranges.most_scale)
    shear_x = uniform(seed, 4, ranges.least_shear_x, ranges.most_shear_x)
    shear_y = uniform(seed, 5, ranges.least_shear_y, ranges.most_shear_y)
    add_action(plan, step, (angle, shift_x, shift_y, scale, shear_x, shear_y))
    return True


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    """The image is sheared across, then down, then turned with the clock, and scaled. The matrix undoes those."""
    angle, shift_x, shift_y, scale, shear_x, shear_y = machine.read(Drawn, drawn)
    cos, sin = math.cos(math.radians(angle)) / scale, math.sin(math.radians(angle)) / scale
    across, down = math.tan(math.radians(shear_x)), math.tan(math.radians(shear_y))
    yx, yy = down * cos - sin, down * sin + cos
    return warp_around_the_center(step, canvas, (cos + across * yx, sin + across * yy, yx, yy), shift_x, shift_y)


def move(annotation: Any, operation: Operation, drawn: list[float]) -> Any:
    angle, shift_x, shift_y, scale, shear_x, shear_y = drawn[: len(Drawn._fields)]
    options = {"center": center_argument(operation), "fill": mask_fill(operation)}
    return v2_functions().affine(annotation, angle, [shift_x, shift_y], scale, [shear_x, shear_y], **options)
