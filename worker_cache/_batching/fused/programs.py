"""Turns operations into the tables that the kernels run, and runs those."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from worker_cache._batching.fused.engine import structs
from worker_cache._batching.fused.engine.batches import LONGEST_RESULT, draw, render
from worker_cache._batching.fused.engine.flushing import flush
from worker_cache._batching.fused.engine.kernels import Kernel
from worker_cache._batching.fused.engine.locating import locate
from worker_cache._batching.fused.engine.nearest_resize import pick_the_nearest
from worker_cache._batching.fused.engine.structs import Table
from worker_cache._batching.fused.engine.writing import write
from worker_cache._batching.fused.levels import Levels
from worker_cache._batching.fused.ops.operation import Operation
from worker_cache._codec.arrays import Allocate, allocated

_MOST_CHANNELS = 3


class EntryPoints(NamedTuple):
    locate: Callable[..., int]
    draw: Callable[..., int]
    render: Callable[..., int]


def _callable(kernel: Kernel, prototype: Callable[..., Any]) -> Any:
    return prototype(ctypes.c_uint64, *[ctypes.c_uint64] * len(kernel.parameters))(kernel.address)


@functools.cache
def entry_points() -> EntryPoints:
    """Rendering releases the GIL. The others are too brief to be worth handing it to another thread."""
    keeping, releasing = ctypes.PYFUNCTYPE, ctypes.CFUNCTYPE
    return EntryPoints(_callable(locate, keeping), _callable(draw, keeping), _callable(render, releasing))


def _address(kernel: Kernel | None) -> int:
    return 0 if kernel is None else kernel.address


def compile_kernels(operations: Iterable[Operation]) -> None:
    parts = [part for operation in operations for part in operation.with_all_parts()]
    own = [kernel for part in parts for kernel in (part.draw, part.apply, part.subroutine)]
    for kernel in (locate, draw, render, flush, write, *own):
        _address(kernel)


class Placed(NamedTuple):
    """An operation, the place in its pipeline of the step that it belongs to, and what the image is by then."""

    operation: Operation
    position: int
    levels: Levels


class Batch(NamedTuple):
    """A run of images that are drawn from one seed, and rendered into one array."""

    size: int
    seed: int
    #: That of its first image, if the others of its batch are made apart from it.
    first_place: int = 0


class DrawnBatch(NamedTuple):
    """What is to be done to each image of some batches, and the size that they all have afterwards."""

    images: Table
    actions: Table
    batches: Sequence[Batch]
    height: int
    width: int


class Program:
    """It holds addresses, and so is good only for this process and its forks."""

    def __init__(self, placed: Sequence[Placed], result: Levels) -> None:
        #: What each row of the table was made from. The pipeline's own steps come first, and then their parts.
        self._rows = list(placed)
        first_parts = []
        for row in self._rows:  # which grows meanwhile, until the parts have no parts
            first_parts.append(len(self._rows))
            self._rows += [row._replace(operation=part) for part in row.operation.parts]
        self._step_count, self._most_actions = len(placed), sum(each.operation.most_actions() for each in placed)
        self._steps = np.zeros(len(self._rows), structs.STEP)
        #: The tables hold only addresses, so this keeps the memory alive.
        self._memory: list[Table] = []
        for number, (row, first_part) in enumerate(zip(self._rows, first_parts, strict=True)):
            self._fill_in(number, row, first_part)
        self._depth, self._dtype = result.channels, np.dtype(np.uint8 if result.are_bytes else np.float32)
        self._canvas = np.zeros(1, structs.CANVAS)
        self._canvas["flush"], self._canvas["write"] = flush.address, write.address
        self._canvas["output"]["layout"] = structs.PLANAR_BYTES if result.are_bytes else structs.PLANAR_FLOATS
        self._canvas["output"]["channels"] = self._channels(result, np.zeros(1))
        self._steps_address, self._canvas_address = self._steps.ctypes.data, self._canvas.ctypes.data

    def _fill_in(self, number: int, row: Placed, first_part: int) -> None:
        step, operation, levels = self._steps[number], row.operation, row.levels
        is_skipped = levels.is_a_mask and operation.move is None
        fill = None if is_skipped else levels.fill_of(operation)
        step["number"], step["position"] = number, row.position
        step["draw"], step["distribution"] = operation.draw.address, self._kept(np.array(operation.distribution, float))
        step["apply"], step["settings"] = _address(operation.apply), self._kept(np.array(operation.settings, float))
        step["subroutine"], step["needs_tile"] = _address(operation.subroutine), operation.needs_tile
        step["parts"], step["part_count"] = self._steps[first_part:].ctypes.data, len(operation.parts)
        step["arithmetic"], step["has_fill"] = levels.arithmetic(is_v2=operation.is_v2), fill is not None
        step["channels"] = self._channels(levels, levels.levels_of(fill))
        if is_skipped:
            step["apply"] = 0
        elif levels.is_a_mask:
            step["subroutine"] = pick_the_nearest.address

    def _channels(self, levels: Levels, fill: Table) -> int:
        channels = np.zeros(_MOST_CHANNELS, structs.CHANNEL)
        channels["scale"], channels["shift"], channels["fill"] = levels.scale, levels.shift, fill
        return self._kept(channels)

    def _kept(self, table: Table) -> int:
        self._memory.append(table)
        return table.ctypes.data

    def draw(self, images: Table, batches: Sequence[Batch]) -> DrawnBatch | None:
        """None if the results would differ in size, or an image has to go through the real steps."""
        actions = np.empty(len(images) * self._most_actions, structs.ACTION)
        steps = self._steps_address, self._step_count
        images_address, actions_address = images.ctypes.data, actions.ctypes.data
        sizes, start = set(), 0
        for count, seed, first_place in batches:
            own_images = images_address + start * structs.IMAGE.itemsize
            own_actions = actions_address, start * self._most_actions
            sizes.add(entry_points().draw(*steps, own_images, count, seed, first_place, *own_actions))
            start += count
        size = sizes.pop()
        return DrawnBatch(images, actions, batches, *divmod(size, LONGEST_RESULT)) if size and not sizes else None

    def render(self, drawn: DrawnBatch, allocate: Allocate) -> list[Table] | None:
        """The results of each batch, channels first. None if an image has to go through the real steps after all.

        All are rendered in one call, because for small images handing the GIL back and forth costs as much as that.
        """
        images, actions, batches, height, width = drawn
        results, destinations, start = [], images["destination"], 0
        for batch in batches:
            shape = batch.size, self._depth, height, width
            memory = allocated(math.prod(shape) * self._dtype.itemsize, allocate)
            results.append(np.ndarray(shape, self._dtype, memory))
            destinations[start] = memory.ctypes.data
            start += batch.size
        work = self._steps_address, images.ctypes.data, len(images), actions.ctypes.data, self._canvas_address
        return results if entry_points().render(*work, height * width) else None

    def actions_by_image(self, drawn: DrawnBatch) -> Iterator[list[tuple[Placed, list[float]]]]:
        """Each action is the step that has drawn it, and the numbers."""
        for first, count in drawn.images[["first_action", "action_count"]].tolist():
            own = drawn.actions[first : first + count]
            steps, numbers = own["step"].tolist(), own["drawn"].tolist()
            yield list(zip(map(self._rows.__getitem__, steps), numbers, strict=True))
