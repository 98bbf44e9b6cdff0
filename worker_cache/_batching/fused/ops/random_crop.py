"""`RandomCrop`, with its padding."""

from __future__ import annotations

from typing import Any, NamedTuple

from worker_cache._batching.fused.engine import machine
from worker_cache._batching.fused.engine.drawing import add_action, scrambled, up_to
from worker_cache._batching.fused.engine.kernels import draws, helper
from worker_cache._batching.fused.ops import pad
from worker_cache._batching.fused.ops.operation import Operation, require
from worker_cache._batching.fused.ops.settings import is_v2, lengths, v2_functions


class Crop(NamedTuple):
    height: int
    width: int
    pads_if_needed: bool
    left: int
    top: int
    right: int
    bottom: int


def read(step: Any) -> Operation:
    height, width = lengths(step, "size")
    padding = pad.padding_of(step) if step.padding else pad.Padding(0, 0, 0, 0)
    if is_v2(step) and step.padding:
        left, right, top, bottom = lengths(step, "padding", least=0)
        padding = pad.Padding(left, top, right, bottom)
    # v1 would pad a second time, and so repeat the first padding's pixels.
    require(step.padding_mode == "constant" or not step.pad_if_needed, step, "padding_mode")
    return pad.with_padding(step, draw, Crop(height, width, bool(step.pad_if_needed), *padding))._replace(move=move)


@helper
def _padding(length: int, cropped: int, before: int, after: int, if_needed: bool) -> tuple[int, int]:
    missing = max(cropped - (before + length + after), 0) if if_needed else 0
    return before + missing, after + missing


@draws
def draw(step: Any, seed: Any, plan: Any) -> bool:
    """What is drawn is a `pad.Box`, followed by the `pad.Padding` in which that lies."""
    crop = machine.read(Crop, step.distribution)
    top, bottom = _padding(plan.height, crop.height, crop.top, crop.bottom, crop.pads_if_needed)
    left, right = _padding(plan.width, crop.width, crop.left, crop.right, crop.pads_if_needed)
    spare_rows, spare_columns = top + plan.height + bottom - crop.height, left + plan.width + right - crop.width
    if min(spare_rows, spare_columns) < 0 or pad.is_mirrored_twice(step, max(top, bottom), plan.height):
        return False
    if pad.is_mirrored_twice(step, max(left, right), plan.width):
        return False
    y, x = up_to(scrambled(seed, 0), 0, spare_rows), up_to(scrambled(seed, 1), 0, spare_columns)
    add_action(plan, step, (y - top, x - left, crop.height, crop.width, left, top, right, bottom))
    plan.height, plan.width = crop.height, crop.width
    return True


def move(annotation: Any, operation: Operation, drawn: list[float]) -> Any:
    box, padding = pad.Box(*map(int, drawn[:4])), pad.Padding(*map(int, drawn[4:]))
    if any(padding):
        annotation = pad.padded(annotation, operation, padding)
    # A crop that takes nothing away is left out, and so does not clamp the boxes.
    if v2_functions().get_size(annotation) == [box.height, box.width]:
        return annotation
    return v2_functions().crop(annotation, box.top + padding.top, box.left + padding.left, box.height, box.width)
