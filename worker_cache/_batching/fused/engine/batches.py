"""The two kernels that Python calls: one draws the actions of a batch, and the other does them, image by image."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.engine import machine, structs, windows
from worker_cache._batching.fused.engine.drawing import drawn_at, scrambled
from worker_cache._batching.fused.engine.kernels import NUMBER, SEED, helper, kernel


@helper
def _is_sound(image: Any) -> Any:
    """Whether the image lies within its bytes, which a damaged record may deny. Dividing cannot overflow."""
    return min(image.height, image.width) > 0 and image.height <= image.size // image.channels // image.width


@kernel(NUMBER, NUMBER, NUMBER, NUMBER, SEED, NUMBER, structs.PLAN)
def draw(steps: int, step_count: int, images: int, count: int, seed: Any, first_place: int, plan: Any) -> bool:
    """Afterwards the plan has the size of the results. False if those differ, or an image needs the real steps."""
    for number in range(count):
        image = machine.record_at(images, structs.IMAGE, number)
        if not _is_sound(image):
            return False
        earlier_size, earlier_actions = (plan.height, plan.width), plan.action_count
        plan.height, plan.width = image.height, image.width
        sample_seed = scrambled(seed, first_place + number)
        for row in range(step_count):
            step = machine.record_at(steps, structs.STEP, row)
            if not machine.call(step.draw, (step, scrambled(sample_seed, step.position), plan)):
                return False
        if number and (plan.height != earlier_size[0] or plan.width != earlier_size[1]):
            return False
        image.action_count = plan.action_count - earlier_actions
    return True


@helper
def _render_one(steps: int, image: Any, actions: int, first: int, canvas: Any) -> Any:
    windows.show(canvas, image.address, image.height, image.width, image.is_planar)
    canvas.depth = image.channels
    canvas.is_settled = canvas.is_beyond_levels = canvas.is_written = False
    for number in range(first, first + image.action_count):
        step = machine.record_at(steps, structs.STEP, machine.record_at(actions, structs.ACTION, number).step)
        if not step.apply:  # a mask skips the steps that move no pixels
            continue
        if step.needs_tile and not windows.settle(canvas):
            return False
        if not machine.call(step.apply, (step, drawn_at(actions, number), canvas)):
            return False
    return windows.write_output(canvas)


@kernel(NUMBER, NUMBER, NUMBER, NUMBER, structs.CANVAS)
def render(steps: int, images: int, count: int, actions: int, canvas: Any) -> bool:
    """Write the results one after the other to the output. The images must have the sizes that were drawn for."""
    output, first, is_done = canvas.output, 0, True
    for number in range(count):
        image = machine.record_at(images, structs.IMAGE, number)
        is_done = is_done and _render_one(steps, image, actions, first, canvas)
        first += image.action_count
        output.address += canvas.depth * output.plane * (4 if output.layout == structs.PLANAR_FLOATS else 1)
    for buffer in (canvas.tile, canvas.spare, canvas.between, canvas.scratch):
        machine.free(buffer.address)
    return is_done
