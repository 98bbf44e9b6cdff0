"""Makes a collated batch from records, with one call of the kernel for each image field."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from worker_cache._batching.fused import segments
from worker_cache._batching.fused.fusion import TRANSFORM_CALL, Fusion, inputs_of_calls
from worker_cache._batching.fused.recipes import Draws, find_image
from worker_cache._codec import columns, pixels
from worker_cache._codec.arrays import Bytes
from worker_cache._codec.columns import MappedBodies
from worker_cache._codec.compare import difference
from worker_cache._codec.deserialize import deserialize
from worker_cache._codec.layout import Node
from worker_cache._codec.pixels import PixelColumns, PixelPlan, Pixels
from worker_cache._records.disk.record import Record
from worker_cache._records.fetch import Alike
from worker_cache._source import placeholders
from worker_cache._source.placeholders import Path
from worker_cache._source.split import Stored

_MOST_LAYOUTS = 256


class _Slot(NamedTuple):
    """Where in the sample a pipeline's result goes, the number of its call, and the place of the pipeline."""

    path: Path
    call: int
    place: str | None


class _Parts(NamedTuple):
    #: The sample, with a number in the place of each image.
    rest: Any
    slots: tuple[_Slot, ...]
    images: list[Pixels]


class _Columnar(NamedTuple):
    """How to read the bodies of one layout a field at a time."""

    plan: PixelPlan
    #: For a split sample, what `Stored.plan` must be in every body.
    destinations: bytes | None
    rest: columns.Collator
    slots: tuple[_Slot, ...]
    image_nodes: list[Node]


class FusedBatches:
    """Its methods return None for a batch that has to be made sample by sample. Several threads may call them."""

    def __init__(self, fusion: Fusion, allocate: Callable[[int], Bytes], *, as_worker: bool) -> None:
        self.fusion, self._allocate, self._as_worker = fusion, allocate, as_worker
        self._plan_for: Any = fusion.plan_for
        self._columnar: dict[bytes, _Columnar | None] = {}

    def from_alike(self, seed: int, records: Alike) -> Any:
        """For small images this is many times as fast as `from_records`."""
        bodies = records.bodies
        if records.layout not in self._columnar:
            if len(self._columnar) >= _MOST_LAYOUTS:
                self._columnar.clear()
            self._columnar[records.layout] = self._proven_columnar(records)
        way = self._columnar.get(records.layout)
        if way is None or not isinstance(bodies, MappedBodies):
            return None
        # `Stored.plan` is the first field of its body.
        if way.destinations is not None and bodies.common_text(0, way.plan.size) != way.destinations:
            return None
        images = [way.plan.images[id(node)].columns(bodies) for node in way.image_nodes]
        return self._with_results(way.rest(bodies), way.slots, images, len(bodies), seed)

    def from_records(self, seed: int, records: list[Record]) -> Any:
        samples = []
        for record in records:
            parts = self._taken_apart(deserialize(record.layout, record.body(), plan_for=self._plan_for))
            if parts is None:
                return None
            samples.append(parts)
        if len({(each.slots, *(image.form for image in each.images)) for each in samples}) > 1:
            return None
        images = [segments.columns_of(field) for field in zip(*(each.images for each in samples), strict=True)]
        rest = default_collate([each.rest for each in samples])
        return self._with_results(rest, samples[0].slots, images, len(samples), seed)

    def _with_results(
        self,
        batch: Any,
        slots: tuple[_Slot, ...],
        images: Sequence[PixelColumns | None],
        count: int,
        seed: int,
    ) -> Any:
        for slot, field in zip(slots, images, strict=True):
            recipe = self.fusion.own_recipe if slot.place is None else self.fusion.recipe_at(slot.place)
            run = None if field is None else recipe.whole_segment(field.form)
            if run is None or field is None:
                return None
            results = run.batch(field, count, Draws(seed).for_call(slot.call).seed, self._allocate)
            if results is None:
                return None
            batch = placeholders.put_in(batch, slot.path, results)
        return batch

    def _taken_apart(self, value: Any) -> _Parts | None:
        """None unless each pipeline gets one image, and its result goes into the sample as a whole."""
        if self.fusion.split is None:
            path, image, _ = find_image(value) or ((), None, None)
            slots = (_Slot(path, TRANSFORM_CALL, None),)
            return _Parts(placeholders.put_in(value, path, 0), slots, [image]) if type(image) is Pixels else None
        plan, sample, inputs = value
        places, destinations, repeats = placeholders.unpack_plan(plan)
        are_images = all(type(each) is tuple and type(each[0]) is Pixels for each in inputs)
        if repeats or not are_images or any(path_in_result for _, _, path_in_result in destinations):
            return None
        slots_of_calls = tuple(_Slot(path, call, places[call]) for path, call, _ in destinations)
        return _Parts(sample, slots_of_calls, [inputs[slot.call][0] for slot in slots_of_calls])

    def _proven_columnar(self, records: Alike) -> _Columnar | None:
        """Compare our collation of the other fields with the real one once, as for a gathered batch."""
        body, plan = memoryview(bytearray(records.example)), self._plan_for(records.layout)
        value = deserialize(records.layout, body, plan_for=lambda _: plan)
        parts = self._taken_apart(value)
        if parts is None:
            return None
        if self.fusion.split is None:
            destinations, rest = None, plan.root
            image_nodes = [node for node in pixels.root_and_fields(plan.root) if id(node) in plan.images]
        else:
            destinations, rest = Stored(*value).plan, Stored(*plan.root[1]).sample
            image_nodes = [inputs_of_calls(plan.root)[slot.call] for slot in parts.slots]
        collate = columns.collator_with_holes(plan, rest, plan.images, as_worker=self._as_worker)
        if collate is None or difference(
            collate(columns.SeparateBodies([body] * 2)), default_collate([parts.rest] * 2)
        ):
            return None
        return _Columnar(plan, destinations, collate, parts.slots, image_nodes)
