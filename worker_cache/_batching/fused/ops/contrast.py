"""Blends the image with its mean grey."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.kernels import applies, helper
from worker_cache._batching.fused.ops.amounts import effect
from worker_cache._batching.fused.ops.blending import blend_with_a_level, factor_at, grey_of, grey_shares


@helper
def _mean_grey(step: Any, canvas: Any) -> float:
    width, area, shares, total = canvas.width, canvas.height * canvas.width, grey_shares(step), 0
    for row in range(canvas.pixels, canvas.pixels + area, width):
        red, green, blue = machine.bytes_at(row), machine.bytes_at(row + area), machine.bytes_at(row + 2 * area)
        of_the_row = np.uint32(0)
        if canvas.depth == 1:
            for x in range(width):
                of_the_row = np.uint32(of_the_row + red[x])
        else:
            for x in range(width):
                of_the_row = np.uint32(of_the_row + np.uint32(np.int32(grey_of(red[x], green[x], blue[x], shares))))
        total += int(of_the_row)
    return float(total / area)


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    mean = _mean_grey(step, canvas)
    if step.arithmetic == structs.PILLOW:
        mean = np.floor(mean + 0.5)
    blend_with_a_level(step, canvas, np.float32(mean), factor_at(drawn))
    return True


EFFECT = effect(apply)
