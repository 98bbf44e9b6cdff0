"""Runs the fused steps of a whole batch, with one call of the kernel for each image field."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from worker_cache._batching.fused import segments
from worker_cache._batching.fused.fusion import TRANSFORM_CALL, Fusion
from worker_cache._batching.fused.recipes import Draws, find_image
from worker_cache._batching.fused.segments import Results
from worker_cache._codec.arrays import Allocate
from worker_cache._codec.pixels import PixelColumns, Pixels
from worker_cache._source import placeholders
from worker_cache._source.placeholders import Path
from worker_cache._source.plans import unpack_plan


class Target(NamedTuple):
    """Where in the sample a pipeline's result goes, the number of its call, and the place of the pipeline."""

    path: Path
    call: int
    #: None for `transform=`.
    place: str | None
    #: The call whose input is stored. It is an earlier one for the second view of an image.
    input: int = 0


class Parts(NamedTuple):
    #: The sample, with a number in the place of each image.
    rest: Any
    targets: tuple[Target, ...]
    images: list[Pixels]
    split_plan: bytes | None = None


def taken_apart(fusion: Fusion, stored: Any) -> Parts | None:
    """None unless each pipeline gets one image, and its result goes into the sample as a whole."""
    if fusion.split is None:
        path, image, _ = find_image(stored) or ((), None, None)
        targets = (Target(path, TRANSFORM_CALL, None),)
        return Parts(placeholders.put_in(stored, path, 0), targets, [image]) if type(image) is Pixels else None
    plan, sample, inputs = stored
    if not plan:
        return None
    places, destinations, _, _ = unpacked = unpack_plan(plan)
    firsts = unpacked.calls_that_hold_the_inputs()
    if firsts is None or any(path_in_result for _, _, path_in_result in destinations):
        return None
    images: list[Any] = [inputs[first][0] if type(inputs[first]) is tuple else None for first in firsts]
    if not all(type(each) is Pixels for each in images):
        return None
    targets_of_calls = tuple(Target(path, call, places[call], firsts[call]) for path, call, _ in destinations)
    return Parts(sample, targets_of_calls, [images[target.call] for target in targets_of_calls], plan)


def render(
    fusion: Fusion,
    targets: Sequence[Target],
    images: Sequence[PixelColumns | None],
    count: int,
    seed: int,
    allocate: Allocate,
) -> list[Results] | None:
    """The results for each target. None if any image has to go through the real steps."""
    rendered = []
    for target, field in zip(targets, images, strict=True):
        recipe = fusion.own_recipe if target.place is None else fusion.recipe_at(target.place)
        segment = None if field is None else recipe.whole_segment(field.form)
        if segment is None or field is None:
            return None
        results = segment.batch(field, count, Draws(seed).for_call(target.call).seed, allocate)
        if results is None:
            return None
        rendered.append(results)
    return rendered


class FusedSamples(NamedTuple):
    """Samples of any layouts, whose images have been rendered together."""

    rests: list[Any]
    targets: tuple[Target, ...]
    rendered: list[Results]

    @classmethod
    def of(cls, fusion: Fusion, stored: list[Any], seed: int, allocate: Allocate) -> FusedSamples | None:
        samples = [parts for each in stored if (parts := taken_apart(fusion, each)) is not None]
        kinds = {(each.targets, *(image.form for image in each.images)) for each in samples}
        if len(samples) < len(stored) or len(kinds) != 1:
            return None
        targets = samples[0].targets
        images = [segments.columns_of(field) for field in zip(*(each.images for each in samples), strict=True)]
        rendered = render(fusion, targets, images, len(samples), seed, allocate)
        return None if rendered is None else cls([each.rest for each in samples], targets, rendered)

    def put_into(self, collated_rests: Any) -> Any:
        """The batch, given the collation of `rests`."""
        batch = collated_rests
        for target, results in zip(self.targets, self.rendered, strict=True):
            batch = placeholders.put_in(batch, target.path, results.stacked())
        return batch

    def one_by_one(self) -> list[Any]:
        samples = self.rests
        for target, results in zip(self.targets, self.rendered, strict=True):
            pairs = zip(samples, results.one_by_one(), strict=True)
            samples = [placeholders.put_in(sample, target.path, image) for sample, image in pairs]
        return samples
