"""A segment of a pipeline: consecutive known steps, as one program."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from worker_cache._batching.fused import operations, stored_images
from worker_cache._batching.fused.annotations import Mover
from worker_cache._batching.fused.levels import Levels
from worker_cache._batching.fused.operations import Known
from worker_cache._batching.fused.ops import flip, pad
from worker_cache._batching.fused.ops.operation import CROPPED_FLOATS, ERASED_FLOATS, OVERSHOT_FLOATS, Operation
from worker_cache._batching.fused.ops.pointwise import Pointwise
from worker_cache._batching.fused.programs import Batch, DrawnBatch, Placed, Program
from worker_cache._batching.fused.results import Results
from worker_cache._batching.fused.scenes import Scene
from worker_cache._codec import pixels
from worker_cache._codec.arrays import Allocate
from worker_cache._codec.pixels import Form
from worker_cache._source import placeholders
from worker_cache._source.placeholders import Path
from worker_cache._source.steps import name_of
from worker_cache._system.lazy import lazy


class _NotFusable(Exception):
    """The message goes on from the name of the step."""


def _require_fusable(part: Operation, levels: Levels, *, is_inside_another: bool) -> None:
    if levels.state not in part.takes:
        raise _NotFusable(f"with {part.narrowed_by} on {levels.state}" if part.narrowed_by else f"on {levels.state}")
    if not levels.can_be_filled_by(part):
        raise _NotFusable(f"with fill={list(levels.fill_of(part) or [0])} on {levels.state}")
    # The images of a batch must all have the same channels.
    if is_inside_another and part.channels not in (None, levels.channels):
        raise _NotFusable(f"with num_output_channels={part.channels} inside it")


def _strictest(states: list[str]) -> str:
    return max(states, key=["", OVERSHOT_FLOATS, CROPPED_FLOATS, ERASED_FLOATS].index)


class Segment:
    """The longest segment from `start` on that the kernels can do for images of one form. It may have no steps."""

    def __init__(self, steps: Sequence[Any], known: Sequence[Known | None], start: int, form: Form) -> None:
        self._levels = Levels.untouched(form)
        self._placed: list[Placed] = []
        conversions = {}
        #: The position of the first step after the segment.
        self.end = start
        #: If that step is a known one, what it is and what it cannot be fused on.
        self.left_out = ""
        while self.end < len(steps) and (operation := known[self.end]) is not None:
            try:
                self._add(steps[self.end], operation)
            except _NotFusable as reason:
                self.left_out = f"{name_of(steps[self.end])} {reason}"
                break
            if isinstance(operation, Pointwise) and operation.converts_annotations:
                conversions[self.end] = steps[self.end]
            self.end += 1
        self._mover = Mover(self._placed, conversions)
        parts = [part for each in self._placed for part in each.operation.with_all_parts()]
        #: Only v2 finds the image in a sample by itself.
        self._takes_samples = all(operation and operation.is_v2 for operation in known[start : self.end])
        # After `ToPureTensor`, v2 takes whichever field comes first for the image.
        unwraps_early = any(name_of(step) == "ToPureTensor" for step in steps[start : self.end][:-1])
        are_all_for_annotations = all(part.takes_annotations for part in parts)
        self._takes_annotations = self._takes_samples and are_all_for_annotations and not unwraps_early
        gives_tensors = self._levels.kind in (pixels.TENSOR, pixels.TV_IMAGE)
        #: Whether the segment does all the steps and gives a tensor, so that it can make whole batches.
        self.is_whole = start == 0 and self.end == len(steps) > 0 and gives_tensors
        # A crop is quicker as it is, unless it comes first and finds the pixels ready in the record.
        is_a_late_crop = start > 0 and all(part.apply in (None, flip.apply, pad.apply) for part in parts)
        is_costly = any(map(operations.is_costly, known[start : self.end]))
        self.is_worthwhile = self.is_whole or not self._levels.are_bytes or (is_costly and not is_a_late_crop)

    def _add(self, step: Any, operation: Known) -> None:
        levels = self._levels
        if isinstance(operation, Pointwise):
            if (after := levels.after(step)) is None:
                raise _NotFusable(f"on {levels.state}")
            self._levels = after
            return
        if levels.kind == pixels.TV_IMAGE and not operation.is_v2:
            raise _NotFusable("on a tv_tensors.Image, though it is not of v2")
        # v1 leaves a grey tensor with its one channel, whatever it is asked for.
        if (operation.channels or 0) > levels.channels and levels.kind != pixels.PIL and not operation.is_v2:
            raise _NotFusable("on a grey tensor")
        parts = list(operation.with_all_parts())
        for part in parts:
            _require_fusable(part, levels, is_inside_another=part is not operation)
        leavings = [(part, left_as) for part in parts if (left_as := levels.left_by(part))]
        # The parts may come in any order, so beside one that leaves the tile's range only flips and erasing are safe.
        for (leaver, left_as), part in itertools.product(leavings, parts):
            if part is not leaver and not {left_as, CROPPED_FLOATS}.issubset(part.takes):
                raise _NotFusable(f"with a step inside it that may get {left_as}")
        self._placed.append(Placed(operation, self.end, levels))
        levels = levels if operation.channels is None else levels.with_channels(operation.channels)
        self._levels = levels._replace(left_as=_strictest([levels.left_as, *(left_as for _, left_as in leavings)]))

    @lazy
    def program(self) -> Program:
        return Program(self._placed, self._levels)

    def render(self, drawn: DrawnBatch, allocate: Allocate) -> list[Results] | None:
        batches, levels = self.program.render(drawn, allocate), self._levels
        cls = {pixels.TENSOR: torch.Tensor, pixels.TV_IMAGE: pixels.tv_image_class()}.get(levels.kind)
        return None if batches is None else [Results(values, levels.dtype, cls) for values in batches]

    def takes(self, scene: Scene) -> bool:
        return self._takes_annotations if scene.annotations else self._takes_samples or not scene.image

    def transform(
        self, values: Sequence[Any], scene: Scene, seed: int, first_place: int, allocate: Allocate
    ) -> dict[Path, Results | list[Any]] | None:
        """By its path, what becomes of each field of these values. None if they have to go through the real steps."""
        images = [pixels.pixels_of(placeholders.field_at(value, scene.image), scene.form) for value in values]
        drawn = self.program.draw(stored_images.table_of(images), [Batch(len(images), seed, first_place)])
        results = None if drawn is None else self.render(drawn, allocate)
        if drawn is None or results is None:
            return None
        fields: dict[Path, Results | list[Any]] = {scene.image: results[0]}
        for path in scene.annotations:
            annotations = [placeholders.field_at(value, path) for value in values]
            fields[path] = self._mover.moved(annotations, self.program, drawn, allocate)
        return fields
