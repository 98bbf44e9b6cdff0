"""`Resize`, to a size or by the shorter edge."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused import structs
from worker_cache._batching.fused.ops.axes import compilable, resize_both
from worker_cache._batching.fused.ops.settings import Geometric, lengths, require, with_filter


def read(step: Any, operation: Geometric) -> Geometric:
    operation = with_filter(step, operation)
    size = [0] if step.size is None else lengths(step.size)
    if len(size) == 2:
        require(step.max_size is None)
        return operation._replace(kind=structs.RESIZE, height=size[0], width=size[1])
    (shorter,) = size
    (longer,) = [0] if step.max_size is None else lengths(step.max_size, least=shorter + 1)
    return operation._replace(kind=structs.RESIZE_SHORTER_EDGE, shorter_edge=shorter, longer_edge=longer)


@compilable
def draw(step: Any, seed: Any, rows: Any, columns: Any) -> bool:
    height, width = step.height, step.width
    if step.kind == structs.RESIZE_SHORTER_EDGE:
        height, width = _size_by_edges(step, rows.length, columns.length)
    resize_both(step, seed, rows, columns, height, width)
    return True


@compilable
def _size_by_edges(step: Any, height: int, width: int) -> tuple[int, int]:
    shorter, longer = min(height, width), max(height, width)
    new_shorter = step.shorter_edge
    new_longer = int(new_shorter * longer / shorter)
    if not new_shorter:
        new_shorter, new_longer = int(step.longer_edge * shorter / longer), step.longer_edge
    elif 0 < step.longer_edge < new_longer:
        new_shorter, new_longer = int(step.longer_edge * new_shorter / new_longer), step.longer_edge
    return (new_longer, new_shorter) if width <= height else (new_shorter, new_longer)
