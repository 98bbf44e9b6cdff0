"""A pipeline whose known steps are fused, for one sample at a time."""

from __future__ import annotations

import functools
import numbers
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from worker_cache._batching.fused import operations
from worker_cache._batching.fused.segments import Segment
from worker_cache._codec import pixels
from worker_cache._codec.pixels import Form, Pixels
from worker_cache._source import placeholders
from worker_cache._source.placeholders import Path
from worker_cache._source.steps import name_of

_SCALARS = (type(None), numbers.Number, str, bytes, np.generic)


class Draws(NamedTuple):
    """Decides the fused steps' random numbers for one sample."""

    #: Of the batch.
    seed: int
    #: Of the sample in the batch.
    place: int = 0

    def for_call(self, call: int) -> Draws:
        """A sample may go through pipelines several times, as for two views of an image."""
        return Draws(xxh3_64_intdigest(b"%d" % call, self.seed), self.place)


class Recipe:
    """The pipeline's steps, with their settings as they are now."""

    def __init__(self, pipeline: Any) -> None:
        self.steps = [] if pipeline is None else operations.steps_of(pipeline)
        self.operations = tuple(map(operations.operation_of, self.steps))
        self._segments = _segments_of(self.operations, torch.get_default_dtype())

    @property
    def is_wholly_known(self) -> bool:
        return bool(self.steps) and all(self.operations)

    @property
    def may_gain(self) -> bool:
        """Whether fusing could be quicker than running the steps. Flips between unknown steps are not."""
        return self.is_wholly_known or any(map(operations.is_costly, self.operations))

    def known_steps(self) -> list[str]:
        known = zip(self.steps, self.operations, strict=True) if self.may_gain else ()
        return [name_of(step) for step, operation in known if operation]

    def unknown_steps(self) -> list[Any]:
        return [step for step, operation in zip(self.steps, self.operations, strict=True) if not operation]

    def whole_segment(self, form: Form | None) -> Segment | None:
        """A segment of all the steps that gives a tensor, if there is one for this form."""
        segment = None if form is None else self._segment(0, form)
        return segment if segment is not None and segment.is_whole else None

    def _segment(self, start: int, form: Form) -> Segment:
        segment = self._segments.get((start, form))
        if segment is None:
            segment = Segment(self.steps, self.operations, start, form)
            # A step that has been edited meanwhile must not give its result to recipes with the old settings.
            if tuple(map(operations.operation_of, self.steps)) == self.operations:
                self._segments[start, form] = segment
        return segment

    def __call__(self, value: Any, draws: Draws) -> Any:
        """What the pipeline makes of the value, which may be `Pixels` or have them as a field."""
        position = 0
        while position < len(self.steps):
            fused = self._fuse(value, position, draws) if self.operations[position] else None
            value, position = fused or (self.steps[position](with_images_built(value)), position + 1)
        return with_images_built(value)

    def _fuse(self, value: Any, start: int, draws: Draws) -> tuple[Any, int] | None:
        """The value after the segment that starts here, and the position after that segment."""
        found = find_image(value)
        if found is None:
            return None
        path, image, form = found
        segment = self._segment(start, form)
        if not segment.is_worthwhile:
            return None
        # Only v2 finds the image in a sample by itself.
        takes_it = not path or all(operation and operation.is_v2 for operation in self.operations[start : segment.end])
        result = segment.one(pixels.pixels_of(image, form), *draws) if takes_it else None
        return None if result is None else (placeholders.put_in(value, path, result), segment.end)


@functools.lru_cache(maxsize=64)
def _segments_of(*settings: object) -> dict[tuple[int, Form], Segment]:
    """Recipes with equal settings share their segments, by start and form."""
    return {}


def _fields(value: Any) -> Any:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, (list, tuple)) else ()


def find_image(value: Any) -> tuple[Path, Any, Form] | None:
    """The value if it is an image. Or its one image, if v2's steps would leave all its other fields alone."""
    if (form := pixels.form_of(value)) is not None:
        return (), value, form
    found = None
    for key, field in _fields(value):
        if found is None and (form := pixels.form_of(field)) is not None:
            found = (key,), field, form
        # Where there is no other image, v2 takes the first plain tensor for one.
        elif not _is_label(field, may_be_a_tensor=found is not None and found[2].kind != pixels.ARRAY):
            return None
    return found


def _is_label(field: Any, *, may_be_a_tensor: bool) -> bool:
    if type(field) in (list, tuple):
        return all(isinstance(item, _SCALARS) for item in field)
    return isinstance(field, _SCALARS) or (may_be_a_tensor and type(field) is torch.Tensor and field.ndim < 2)


def with_images_built(value: Any) -> Any:
    for key, field in _fields(value):
        if type(field) is Pixels:
            value = placeholders.put_in(value, (key,), field.build())
    return pixels.built(value)


class Fuser:
    """Tells a `Split` what fusing needs to have left live."""

    steps_before_floats = staticmethod(operations.before_floats)

    @staticmethod
    def fuses_whole(pipeline: Any, image: Any) -> bool:
        return Recipe(pipeline).whole_segment(pixels.form_of(image)) is not None
