"""Normal noise for many pixels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from worker_cache._batching.fused.engine.drawing import scrambled
from worker_cache._batching.fused.engine.kernels import helper

_ONE, _MINUS_TWO, _STEP = np.float32(1), np.float32(-2), np.float32(2.0**-31)


@helper
def fill_with_noise(floats: Any, count: int, seed: Any, deviation: Any, mean: Any) -> None:
    """By Marsaglia's polar method, which makes two numbers of a point in the unit circle."""
    done = attempt = 0
    while done < count:
        bits = scrambled(seed, attempt)
        attempt += 1
        x, y = np.float32(np.int32(bits)) * _STEP, np.float32(np.int32(bits >> np.uint64(32))) * _STEP
        square = x * x + y * y
        if 0 < square < _ONE:
            stretch = math.sqrt(_MINUS_TWO * math.log(square) / square) * deviation
            floats[min(done + 1, count - 1)] = y * stretch + mean
            floats[done] = x * stretch + mean
            done += 2
