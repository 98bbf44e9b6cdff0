"""`RandomPosterize`, which keeps the highest bits of each level."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine.kernels import applies
from worker_cache._batching.fused.engine.memory import plane_of
from worker_cache._batching.fused.ops.amounts import amount_at, effect, exactly
from worker_cache._batching.fused.ops.operation import Operation, require
from worker_cache._batching.fused.ops.random_apply import sometimes
from worker_cache._batching.fused.ops.settings import on_floats_only_in_v2


def read(step: Any) -> Operation:
    require(type(step.bits) is int and 1 <= step.bits <= 8, step, "bits")
    return on_floats_only_in_v2(step, sometimes(step.p, exactly(EFFECT, step.bits)))


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    levels, bits = plane_of(canvas, 0), min(max(int(amount_at(drawn)), 0), 8)
    kept = np.uint8(0xFF00 >> bits & 0xFF)
    for index in range(canvas.depth * canvas.height * canvas.width):
        levels[index] &= kept
    return True


EFFECT = effect(apply)
