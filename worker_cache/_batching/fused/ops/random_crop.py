"""`RandomCrop`, with its padding."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused import structs
from worker_cache._batching.fused.ops.axes import compilable, crop, scrambled, up_to
from worker_cache._batching.fused.ops.settings import Geometric, lengths, require
from worker_cache._codec import pixels


def read(step: Any, operation: Geometric) -> Geometric:
    height, width = lengths(step.size)
    padding = lengths(step.padding or 0, least=0)
    if operation.is_v2 and len(padding) == 4:
        left, right, top, bottom = padding
    else:
        left, top, right, bottom = padding * (4 // len(padding))
    mode = structs.PADDING_MODES.index(step.padding_mode)
    # v1 would pad a second time, and so repeat the first padding's pixels.
    require(mode == structs.CONSTANT or not step.pad_if_needed)
    # v2 works with a table of fills by type, which it makes from the argument.
    (fill,) = step._fill.values() if operation.is_v2 and list(step._fill) == ["others"] else [step.fill]
    is_sequence = isinstance(fill, (list, tuple))
    return operation._replace(
        takes=(pixels.PIL,) if is_sequence and not operation.is_v2 else operation.takes,
        fill=tuple(map(float, fill)) if is_sequence else (float(fill or 0),),
        kind=structs.RANDOM_CROP,
        height=height,
        width=width,
        left=left,
        top=top,
        right=right,
        bottom=bottom,
        pad_if_needed=bool(step.pad_if_needed),
        mode=mode,
    )


@compilable
def draw(step: Any, seed: Any, rows: Any, columns: Any) -> bool:
    rows_fit = _random_crop(rows, step, scrambled(seed, 0), step.height, step.top, step.bottom)
    return rows_fit and _random_crop(columns, step, scrambled(seed, 1), step.width, step.left, step.right)


@compilable
def _random_crop(axis: Any, step: Any, seed: Any, length: int, before: int, after: int) -> bool:
    missing = length - (before + axis.length + after)
    if step.pad_if_needed and missing > 0:
        before, after = before + missing, after + missing
    spare = before + axis.length + after - length
    is_mirrored_twice = step.mode >= structs.REFLECT and max(before, after) >= axis.length
    axis.mode = step.mode
    crop(axis, up_to(seed, 0, spare) - before, length)
    return bool(spare >= 0 and not is_mirrored_twice)
