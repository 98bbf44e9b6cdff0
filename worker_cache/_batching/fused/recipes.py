"""A pipeline whose known steps are fused, for one sample at a time."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_intdigest

from worker_cache._batching.fused import operations
from worker_cache._batching.fused.results import Results
from worker_cache._batching.fused.scenes import scene_of
from worker_cache._batching.fused.segments import Segment
from worker_cache._codec import images, pixels
from worker_cache._codec.pixels import Form
from worker_cache._source import placeholders
from worker_cache._source.steps import name_of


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
        #: The known step, if any, that kept the latest batch from being fused as a whole.
        self.left_out = ""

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

    def unknown_steps(self) -> list[str]:
        """Each one's name, with the option or the part of it that is unknown."""
        steps = zip(self.steps, self.operations, strict=True)
        return [operations.why_unknown(step) for step, operation in steps if not operation]

    def whole_segment(self, form: Form | None) -> Segment | None:
        """A segment of all the steps that gives a tensor, if there is one for this form."""
        segment = None if form is None else self._segment(0, form)
        self.left_out = "" if segment is None else segment.left_out
        return segment if segment is not None and segment.is_whole else None

    def _segment(self, start: int, form: Form) -> Segment:
        segment = self._segments.get((start, form))
        if segment is None:
            segment = Segment(self.steps, self.operations, start, form)
            # A step that has been edited meanwhile must not give its result to recipes with the old settings.
            if tuple(map(operations.operation_of, self.steps)) == self.operations:
                self._segments[start, form] = segment
        return segment

    def __call__(self, value: Any, draws: Draws, *, is_several: bool = False) -> Any:
        """What the pipeline makes of the value, which may be or hold `Pixels`. If it `is_several`, it is arguments."""
        value, position = self._fuse(value, 0, draws) or (with_images_built(value), 0)
        while position < len(self.steps):
            step = self.steps[position]
            value, position = (step(*value) if is_several else step(value)), position + 1
            while fused := self._fuse(value, position, draws):
                value, position = fused
        return value

    def _fuse(self, value: Any, start: int, draws: Draws) -> tuple[Any, int] | None:
        """The value after the segment that starts here, and the position after that segment."""
        scene = scene_of(value) if any(self.operations[start : start + 1]) else None
        segment = None if scene is None else self._segment(start, scene.form)
        if scene is None or segment is None or not segment.is_worthwhile or not segment.takes(scene):
            return None
        fields = segment.transform([value], scene, *draws, None)
        if fields is None:
            return None
        for path, results in fields.items():
            (result,) = results.one_by_one() if isinstance(results, Results) else results
            if images.is_image(result):
                result.info = pixels.info_of(placeholders.field_at(value, path))
            value = placeholders.put_in(value, path, result)
        return value, segment.end


def with_images_built(value: Any) -> Any:
    return placeholders.with_leaves(value, pixels.built)


@functools.lru_cache(maxsize=64)
def _segments_of(*settings: object) -> dict[tuple[int, Form], Segment]:
    """Recipes with equal settings share their segments, by start and form."""
    return {}


class Fuser:
    """Tells a `Split` what fusing needs to have left live."""

    steps_before_floats = staticmethod(operations.before_floats)

    @staticmethod
    def fuses_whole(pipeline: Any, image: Any) -> bool:
        return Recipe(pipeline).whole_segment(pixels.form_of(image)) is not None
