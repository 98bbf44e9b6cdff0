"""One kernel draws the actions of a batch, and the other does them, image by image."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.engine import machine, structs, windows
from worker_cache._batching.fused.engine.drawing import drawn_at, scrambled
from worker_cache._batching.fused.engine.kernels import NUMBER, SEED, helper, kernel
from worker_cache._batching.fused.engine.memory import prefetch

LONGEST_RESULT = 1 << 30
_PLAN_SIZE, _CANVAS_SIZE = structs.PLAN.itemsize, structs.CANVAS.itemsize
_PREFETCHED = 4096


@helper
def _is_sound(image: Any) -> Any:
    """Whether the image lies within its bytes, which a damaged record may deny. Dividing cannot overflow."""
    return min(image.height, image.width) > 0 and image.height <= image.size // image.channels // image.width


@kernel(NUMBER, NUMBER, NUMBER, NUMBER, SEED, NUMBER, NUMBER, NUMBER)
def draw(
    steps: int, step_count: int, images: int, count: int, seed: Any, first_place: int, actions: int, first_action: int
) -> int:
    """Returns `height * LONGEST_RESULT + width` of the results. 0 if those differ, or an image needs the real steps."""
    plan, size = machine.record_at(machine.on_the_stack(_PLAN_SIZE), structs.PLAN, 0), 0
    plan.actions, plan.action_count = actions, first_action
    for number in range(count):
        image = machine.record_at(images, structs.IMAGE, number)
        image.first_action, image.destination = plan.action_count, 0
        if not _is_sound(image):
            return 0
        plan.height, plan.width = image.height, image.width
        sample_seed = scrambled(seed, first_place + number)
        for row in range(step_count):
            step = machine.record_at(steps, structs.STEP, row)
            if not machine.call(step.draw, (step, scrambled(sample_seed, step.position), plan)):
                return 0
        own_size = plan.height * LONGEST_RESULT + plan.width
        if max(plan.height, plan.width) >= LONGEST_RESULT or (number and own_size != size):
            return 0
        size, image.action_count = own_size, plan.action_count - image.first_action
    return size


@helper
def _prefetch(image: Any) -> None:
    """A small image is read in less time than the processor takes to notice that it is being read."""
    prefetch(image.address, min(image.size, _PREFETCHED))


@helper
def _render_one(steps: int, image: Any, actions: int, canvas: Any) -> Any:
    windows.show(canvas, image.address, image.height, image.width, image.is_planar)
    canvas.depth = image.channels
    canvas.is_settled = canvas.is_written = False
    for number in range(image.first_action, image.first_action + image.action_count):
        step = machine.record_at(steps, structs.STEP, machine.record_at(actions, structs.ACTION, number).step)
        if not step.apply:  # a mask skips the steps that move no pixels
            continue
        if step.needs_tile and not windows.settle(canvas):
            return False
        if not machine.call(step.apply, (step, drawn_at(actions, number), canvas)):
            return False
    return windows.write_output(canvas)


@kernel(*[NUMBER] * 6)
def render(steps: int, images: int, count: int, actions: int, blank_canvas: int, plane: int) -> bool:
    """The images must have the sizes that were drawn for. `plane` is the number of pixels of a result."""
    own_canvas = machine.on_the_stack(_CANVAS_SIZE)
    machine.copy(own_canvas, blank_canvas, _CANVAS_SIZE)
    canvas = machine.record_at(own_canvas, structs.CANVAS, 0)
    output, is_done = canvas.output, True
    output.plane = plane
    for number in range(count):
        _prefetch(machine.record_at(images, structs.IMAGE, min(number + 1, count - 1)))
        image = machine.record_at(images, structs.IMAGE, number)
        output.address = image.destination or output.address
        is_done = is_done and _render_one(steps, image, actions, canvas)
        output.address += canvas.depth * plane * (4 if output.layout == structs.PLANAR_FLOATS else 1)
    for buffer in (canvas.tile, canvas.spare, canvas.between, canvas.scratch):
        machine.free(buffer.address)
    return is_done
