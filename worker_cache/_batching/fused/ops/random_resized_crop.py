"""`RandomResizedCrop`, and timm's `RandomResizedCropAndInterpolation`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from worker_cache._batching.fused import structs
from worker_cache._batching.fused.ops.axes import compilable, crop, resize_both, uniform, up_to
from worker_cache._batching.fused.ops.settings import LONGEST_EDGE, Geometric, lengths, require, with_filter

_TRIES_FOR_A_BOX = 10


def read(step: Any, operation: Geometric) -> Geometric:
    height, width = lengths(step.size)
    least_area, most_area = map(float, step.scale)
    least_ratio, most_ratio = map(float, step.ratio)
    # v2 draws from the logarithms that it took of the argument, whatever has been set since.
    require(not operation.is_v2 or np.allclose(step._log_ratio.exp().tolist(), (least_ratio, most_ratio)))
    require(0 <= least_area <= most_area < LONGEST_EDGE and 0 < least_ratio <= most_ratio < LONGEST_EDGE)
    return with_filter(step, operation)._replace(
        kind=structs.RANDOM_RESIZED_CROP,
        height=height,
        width=width,
        least_area=least_area,
        most_area=most_area,
        least_ratio=least_ratio,
        most_ratio=most_ratio,
    )


@compilable
def draw(step: Any, seed: Any, rows: Any, columns: Any) -> bool:
    top, left, height, width = _random_box(step, seed, rows.length, columns.length)
    crop(rows, top, height)
    crop(columns, left, width)
    resize_both(step, seed, rows, columns, step.height, step.width)
    return True


@compilable
def _random_box(step: Any, seed: Any, height: int, width: int) -> tuple[int, int, int, int]:
    """Top, left, height and width."""
    for attempt in range(_TRIES_FOR_A_BOX):
        area = height * width * uniform(seed, 3 + 2 * attempt, step.least_area, step.most_area)
        ratio = math.exp(uniform(seed, 4 + 2 * attempt, math.log(step.least_ratio), math.log(step.most_ratio)))
        box_width = int(np.rint(math.sqrt(area * ratio)))
        box_height = int(np.rint(math.sqrt(area / ratio)))
        if 0 < box_width <= width and 0 < box_height <= height:
            return up_to(seed, 1, height - box_height), up_to(seed, 2, width - box_width), box_height, box_width
    box_height, box_width = height, width
    if width / height < step.least_ratio:
        box_height = int(np.rint(width / step.least_ratio))
    elif width / height > step.most_ratio:
        box_width = int(np.rint(height * step.most_ratio))
    return (height - box_height) // 2, (width - box_width) // 2, box_height, box_width
