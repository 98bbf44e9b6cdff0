"""How far apart two outputs of a model are. Another batch size changes their rounding, through all of its layers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from worker_cache._codec import arrays
from worker_cache._codec.compare import unequal_leaves

#: Outputs farther apart than this differ by more than rounding, whatever their precision.
MOST = 0.03
#: The error that is always put down to rounding, for values that fit each of these types.
_FLOORS = {torch.bfloat16: 1.5e-2, torch.float16: 2e-3}


def distance(first: Any, second: Any, *, above_floor: bool = False) -> float:
    """The largest relative error of a field, by its norm. Infinite if anything differs other than arrays of floats.

    With `above_floor`, errors that the field's precision explains count as none.
    """
    largest = 0.0
    for _, a, b in unequal_leaves(first, second):
        if type(a) is not type(b) or not _is_floats(a) or (a.dtype, a.shape) != (b.dtype, b.shape):
            return math.inf
        a, b = (torch.as_tensor(each).detach().double() for each in (a, b))
        error = float((a - b).norm() / a.norm())
        if not (above_floor and error <= _floor(a)):
            largest = max(largest, math.inf if math.isnan(error) else error)
    return largest


def magnitude(sample: Any) -> float:
    """The sum of the absolute values of the sample's arrays."""
    if isinstance(sample, (list, tuple, dict)):
        return sum(map(magnitude, sample.values() if isinstance(sample, dict) else sample))
    is_numbers = arrays.is_plain(sample) or _is_floats(sample)
    return (
        float(abs(sample.detach().float() if isinstance(sample, torch.Tensor) else sample).sum()) if is_numbers else 0.0
    )


def _is_floats(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point()
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype in (np.float16, np.float32, np.float64)


def _floor(values: torch.Tensor) -> float:
    """The values tell their precision, because a model's output is often converted to float32."""
    return next((floor for dtype, floor in _FLOORS.items() if torch.equal(values.to(dtype).double(), values)), 0.0)
