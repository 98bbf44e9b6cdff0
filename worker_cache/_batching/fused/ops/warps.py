"""What the steps share that turn, shear or shift an image."""

from __future__ import annotations

from typing import Any, NamedTuple

from worker_cache._batching.fused.engine import machine, nearest_warp, smooth_warp, structs
from worker_cache._batching.fused.engine.kernels import Kernel, helper
from worker_cache._batching.fused.ops.amounts import effect
from worker_cache._batching.fused.ops.operation import LEVELS, PILLOW, Fills, Operation, require
from worker_cache._batching.fused.ops.settings import fills_of, filters_of

_MATRIX_SIZE = structs.MATRIX.itemsize


class Sampling(NamedTuple):
    """How the new pixels are taken from the old ones."""

    filter: int
    fills: Fills

    @classmethod
    def of(cls, step: Any) -> Sampling:
        (filter,) = filters_of(step, step.interpolation)
        require(filter != structs.NEAREST_EXACT, step, "interpolation")
        return cls(filter, fills_of(step))

    def effect(self, apply: Kernel, settings: tuple[float, ...]) -> Operation:
        """The settings of every warp begin with its filter."""
        warp = nearest_warp.kernel() if self.filter == structs.NEAREST else smooth_warp.warp
        operation = effect(apply, settings=(self.filter, *settings), subroutine=warp, fills=self.fills, takes=LEVELS)
        if self.filter == structs.BICUBIC:
            return operation._replace(takes=(PILLOW,), narrowed_by="interpolation='bicubic'")
        return operation


class Center(NamedTuple):
    """The settings of a warp around a point. Unless that `is_given`, it is the middle of the image."""

    filter: int
    is_given: bool
    x: float
    y: float


def center_settings(center: Any) -> tuple[float, ...]:
    x, y = (0, 0) if center is None else map(float, center)
    return center is not None, x, y


def center_argument(operation: Operation) -> list[float] | None:
    _, is_given, *point = operation.settings
    return point if is_given else None


@helper
def warp_by(step: Any, canvas: Any, xx: float, xy: float, x: float, yx: float, yy: float, y: float) -> bool:
    """The numbers are those of `structs.MATRIX`."""
    matrix = machine.record_at(machine.on_the_stack(_MATRIX_SIZE), structs.MATRIX, 0)
    matrix.xx, matrix.xy, matrix.x, matrix.yx, matrix.yy, matrix.y = xx, xy, x, yx, yy, y
    return bool(machine.call(step.subroutine, (step, matrix, int(machine.doubles_at(step.settings)[0]), canvas)))


@helper
def warp_around_the_center(step: Any, canvas: Any, linear: tuple[float, ...], shift_x: float, shift_y: float) -> bool:
    """`linear` has `xx`, `xy`, `yx` and `yy`. The centre itself moves by the shift."""
    center, (xx, xy, yx, yy) = machine.read(Center, step.settings), linear
    center_x, center_y = (center.x, center.y) if center.is_given else (canvas.width / 2, canvas.height / 2)
    moved_x, moved_y = center_x + shift_x, center_y + shift_y
    x, y = center_x - (xx * moved_x + xy * moved_y), center_y - (yx * moved_x + yy * moved_y)
    return warp_by(step, canvas, xx, xy, x, yx, yy, y)
