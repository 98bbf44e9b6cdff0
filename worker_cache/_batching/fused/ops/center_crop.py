"""`CenterCrop`."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused import structs
from worker_cache._batching.fused.ops.axes import compilable, crop
from worker_cache._batching.fused.ops.settings import Geometric, lengths


def read(step: Any, operation: Geometric) -> Geometric:
    height, width = lengths(step.size)
    return operation._replace(kind=structs.CENTER_CROP, height=height, width=width)


@compilable
def draw(step: Any, seed: Any, rows: Any, columns: Any) -> bool:
    _center_crop(rows, step.height)
    _center_crop(columns, step.width)
    return True


@compilable
def _center_crop(axis: Any, length: int) -> None:
    spare = axis.length - length
    crop(axis, int(np.rint(spare / 2)) if spare >= 0 else -(-spare // 2), length)
