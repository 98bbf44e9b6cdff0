"""Runs the fused steps of a whole batch, with one call of the kernels for each field that they make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from worker_cache._batching.fused.engine.structs import Table
from worker_cache._batching.fused.fusion import TRANSFORM_CALL, Fusion
from worker_cache._batching.fused.programs import Batch
from worker_cache._batching.fused.recipes import Draws
from worker_cache._batching.fused.results import Results
from worker_cache._batching.fused.scenes import Scene, scene_of
from worker_cache._batching.fused.segments import Segment
from worker_cache._codec.arrays import Allocate
from worker_cache._codec.pixels import Form, Pixels
from worker_cache._source import placeholders
from worker_cache._source.placeholders import HOLE, Destination, Path
from worker_cache._source.plans import put_in_repeats, unpack_plan


class Call(NamedTuple):
    """One of a sample's calls to a pipeline. `place` is that of the pipeline, or None for `transform=`."""

    number: int
    place: str | None
    scene: Scene

    def seed(self, of_the_batch: int) -> int:
        return Draws(of_the_batch).for_call(TRANSFORM_CALL if self.place is None else self.number).seed

    def segment(self, fusion: Fusion, scene: Scene) -> Segment | None:
        segment = fusion.recipe_at(self.place).whole_segment(scene.form)
        # `transform=` gives the image to a pipeline that does not take the sample.
        gets_the_image = self.place is None and not scene.annotations
        return segment if segment is not None and (gets_the_image or segment.takes(scene)) else None

    def render(
        self, fusion: Fusion, images: Table, form: Form, batches: Sequence[Batch], allocate: Allocate
    ) -> list[Results] | None:
        """For a call with no annotations. None if any image has to go through the real steps."""
        segment = self.segment(fusion, self.scene._replace(form=form))
        own_batches = [Batch(batch.size, self.seed(batch.seed)) for batch in batches]
        drawn = None if segment is None else segment.program.draw(images, own_batches)
        return None if segment is None or drawn is None else segment.render(drawn, allocate)


class Target(NamedTuple):
    """Where in the sample a transformed field goes, and where in which call's input it comes from."""

    path: Path
    call: Call
    field: Path


class Parts(NamedTuple):
    """A stored sample: its own fields, its calls with their inputs, and where their results go."""

    rest: Any
    calls: tuple[Call, ...]
    inputs: list[Any]
    destinations: tuple[Destination, ...]
    split_plan: bytes | None = None

    def targets(self) -> tuple[Target, ...] | None:
        """None if the dataset takes a part of a transformed field, counts from the end, or uses a result twice."""
        targets = []
        for path, number, picked in self.destinations:
            call = self.calls[number]
            if any(type(key) is int and key < 0 for key in picked):
                return None
            for field in (call.scene.image, *call.scene.annotations):
                if field[: len(picked)] == picked:
                    targets.append(Target((*path, *field[len(picked) :]), call, field))
                elif picked[: len(field)] == field:
                    return None
        return tuple(targets) if len({target[1:] for target in targets}) == len(targets) else None

    def with_holes(self) -> Any:
        """The sample, with a number in the place of each image."""
        sample = self.rest
        for path, number, picked in self.destinations:
            # A result that is the image alone has its hole in the stored sample already.
            if image := self.calls[number].scene.image:
                result = placeholders.put_in(self.inputs[number], image, HOLE)
                sample = placeholders.put_in(sample, path, placeholders.picked(result, picked))
        return sample


def taken_apart(fusion: Fusion, stored: Any) -> Parts | None:
    """None unless each pipeline gets one stored image."""
    if fusion.split is None:
        return _parts(HOLE, [None], [stored], (((), 0, ()),), None)
    plan, sample, inputs = stored
    if not plan or any(type(each) is not tuple for each in inputs):
        return None
    places, destinations, same_objects, same_contents = unpack_plan(plan)
    sample, inputs = put_in_repeats((sample, inputs), same_objects, same_contents)
    return _parts(sample, places, [each if len(each) > 1 else each[0] for each in inputs], destinations, plan)


def _parts(rest: Any, places: Any, inputs: list[Any], destinations: Any, plan: bytes | None) -> Parts | None:
    calls = []
    for number, (place, value) in enumerate(zip(places, inputs, strict=True)):
        scene = scene_of(value)
        if scene is None or type(placeholders.field_at(value, scene.image)) is not Pixels:
            return None
        calls.append(Call(number, place, scene))
    return Parts(rest, tuple(calls), inputs, destinations, plan)


class FusedSamples(NamedTuple):
    """Samples of any layouts, whose images and masks have been rendered together."""

    #: The samples, with a number in the place of what was rendered.
    rests: list[Any]
    rendered: dict[Path, Results]

    @classmethod
    def of(cls, fusion: Fusion, stored: list[Any], seed: int, allocate: Allocate) -> FusedSamples | None:
        samples = [parts for each in stored if (parts := taken_apart(fusion, each)) is not None]
        if len(samples) < len(stored) or len({(each.calls, each.destinations) for each in samples}) != 1:
            return None
        targets, fields = samples[0].targets(), []
        if targets is None:
            return None
        for call in samples[0].calls:
            segment, inputs = call.segment(fusion, call.scene), [each.inputs[call.number] for each in samples]
            transformed = (
                None if segment is None else segment.transform(inputs, call.scene, call.seed(seed), 0, allocate)
            )
            if transformed is None:
                return None
            fields.append(transformed)
        rests, rendered = [each.with_holes() for each in samples], {}
        for path, call, field in targets:
            results = fields[call.number][field]
            if isinstance(results, Results):
                rendered[path], results = results, [HOLE] * len(rests)
            if field != call.scene.image:
                rests = _with_field(rests, path, results)
        return cls(rests, rendered)

    def put_into(self, collated_rests: Any) -> Any:
        """The batch, given the collation of `rests`."""
        batch = collated_rests
        for path, results in self.rendered.items():
            batch = placeholders.put_in(batch, path, results.stacked())
        return batch

    def one_by_one(self) -> list[Any]:
        samples = self.rests
        for path, results in self.rendered.items():
            samples = _with_field(samples, path, results.one_by_one())
        return samples


def _with_field(samples: list[Any], path: Path, values: list[Any]) -> list[Any]:
    return [placeholders.put_in(sample, path, value) for sample, value in zip(samples, values, strict=True)]
