"""Blends each pixel with its own grey."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.engine.kernels import applies
from worker_cache._batching.fused.engine.memory import plane_of
from worker_cache._batching.fused.ops.amounts import effect
from worker_cache._batching.fused.ops.blending import blend, factor_at, grey_of, grey_shares, rounding_of


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    factor, shares, rounding = factor_at(drawn), grey_shares(step), rounding_of(step)
    reds, greens, blues = plane_of(canvas, 0), plane_of(canvas, 1), plane_of(canvas, 2)
    for index in range(canvas.height * canvas.width if canvas.depth == 3 else 0):
        red, green, blue = reds[index], greens[index], blues[index]
        grey = grey_of(red, green, blue, shares)
        reds[index] = blend(red, grey, factor, rounding)
        greens[index] = blend(green, grey, factor, rounding)
        blues[index] = blend(blue, grey, factor, rounding)
    return True


EFFECT = effect(apply)
