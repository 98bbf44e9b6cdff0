"""A segment of a pipeline: consecutive known steps, as one program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from worker_cache._batching.fused import stored_images
from worker_cache._batching.fused.annotations import Mover
from worker_cache._batching.fused.levels import Levels
from worker_cache._batching.fused.operations import Known
from worker_cache._batching.fused.ops import flip, pad
from worker_cache._batching.fused.ops.pointwise import Pointwise
from worker_cache._batching.fused.programs import Drawn, Placed, Program
from worker_cache._batching.fused.results import Results
from worker_cache._batching.fused.scenes import Scene
from worker_cache._codec import pixels
from worker_cache._codec.arrays import Allocate
from worker_cache._codec.pixels import Form
from worker_cache._source import placeholders
from worker_cache._source.placeholders import Path
from worker_cache._source.steps import name_of
from worker_cache._system.lazy import lazy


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
            state = self._levels.state
            if (objection := self._add(steps[self.end], operation)) is not None:
                self.left_out = f"{name_of(steps[self.end])}{objection and ' with '}{objection} on {state}"
                break
            if isinstance(operation, Pointwise) and operation.converts_annotations:
                conversions[self.end] = steps[self.end]
            self.end += 1
        self._mover = Mover(self._placed, conversions)
        parts = [part for each in self._placed for part in each.operation.with_all_parts()]
        #: Only v2 finds the image in a sample by itself.
        self._takes_samples = all(operation and operation.is_v2 for operation in known[start : self.end])
        self._takes_annotations = self._takes_samples and all(part.takes_annotations for part in parts)
        gives_tensors = self._levels.kind in (pixels.TENSOR, pixels.TV_IMAGE)
        #: Whether the segment does all the steps and gives a tensor, so that it can make whole batches.
        self.is_whole = start == 0 and self.end == len(steps) > 0 and gives_tensors
        # A flip is quicker as it is. So is a crop, unless it comes first and finds the pixels ready in the record.
        cheap = (None, flip.apply, pad.apply) if start else (None, flip.apply)
        is_costly = any(part.apply not in cheap for part in parts)
        self.is_worthwhile = self.is_whole or is_costly or not self._levels.are_bytes

    def _add(self, step: Any, operation: Known) -> str | None:
        """Unless that works, this returns the option that is in the way, which may be empty."""
        levels = self._levels
        if isinstance(operation, Pointwise):
            after = levels.after(step)
            self._levels = after or levels
            return "" if after is None else None
        parts = list(operation.with_all_parts())
        # Any part may come after any other.
        leaving = [] if levels.are_bytes else [part for part in parts if part.leaves_floats]
        if levels.kind == pixels.TV_IMAGE and not operation.is_v2:
            return ""
        # v1 leaves a grey tensor with its one channel, whatever it is asked for.
        if (operation.channels or 0) > levels.channels and levels.kind != pixels.PIL and not operation.is_v2:
            return f"num_output_channels={operation.channels}"
        for part in parts:
            states = {levels.state, *(other.leaves_floats for other in leaving if other is not part)}
            if not states.issubset(part.takes):
                return part.narrowed_by
            if not levels.can_be_filled_by(part):
                return f"fill={list(levels.fill_of(part) or ())}"
            # The images of a batch must all have the same channels.
            if part is not operation and part.channels not in (None, levels.channels):
                return f"num_output_channels={part.channels}"
        self._placed.append(Placed(operation, self.end, levels))
        levels = levels if operation.channels is None else levels.with_channels(operation.channels)
        self._levels = levels._replace(left_as=leaving[0].leaves_floats) if leaving else levels
        return None

    @lazy
    def program(self) -> Program:
        return Program(self._placed, self._levels)

    def render(self, drawn: Drawn, allocate: Allocate) -> Results | None:
        values, levels = self.program.render(drawn, allocate), self._levels
        cls = {pixels.TENSOR: torch.Tensor, pixels.TV_IMAGE: pixels.tv_image_class()}.get(levels.kind)
        return None if values is None else Results(values, levels.dtype, cls)

    def takes(self, scene: Scene) -> bool:
        return self._takes_annotations if scene.annotations else self._takes_samples or not scene.image

    def transform(
        self, values: Sequence[Any], scene: Scene, seed: int, first_place: int, allocate: Allocate
    ) -> dict[Path, Results | list[Any]] | None:
        """By its path, what becomes of each field of these values. None if they have to go through the real steps."""
        images = [pixels.pixels_of(placeholders.field_at(value, scene.image), scene.form) for value in values]
        drawn = self.program.draw(stored_images.table_of(images), seed, first_place)
        results = None if drawn is None else self.render(drawn, allocate)
        if drawn is None or results is None:
            return None
        fields: dict[Path, Results | list[Any]] = {scene.image: results}
        for path in scene.annotations:
            annotations = [placeholders.field_at(value, path) for value in values]
            fields[path] = self._mover.moved(annotations, self.program, drawn, allocate)
        return fields
