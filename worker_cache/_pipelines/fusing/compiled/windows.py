"""Draws each sample's boxes and flips, with torchvision's distributions.

A draw depends only on the seed, the sample's place in its batch and the step's place in its pipeline. So it is the
same whether the sample is made alone or with others, and in whichever process.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np

from worker_cache._pipelines.fusing import tables
from worker_cache._pipelines.fusing.compiled.tools import entry_point, helper, table_of
from worker_cache._pipelines.fusing.tables import Table

_TRIES_FOR_A_BOX = 10
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@helper
def _scrambled(seed: Any, number: int) -> Any:
    """Output `number` of the generator SplitMix64."""
    bits = seed + np.uint64(number + 1) * _GOLDEN_RATIO
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper
def _uniform(seed: Any, number: int, low: float, high: float) -> Any:
    share = (_scrambled(seed, number) >> np.uint64(11)) * 2.0**-53
    return low + share * (high - low)


@helper
def _up_to(seed: Any, number: int, highest: int) -> int:
    return int(_uniform(seed, number, 0.0, highest + 1.0))


@helper
def _begin(axis: Any, length: int) -> None:
    axis.box_start = axis.first = axis.is_flipped = 0
    axis.box_length = axis.resized = axis.length = length
    axis.filter = tables.BILINEAR
    axis.mode = tables.CONSTANT


@helper
def _crop(axis: Any, start: int, length: int) -> None:
    """`start` counts from the edge of the image as it is now, which is the far edge if it has been flipped."""
    axis.first += axis.length - start - length if axis.is_flipped else start
    axis.length = length


@helper
def _resize(axis: Any, length: int, filter: int) -> None:
    axis.box_start, axis.box_length = axis.first, axis.length
    axis.first = 0
    axis.resized = axis.length = length
    axis.filter = filter


@helper
def _random_box(step: Any, seed: Any, height: int, width: int) -> tuple[int, int, int, int]:
    """Top, left, height and width."""
    for attempt in range(_TRIES_FOR_A_BOX):
        area = height * width * _uniform(seed, 3 + 2 * attempt, step.least_area, step.most_area)
        ratio = math.exp(_uniform(seed, 4 + 2 * attempt, math.log(step.least_ratio), math.log(step.most_ratio)))
        box_width = int(np.rint(math.sqrt(area * ratio)))
        box_height = int(np.rint(math.sqrt(area / ratio)))
        if 0 < box_width <= width and 0 < box_height <= height:
            return _up_to(seed, 1, height - box_height), _up_to(seed, 2, width - box_width), box_height, box_width
    box_height, box_width = height, width
    if width / height < step.least_ratio:
        box_height = int(np.rint(width / step.least_ratio))
    elif width / height > step.most_ratio:
        box_width = int(np.rint(height * step.most_ratio))
    return (height - box_height) // 2, (width - box_width) // 2, box_height, box_width


@helper
def _size_by_edges(step: Any, height: int, width: int) -> tuple[int, int]:
    shorter, longer = min(height, width), max(height, width)
    new_shorter = step.shorter_edge
    new_longer = int(new_shorter * longer / shorter)
    if not new_shorter:
        new_shorter, new_longer = int(step.longer_edge * shorter / longer), step.longer_edge
    elif 0 < step.longer_edge < new_longer:
        new_shorter, new_longer = int(step.longer_edge * new_shorter / new_longer), step.longer_edge
    return (new_longer, new_shorter) if width <= height else (new_shorter, new_longer)


@helper
def _center_crop(axis: Any, length: int) -> None:
    spare = axis.length - length
    _crop(axis, int(np.rint(spare / 2)) if spare >= 0 else -(-spare // 2), length)


@helper
def _random_crop(axis: Any, step: Any, seed: Any, length: int, before: int, after: int) -> bool:
    missing = length - (before + axis.length + after)
    if step.pad_if_needed and missing > 0:
        before, after = before + missing, after + missing
    spare = before + axis.length + after - length
    is_mirrored_twice = step.mode >= tables.REFLECT and max(before, after) >= axis.length
    axis.mode = step.mode
    _crop(axis, _up_to(seed, 0, spare) - before, length)
    return bool(spare >= 0 and not is_mirrored_twice)


@helper
def _apply(step: Any, seed: Any, rows: Any, columns: Any) -> bool:
    """False if torchvision would refuse this image, or treat it in a way of its own."""
    if step.kind == tables.HORIZONTAL_FLIP:
        columns.is_flipped ^= _uniform(seed, 0, 0.0, 1.0) < step.probability
    elif step.kind == tables.VERTICAL_FLIP:
        rows.is_flipped ^= _uniform(seed, 0, 0.0, 1.0) < step.probability
    elif step.kind == tables.CENTER_CROP:
        _center_crop(rows, step.height)
        _center_crop(columns, step.width)
    elif step.kind == tables.RANDOM_CROP:
        rows_fit = _random_crop(rows, step, _scrambled(seed, 0), step.height, step.top, step.bottom)
        return bool(rows_fit and _random_crop(columns, step, _scrambled(seed, 1), step.width, step.left, step.right))
    else:
        height, width = step.height, step.width
        if step.kind == tables.RESIZE_SHORTER_EDGE:
            height, width = _size_by_edges(step, rows.length, columns.length)
        elif step.kind == tables.RANDOM_RESIZED_CROP:
            top, left, box_height, box_width = _random_box(step, seed, rows.length, columns.length)
            _crop(rows, top, box_height)
            _crop(columns, left, box_width)
        filter = _up_to(seed, 0, tables.BICUBIC) if step.filter == tables.EITHER_FILTER else step.filter
        _resize(rows, height, filter)
        _resize(columns, width, filter)
    return bool(min(rows.box_length, rows.length, columns.box_length, columns.length) > 0)


@entry_point(
    table_of(tables.STEP),
    table_of(tables.IMAGE),
    numba.uint64,
    numba.int64,
    table_of(tables.AXIS, 2),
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
        _begin(rows, image.height)
        _begin(columns, image.width)
        sample_seed = _scrambled(seed, first_place + number)
        for step in steps:
            if not _apply(step, _scrambled(sample_seed, step.position), rows, columns):
                return 0, 0
        if number == 0:
            height, width = rows.length, columns.length
        elif (height, width) != (rows.length, columns.length):
            height = width = -1
    return height, width
