"""`RandomResizedCrop`, and timm's `RandomResizedCropAndInterpolation`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.drawing import add_action, uniform, up_to
from worker_cache._batching.fused.engine.kernels import draws, helper
from worker_cache._batching.fused.ops import resize
from worker_cache._batching.fused.ops.operation import Operation, require
from worker_cache._batching.fused.ops.settings import bounds, filters_of, is_v2, lengths, v2_functions

_TRIES_FOR_A_BOX = 10


class Boxes(NamedTuple):
    height: int
    width: int
    least_area: float
    most_area: float
    least_ratio: float
    most_ratio: float
    #: timm may pick one of two for each sample.
    first_filter: int
    second_filter: int


def read(step: Any) -> Operation:
    height, width = lengths(step, "size")
    ratios, filters = bounds(step, "ratio", least=0), sorted(filters_of(step, step.interpolation))
    # v2 draws from the logarithms that it took of the argument, whatever has been set since.
    require(ratios[0] > 0 and (not is_v2(step) or np.allclose(step._log_ratio.exp().tolist(), ratios)), step, "ratio")
    require(len(filters) <= 2, step, "interpolation")
    boxes = Boxes(height, width, *bounds(step, "scale", least=0), *ratios, filters[0], filters[-1])
    return resize.resizing(step, draw, boxes)._replace(move=move, is_exact_on_masks=True)


@helper
def _random_box(boxes: Boxes, seed: Any, height: int, width: int) -> tuple[int, int, int, int]:
    """Top, left, height and width."""
    for attempt in range(_TRIES_FOR_A_BOX):
        area = height * width * uniform(seed, 3 + 2 * attempt, boxes.least_area, boxes.most_area)
        ratio = math.exp(uniform(seed, 4 + 2 * attempt, math.log(boxes.least_ratio), math.log(boxes.most_ratio)))
        box_width = int(np.rint(math.sqrt(area * ratio)))
        box_height = int(np.rint(math.sqrt(area / ratio)))
        if 0 < box_width <= width and 0 < box_height <= height:
            return up_to(seed, 1, height - box_height), up_to(seed, 2, width - box_width), box_height, box_width
    box_height, box_width = height, width
    if width / height < boxes.least_ratio:
        box_height = int(np.rint(width / boxes.least_ratio))
    elif width / height > boxes.most_ratio:
        box_width = int(np.rint(height * boxes.most_ratio))
    return (height - box_height) // 2, (width - box_width) // 2, box_height, box_width


@draws
def draw(step: Any, seed: Any, plan: Any) -> bool:
    boxes = machine.read(Boxes, step.distribution)
    top, left, height, width = _random_box(boxes, seed, plan.height, plan.width)
    filter = boxes.second_filter if up_to(seed, 0, 1) else boxes.first_filter
    add_action(plan, step, (filter, boxes.height, boxes.width, top, left, height, width))
    plan.height, plan.width = boxes.height, boxes.width
    return min(height, width) > 0


def move(annotation: Any, operation: Operation, drawn: list[float]) -> Any:
    _, new_height, new_width, *box = map(int, drawn[: len(resize.Drawn._fields)])
    return v2_functions().resized_crop(annotation, *box, size=[new_height, new_width])
