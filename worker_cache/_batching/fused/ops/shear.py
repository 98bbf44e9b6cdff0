"""The shear of a policy, around the top left corner. The amount is how far back each row or column goes."""

from __future__ import annotations

from typing import Any, NamedTuple

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.kernels import applies
from worker_cache._batching.fused.ops.amounts import amount_at
from worker_cache._batching.fused.ops.operation import Operation
from worker_cache._batching.fused.ops.warps import Sampling, warp_by


class Settings(NamedTuple):
    filter: int
    is_vertical: bool


def effect(sampling: Sampling, *, is_vertical: bool) -> Operation:
    return sampling.effect(apply, (is_vertical,))


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    amount = amount_at(drawn)
    across, down = (0.0, amount) if machine.read(Settings, step.settings).is_vertical else (amount, 0.0)
    return warp_by(step, canvas, 1.0, across, 0.0, down, 1.0, 0.0)
