"""The inner loop of resizing and blurring."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.kernels import helper

_LANES = 32


@helper
def add_up(values: Any, step: int, weights: Any, taps: int, totals: Any, count: int) -> None:
    """Set each of `count` totals to the weighted sum of `taps` values, which lie `step` apart from its own index on."""
    if count < _LANES:
        for index in range(count):
            total = np.float32(0)
            for tap in range(taps):
                total += values[index + tap * step] * weights[tap]
            totals[index] = total
        return
    for start in range(0, count, _LANES):
        # The last vector overlaps the one before it, so that nothing is read past the end.
        index = min(start, count - _LANES)
        vector = machine.zeros32()
        for tap in range(taps):
            vector = machine.add_weighted(vector, values, index + tap * step, weights[tap])
        machine.store(totals, index, vector)
