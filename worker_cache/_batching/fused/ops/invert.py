"""`RandomInvert`, which is solarizing from the first level on."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.ops import solarize
from worker_cache._batching.fused.ops.amounts import exactly
from worker_cache._batching.fused.ops.operation import Operation
from worker_cache._batching.fused.ops.random_apply import sometimes

EFFECT = exactly(solarize.EFFECT, 0)


def read(step: Any) -> Operation:
    return sometimes(step.p, EFFECT)
