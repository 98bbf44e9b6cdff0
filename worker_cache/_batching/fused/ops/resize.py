"""`Resize`, to a size or by the shorter edge."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from worker_cache._batching.fused.engine import machine, structs, windows
from worker_cache._batching.fused.engine.drawing import add_action
from worker_cache._batching.fused.engine.kernels import Kernel, applies, draws, helper
from worker_cache._batching.fused.engine.nearest_resize import pick_the_nearest
from worker_cache._batching.fused.engine.resampling import resample
from worker_cache._batching.fused.ops.operation import LEVELS, OVERSHOT_FLOATS, PILLOW, Operation, described, require
from worker_cache._batching.fused.ops.settings import filter_modes, filters_of, lengths, v2_functions

#: torch has other code for a result whose height and width add up to more than this.
_SMALL_FOR_TORCH = 128


class Size(NamedTuple):
    """Either the height and the width are set, or one or both of the edges. The others are 0."""

    filter: int
    height: int
    width: int
    shorter_edge: int
    longer_edge: int


class Drawn(NamedTuple):
    """The filter, the new size, and the box that is resized."""

    filter: int
    new_height: int
    new_width: int
    top: int
    left: int
    height: int
    width: int


@functools.cache
def _pillows_rounding() -> int:
    from PIL import Image

    # This image shows which axis the installed Pillow begins with.
    image, cubic = Image.frombytes("L", (2, 2), bytes([255, 0, 0, 0])), Image.Resampling.BICUBIC
    is_width_first = image.resize((3, 1), cubic) == image.resize((3, 2), cubic).resize((3, 1), cubic)
    return structs.WIDTH_FIRST if is_width_first else structs.CHEAPER_AXIS_FIRST


def resizing(step: Any, draw: Kernel, distribution: tuple[float, ...]) -> Operation:
    """For a step that has `interpolation`, and may have `antialias`."""
    # There is one rounding for each kind of arithmetic, in their order.
    roundings = (_pillows_rounding(), structs.AT_THE_END, structs.WIDTH_FIRST, structs.NEVER, structs.AT_THE_END)
    filters = filters_of(step, step.interpolation)
    is_nearest = [filter >= structs.NEAREST for filter in filters]
    require(len(set(is_nearest)) == 1, step, "interpolation")
    resizer = pick_the_nearest if all(is_nearest) else resample
    operation = Operation(draw, distribution, apply, roundings, resizer, needs_tile=False, takes=LEVELS)
    if structs.BICUBIC in filters:
        operation = operation._replace(leaves_floats=OVERSHOT_FLOATS)
    # Pillow always antialiases. timm's step has no such setting, and leaves it on.
    if getattr(step, "antialias", True) is True or all(is_nearest):
        return operation
    return operation._replace(takes=(PILLOW,), narrowed_by=described(step, "antialias"))


def read(step: Any) -> Operation:
    (filter,) = filters_of(step, step.interpolation)
    given = [0] if step.size is None else lengths(step, "size")
    if len(given) == 2:
        require(step.max_size is None, step, "max_size")
        size = Size(filter, given[0], given[1], 0, 0)
    else:
        (shorter,) = given
        (longer,) = [0] if step.max_size is None else lengths(step, "max_size", least=shorter + 1)
        size = Size(filter, 0, 0, shorter, longer)
    # Some releases of torchvision pass this one filter on to masks, and some do not.
    return resizing(step, draw, size)._replace(move=move, is_exact_on_masks=filter != structs.NEAREST_EXACT)


@helper
def _size_by_edges(size: Size, height: int, width: int) -> tuple[int, int]:
    shorter, longer = min(height, width), max(height, width)
    new_shorter = size.shorter_edge
    new_longer = int(new_shorter * longer / shorter)
    if not new_shorter:
        new_shorter, new_longer = int(size.longer_edge * shorter / longer), size.longer_edge
    elif 0 < size.longer_edge < new_longer:
        new_shorter, new_longer = int(size.longer_edge * new_shorter / new_longer), size.longer_edge
    return (new_longer, new_shorter) if width <= height else (new_shorter, new_longer)


@draws
def draw(step: Any, seed: Any, plan: Any) -> bool:
    size = machine.read(Size, step.distribution)
    height, width = (size.height, size.width) if size.height else _size_by_edges(size, plan.height, plan.width)
    add_action(plan, step, (size.filter, height, width, 0, 0, plan.height, plan.width))
    plan.height, plan.width = height, width
    return bool(min(height, width) > 0)


@helper
def _as_the_library_has_it(filter: int, arithmetic: int, height_and_width: int) -> int:
    if arithmetic == structs.MASK:
        return structs.NEAREST
    if filter >= structs.NEAREST and arithmetic == structs.PILLOW:
        return structs.PILLOWS_NEAREST
    is_large = height_and_width > _SMALL_FOR_TORCH
    return structs.LARGE_NEAREST_EXACT if filter == structs.NEAREST_EXACT and is_large else filter


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    filter, new_height, new_width, top, left, height, width = machine.read(Drawn, drawn)
    rows, columns = canvas.rows, canvas.columns
    filter = _as_the_library_has_it(filter, step.arithmetic, new_height + new_width)
    windows.crop(canvas, top, left, height, width)
    # The nearest pixel is not the same from the other side, so a flip cannot wait.
    if filter >= structs.NEAREST and (rows.is_flipped or columns.is_flipped) and not windows.settle(canvas):
        return False
    if not windows.make_the_window_the_box(canvas):
        return False
    rows.filter = columns.filter = filter
    rows.resized = rows.length = new_height
    columns.resized = columns.length = new_width
    canvas.resample, canvas.rounding = step.subroutine, machine.doubles_at(step.settings)[step.arithmetic]
    canvas.is_settled = False
    return True


def move(annotation: Any, operation: Operation, drawn: list[float]) -> Any:
    filter, height, width = map(int, drawn[:3])
    modes = filter_modes()
    interpolation = modes.NEAREST_EXACT if filter == structs.NEAREST_EXACT else modes.NEAREST
    return v2_functions().resize(annotation, [height, width], interpolation=interpolation)
