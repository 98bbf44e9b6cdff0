"""`RandomErasing`, of torchvision and of timm. On floats it writes to the output, since its values may be any."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from worker_cache._batching.fused.engine import machine, structs, windows
from worker_cache._batching.fused.engine.drawing import add_action, happens, normal, scrambled, uniform, up_to
from worker_cache._batching.fused.engine.kernels import applies, draws, helper
from worker_cache._batching.fused.ops.operation import (
    ANY_FLOATS,
    BYTES,
    ERASED_FLOATS,
    PILLOW,
    Operation,
    described,
    require,
)
from worker_cache._batching.fused.ops.settings import bounds, is_v2, one_fill

#: What a box is filled with: the step's values, or normal noise for each channel or for each pixel.
_VALUES, _A_COLOUR, _NOISE = range(3)
_TRIES_FOR_A_BOX, _MOST_BOXES = 10, 100


class Boxes(NamedTuple):
    probability: float
    least_area: float
    most_area: float
    least_log_ratio: float
    most_log_ratio: float
    least_count: int = 1
    most_count: int = 1


class Drawn(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    seed: int


def _operation(boxes: Boxes, content: int, values: list[float]) -> Operation:
    """The settings are the content and a value for each channel."""
    settings = (content, *values * (3 // len(values)))
    operation = Operation(draw, boxes, apply, settings, fills=one_fill(values), repeats=boxes.most_count)
    return operation._replace(needs_tile=False, leaves_floats=ERASED_FLOATS)


def read(step: Any) -> Operation:
    log_ratios = step._log_ratio.tolist() if is_v2(step) else list(map(math.log, bounds(step, "ratio")))
    require(log_ratios[0] <= log_ratios[1], step, "ratio")
    boxes = Boxes(float(step.p), *bounds(step, "scale", least=0), *log_ratios)
    if step.value is None or isinstance(step.value, str):
        return _operation(boxes, _NOISE, [0.0])._replace(takes=ANY_FLOATS, narrowed_by="value='random'")
    values = list(map(float, step.value if isinstance(step.value, (list, tuple)) else [step.value]))
    require(len(values) in (1, 3), step, "value")
    takes = (PILLOW, BYTES, *ANY_FLOATS) if is_v2(step) else (BYTES, *ANY_FLOATS)
    return _operation(boxes, _VALUES, values)._replace(takes=takes)


def read_timms(step: Any) -> Operation:
    least, most = operator.index(step.min_count), operator.index(step.max_count)
    require(0 <= least <= most <= _MOST_BOXES, step, "max_count")
    require(min(step.min_area, step.max_area) >= 0, step, "min_area")
    require(str(step.device) == "cpu", step, "device")
    areas = float(step.min_area), float(step.max_area)
    boxes = Boxes(float(step.probability), *areas, *bounds(step, "log_aspect_ratio"), least, most)
    content = _NOISE if step.per_pixel else _A_COLOUR if step.rand_color else _VALUES
    takes = (BYTES, *ANY_FLOATS) if content == _VALUES else ANY_FLOATS
    return _operation(boxes, content, [0.0])._replace(takes=takes, narrowed_by=described(step, "mode"))


@helper
def _draw_box(step: Any, boxes: Boxes, area: float, seed: Any, plan: Any) -> None:
    for attempt in range(_TRIES_FOR_A_BOX):
        erased = area * uniform(seed, 3 + 2 * attempt, boxes.least_area, boxes.most_area)
        ratio = math.exp(uniform(seed, 4 + 2 * attempt, boxes.least_log_ratio, boxes.most_log_ratio))
        height, width = int(np.rint(math.sqrt(erased * ratio))), int(np.rint(math.sqrt(erased / ratio)))
        if height < plan.height and width < plan.width:
            top, left = up_to(seed, 0, plan.height - height), up_to(seed, 1, plan.width - width)
            # A double holds 53 bits of the seed for the noise.
            add_action(plan, step, (top, left, height, width, scrambled(seed, 2) >> np.uint64(11)))
            return


@draws
def draw(step: Any, seed: Any, plan: Any) -> bool:
    boxes = machine.read(Boxes, step.distribution)
    if happens(seed, 0, boxes.probability):
        count = boxes.least_count + up_to(seed, 1, boxes.most_count - boxes.least_count)
        for number in range(count):
            _draw_box(step, boxes, plan.height * plan.width / count, scrambled(seed, 2 + number), plan)
    return True


@helper
def _erase_bytes(values: Any, box: Drawn, canvas: Any) -> None:
    for channel in range(canvas.depth):
        for y in range(box.top, box.top + box.height):
            start = canvas.pixels + (channel * canvas.height + y) * canvas.width + box.left
            machine.fill(start, np.uint8(values[channel]), box.width)


@helper
def _erase_floats(step: Any, content: int, values: Any, box: Drawn, canvas: Any) -> None:
    output, width = canvas.output, canvas.columns.length
    for channel in range(canvas.depth):
        # The steps after this one scale and shift what it has written.
        here = machine.record_at(step.channels, structs.CHANNEL, channel)
        last = machine.record_at(output.channels, structs.CHANNEL, channel)
        scale = last.scale / here.scale
        shift = last.shift - here.shift * scale
        seed = scrambled(np.uint64(box.seed), channel)
        value = np.float32(normal(seed, 0) if content == _A_COLOUR else values[channel]) * scale + shift
        for y in range(box.top, box.top + box.height):
            floats = machine.floats_at(output.address + 4 * (channel * output.plane + y * width + box.left))
            if content == _NOISE:
                for x in range(box.width):
                    floats[x] = np.float32(normal(seed, y * width + x)) * scale + shift
            else:
                for x in range(box.width):
                    floats[x] = value


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    box, content = machine.read(Drawn, drawn), int(machine.doubles_at(step.settings)[0])
    values = machine.doubles_at(step.settings + 8)
    if step.arithmetic == structs.FLOATS:
        if not windows.write_output(canvas):
            return False
        _erase_floats(step, content, values, box, canvas)
    else:
        if not windows.settle(canvas):
            return False
        _erase_bytes(values, box, canvas)
    return True
