"""Blends the image with black."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine.kernels import applies
from worker_cache._batching.fused.ops.amounts import effect
from worker_cache._batching.fused.ops.blending import blend_with_a_level, factor_at


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    blend_with_a_level(step, canvas, np.float32(0), factor_at(drawn))
    return True


EFFECT = effect(apply)
