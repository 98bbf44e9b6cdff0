"""`Pad`. It takes a box that reaches beyond the image, which is also what the crops do."""

from __future__ import annotations

from typing import Any, NamedTuple

from worker_cache._batching.fused.engine import machine, structs, windows
from worker_cache._batching.fused.engine.drawing import add_action
from worker_cache._batching.fused.engine.kernels import Kernel, applies, draws, helper
from worker_cache._batching.fused.ops.operation import (
    CROPPED_FLOATS,
    LEVELS,
    OVERSHOT_FLOATS,
    PILLOW,
    Operation,
    described,
    require,
)
from worker_cache._batching.fused.ops.settings import fills_of, is_v2, lengths, mask_fill, v2_functions


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Padding(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


def padding_of(step: Any) -> Padding:
    sides = lengths(step, "padding", least=0)
    require(len(sides) in (1, 2, 4), step, "padding")
    return Padding(*sides * (4 // len(sides)))


def taking_a_box(draw: Kernel, distribution: tuple[float, ...], mode: int = structs.CONSTANT) -> Operation:
    # Only a constant can be put around a resized image without that going through the tile.
    takes = (*LEVELS, OVERSHOT_FLOATS) if mode == structs.CONSTANT else LEVELS
    operation = Operation(draw, distribution, apply, (mode,), needs_tile=False, takes=takes)
    return operation._replace(leaves_floats=CROPPED_FLOATS, is_exact_on_masks=True)


def with_padding(step: Any, draw: Kernel, distribution: tuple[float, ...]) -> Operation:
    """For a step that has `fill` and `padding_mode`."""
    require(step.padding_mode in structs.PADDING_MODES, step, "padding_mode")
    mode = structs.PADDING_MODES.index(step.padding_mode)
    operation = taking_a_box(draw, distribution, mode)._replace(fills=fills_of(step))
    fills = step._fill.values() if is_v2(step) else [step.fill]
    has_a_sequence = any(isinstance(fill, (list, tuple)) for fill in fills)
    # The code for tensors refuses a sequence, unless it is v2's and pads with a constant.
    if has_a_sequence and not (is_v2(step) and mode == structs.CONSTANT):
        return operation._replace(takes=(PILLOW,), narrowed_by=described(step, "fill"))
    return operation


def read(step: Any) -> Operation:
    return with_padding(step, draw, padding_of(step))._replace(move=move)


@helper
def is_mirrored_twice(step: Any, padding: int, length: int) -> Any:
    """Pillow's images can be mirrored any number of times, but the code for tensors raises."""
    mode = machine.doubles_at(step.settings)[0]
    most = length - 1 if mode == structs.REFLECT else length
    return step.arithmetic != structs.PILLOW and mode >= structs.REFLECT and padding > most


@draws
def draw(step: Any, seed: Any, plan: Any) -> bool:
    left, top, right, bottom = machine.read(Padding, step.distribution)
    if is_mirrored_twice(step, max(top, bottom), plan.height) or is_mirrored_twice(step, max(left, right), plan.width):
        return False
    plan.height += top + bottom
    plan.width += left + right
    add_action(plan, step, (-top, -left, plan.height, plan.width))
    return True


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    top, left, height, width = machine.read(Box, drawn)
    return windows.crop_or_pad(canvas, step, top, left, height, width, int(machine.doubles_at(step.settings)[0]))


def padded(annotation: Any, operation: Operation, padding: Padding) -> Any:
    mode = structs.PADDING_MODES[int(operation.settings[0])]
    return v2_functions().pad(annotation, list(padding), mask_fill(operation), mode)


def move(annotation: Any, operation: Operation, drawn: list[float]) -> Any:
    return padded(annotation, operation, Padding(*map(int, operation.distribution)))
