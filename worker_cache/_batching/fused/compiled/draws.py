"""Draws each sample's boxes and flips, with torchvision's distributions.

A draw depends only on the seed, the sample's place in its batch and the step's place in its pipeline. So it is the
same whether the sample is made alone or with others, and in whichever process.
"""

from __future__ import annotations

from typing import Any

import numba
from numba.extending import register_jitable

from worker_cache._batching.fused import structs
from worker_cache._batching.fused.compiled.tools import entry_point, helper, table_of
from worker_cache._batching.fused.ops import center_crop, flip, random_crop, random_resized_crop, resize
from worker_cache._batching.fused.ops.axes import COMPILABLE, begin, scrambled
from worker_cache._batching.fused.structs import Table

for _function in COMPILABLE:
    register_jitable(error_model="numpy")(_function)


@helper
def _draw_step(step: Any, seed: Any, rows: Any, columns: Any) -> bool:
    """False if torchvision would refuse this image, or treat it in a way of its own."""
    if step.kind == structs.HORIZONTAL_FLIP or step.kind == structs.VERTICAL_FLIP:
        fits = flip.draw(step, seed, rows, columns)
    elif step.kind == structs.CENTER_CROP:
        fits = center_crop.draw(step, seed, rows, columns)
    elif step.kind == structs.RANDOM_CROP:
        fits = random_crop.draw(step, seed, rows, columns)
    elif step.kind == structs.RANDOM_RESIZED_CROP:
        fits = random_resized_crop.draw(step, seed, rows, columns)
    else:
        fits = resize.draw(step, seed, rows, columns)
    return bool(fits and min(rows.box_length, rows.length, columns.box_length, columns.length) > 0)


@entry_point(
    table_of(structs.STEP),
    table_of(structs.IMAGE),
    numba.uint64,
    numba.int64,
    table_of(structs.AXIS, 2),
    releases_the_gil=False,
)
def draw(steps: Table, images: Table, seed: Any, first_place: int, windows: Table) -> tuple[int, int]:
    """Fill `windows` with the two axes of each image. At most one resize and then one crop may be among the steps.

    Returns the height and width of the results: -1 if they differ, and 0 if an image must go through the real steps.
    """
    height = width = 0
    for number in range(len(images)):
        image, rows, columns = images[number], windows[number, 0], windows[number, 1]
        if min(image.height, image.width) <= 0:
            return 0, 0
        begin(rows, image.height)
        begin(columns, image.width)
        sample_seed = scrambled(seed, first_place + number)
        for step in steps:
            if not _draw_step(step, scrambled(sample_seed, step.position), rows, columns):
                return 0, 0
        if number == 0:
            height, width = rows.length, columns.length
        elif (height, width) != (rows.length, columns.length):
            height = width = -1
    return height, width
