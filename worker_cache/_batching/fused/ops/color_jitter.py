"""`ColorJitter`, which does its parts in a random order."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.ops import brightness, contrast, hue, saturation
from worker_cache._batching.fused.ops.amounts import between
from worker_cache._batching.fused.ops.operation import Operation, require
from worker_cache._batching.fused.ops.random_choice import some_of
from worker_cache._batching.fused.ops.settings import bounds

_FACTORS = {"brightness": brightness.EFFECT, "contrast": contrast.EFFECT, "saturation": saturation.EFFECT}


def read(step: Any) -> Operation:
    options = [option for option in _FACTORS if getattr(step, option) is not None]
    parts = [between(_FACTORS[option], *bounds(step, option, least=0)) for option in options]
    if step.hue is not None:
        low, high = bounds(step, "hue", least=-0.5)
        require(high <= 0.5, step, "hue")
        parts.append(between(hue.EFFECT, low, high))
    return some_of(parts, times=len(parts), are_distinct=True)
