"""`RandomHorizontalFlip` and `RandomVerticalFlip`."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused import structs
from worker_cache._batching.fused.ops.axes import compilable, uniform
from worker_cache._batching.fused.ops.settings import Geometric


def read(step: Any, operation: Geometric) -> Geometric:
    is_vertical = type(step).__name__ == "RandomVerticalFlip"
    kind = structs.VERTICAL_FLIP if is_vertical else structs.HORIZONTAL_FLIP
    return operation._replace(kind=kind, probability=float(step.p))


@compilable
def draw(step: Any, seed: Any, rows: Any, columns: Any) -> bool:
    axis = rows if step.kind == structs.VERTICAL_FLIP else columns
    axis.is_flipped ^= uniform(seed, 0, 0.0, 1.0) < step.probability
    return True
