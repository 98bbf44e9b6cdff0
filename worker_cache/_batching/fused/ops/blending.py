"""The arithmetic that the steps for colour share."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import structs
from worker_cache._batching.fused.engine.kernels import helper
from worker_cache._batching.fused.engine.memory import level_below, plane_of
from worker_cache._batching.fused.ops.amounts import amount_at

#: The shares of red, green and blue in grey, and what is added before the fraction is dropped.
_PILLOWS_GREY = tuple(np.float32(share / 65536) for share in (19595, 38470, 7471, 32768))
_GREY_OF_BYTES = tuple(map(np.float32, (0.2989, 0.587, 0.114, 0)))
_GREY_OF_FLOATS = (*_GREY_OF_BYTES[:3], np.float32(0.5))


#: A larger factor changes no result, and its products would not fit into 32 bits.
_LARGEST_FACTOR = 2.0**20


@helper
def factor_at(drawn: int) -> Any:
    return np.float32(min(amount_at(drawn), _LARGEST_FACTOR))


@helper
def rounding_of(step: Any) -> Any:
    """What to add before the fraction of a level is dropped. Floats keep theirs, so the nearest level is best."""
    return np.float32(0.5 if step.arithmetic == structs.FLOATS else 0.0)


@helper
def grey_shares(step: Any) -> Any:
    if step.arithmetic == structs.PILLOW:
        return _PILLOWS_GREY
    return _GREY_OF_FLOATS if step.arithmetic == structs.FLOATS else _GREY_OF_BYTES


@helper
def grey_of(red: Any, green: Any, blue: Any, shares: Any) -> Any:
    return np.trunc(red * shares[0] + green * shares[1] + blue * shares[2] + shares[3])


@helper
def blend(level: Any, other: Any, factor: Any, rounding: Any) -> Any:
    """A factor of 1 gives the level, and one of 0 the other."""
    return level_below(other + factor * (level - other) + rounding)


@helper
def blend_with_a_level(step: Any, canvas: Any, other: Any, factor: Any) -> None:
    levels, rounding = plane_of(canvas, 0), rounding_of(step)
    for index in range(canvas.depth * canvas.height * canvas.width):
        levels[index] = blend(levels[index], other, factor, rounding)
