"""Makes the batch that `default_collate` would, a field at a time, without building its samples."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import default_collate

from worker_cache._batching.fused import whole_batches
from worker_cache._batching.fused.fusion import Fusion, inputs_of_calls
from worker_cache._batching.fused.programs import Batch
from worker_cache._batching.fused.stored_images import StoredImage
from worker_cache._batching.fused.whole_batches import Target
from worker_cache._codec import columns, layout, small_samples
from worker_cache._codec.arrays import Allocate
from worker_cache._codec.columns import Bodies, Collator
from worker_cache._codec.compare import difference
from worker_cache._codec.deserialize import Plan, deserialize
from worker_cache._codec.layout import Kind, Node
from worker_cache._codec.pixels import PixelPlan
from worker_cache._errors import CacheError
from worker_cache._records.disk.record import Record
from worker_cache._records.found import BatchBodies
from worker_cache._source import placeholders
from worker_cache._source.placeholders import Path
from worker_cache._source.plans import unpack_plan
from worker_cache._source.split import Stored
from worker_cache._torch import loaders

T = TypeVar("T")

_MOST_LAYOUTS, _LARGEST_TRIED = 1024, 1 << 20
#: Below this size, samples are quicker to build a field at a time.
_SMALL_SAMPLE = 16 << 10


class _Columns(NamedTuple):
    """How to read the bodies of one layout."""

    #: Collates all but the images that are fused.
    collate: Collator
    #: For each of those images, where its result goes and how its pixels are found.
    images: tuple[tuple[Target, StoredImage], ...] = ()


class ColumnCollator:
    """It is worth keeping, because it tries each layout once. Several threads may call it."""

    def __init__(self, *, as_worker: bool) -> None:
        """`as_worker` says whose collation to match."""
        self._as_worker, self._rules = as_worker, loaders.collate_rules()
        self._by_layout: dict[object, _Columns | None] = {}
        self._plans: dict[object, PixelPlan] = {}

    def is_still_right(self, *, as_worker: bool) -> bool:
        return (as_worker, loaders.collate_rules()) == (self._as_worker, self._rules)

    def collate(
        self, records: BatchBodies, fusion: Fusion | None, batches: Sequence[Batch], allocate: Allocate
    ) -> list[Any] | None:
        """The records are those of all these batches, one after the other. None if that has to go sample by sample."""
        bodies = records.bodies if len(records.layouts) == 1 else self._aligned(records, fusion)
        way = None if bodies is None else self._columns_for(records, fusion)
        if way is None or bodies is None or not all(batch.size for batch in batches):
            return None
        rendered = {}
        for (path, call, _), stored in way.images:
            found = stored.found_in(bodies)
            results = None if found is None or fusion is None else call.render(fusion, *found, batches, allocate)
            if results is None:
                return None
            rendered[path] = results
        collated = [way.collate(own, allocate) for own in bodies.split([batch.size for batch in batches])]
        for path, results in rendered.items():
            pairs = zip(collated, results, strict=True)
            collated = [placeholders.put_in(batch, path, images.stacked()) for batch, images in pairs]
        return collated

    def small_samples(self, records: BatchBodies) -> list[Any] | None:
        """For samples that only transforms and the default collation get to see, because they share their memory."""
        example = records.record_at(0) if len(records.layouts) == 1 else None
        if example is None or example.size >= _SMALL_SAMPLE:
            return None
        with contextlib.suppress(CacheError, LookupError, TypeError, ValueError):  # a malformed layout, or a lost class
            split = small_samples.splitter(example.layout)
            return None if split is None else list(split(records.bodies))
        return None

    def _aligned(self, records: BatchBodies, fusion: Fusion | None) -> Bodies | None:
        """Bodies of several layouts, if those differ only in what fused steps do not read."""
        plan_for = None if fusion is None else fusion.plan_for
        if plan_for is None:
            return None
        first, starts = None, {}
        for layout_digest, place in dict(zip(records.layouts, range(len(records.layouts)), strict=True)).items():
            plan = self._plans.get((layout_digest, plan_for))
            if plan is None:
                if (record := records.record_at(place)) is None:
                    return None
                plan = _remember(self._plans, (layout_digest, plan_for), plan_for(record.layout))
            rest, starts[layout_digest] = plan.apart_from_info
            first = first or rest
            if rest != first:
                return None
        return records.bodies.with_own_starts(list(map(starts.__getitem__, records.layouts)))

    def _columns_for(self, records: BatchBodies, fusion: Fusion | None) -> _Columns | None:
        """For the layout of the first record."""
        key = records.layouts[0], fusion and fusion.plan_for
        try:
            return self._by_layout[key]
        except KeyError:
            example = records.record_at(0)
        if example is None:
            return None
        try:
            way = self._plain_columns(example) if fusion is None else self._fused_columns(example, fusion)
        except Exception:  # the samples will be collated one by one, which raises the error where torch would
            way = None
        return _remember(self._by_layout, key, way)

    def _plain_columns(self, example: Record) -> _Columns | None:
        packed, body = _small_example(example)
        small, plan = Plan(packed), Plan(example.layout)
        if not _agrees(columns.collator(small, small.root, (), self._as_worker), body, deserialize(packed, body)):
            return None
        collate = columns.collator(plan, plan.root, (), self._as_worker)
        return None if collate is None else _Columns(collate)

    def _fused_columns(self, example: Record, fusion: Fusion) -> _Columns | None:
        body, plan_for = memoryview(bytearray(example.body())), fusion.plan_for
        parts = whole_batches.taken_apart(fusion, deserialize(example.layout, body, plan_for=plan_for))
        targets = None if parts is None else parts.targets()
        if parts is None or not targets or plan_for is None or any(call.scene.annotations for call in parts.calls):
            return None
        plan = plan_for(example.layout)
        if fusion.split is None:
            rest, image_nodes = plan.root, [_node_at(plan.root, target.field) for target in targets]
        else:
            firsts = unpack_plan(parts.split_plan or b"").calls_that_hold_the_inputs()
            if firsts is None or any(call.scene.image for call in parts.calls):
                return None
            rest = Stored(*plan.root[1]).sample
            image_nodes = [inputs_of_calls(plan.root)[firsts[target.call.number]][0] for target in targets]
        holes = [target.path for target in targets]
        collate = columns.collator(plan, rest, {id(_node_at(rest, path)) for path in holes}, self._as_worker)
        if collate is None or not _agrees(collate, body, parts.with_holes(), holes):
            return None
        images = [StoredImage(plan.images[id(node)].place, plan.size, parts.split_plan) for node in image_nodes]
        return _Columns(collate, tuple(zip(targets, images, strict=True)))


def _node_at(node: Node, path: Path) -> Node:
    for key in path:
        build = columns.builder(node)
        if build is None:
            raise columns.NotColumnar
        node = build(node[-1])[key]
    return node


def _remember(memo: dict[object, T], key: object, value: T) -> T:
    if len(memo) >= _MOST_LAYOUTS:
        memo.clear()
    memo[key] = value
    return value


def _agrees(collate: Collator | None, body: memoryview, sample: Any, holes: Sequence[Path] = ()) -> bool:
    """Compare our collation with the real one once, because torch has rules of its own and users can add more."""
    if collate is None:
        return False
    real = default_collate([sample] * 2)
    for path in holes:
        real = placeholders.put_in(real, path, placeholders.HOLE)
    return difference(collate(Bodies.of([body] * 2), None), real) is None


def _small_example(example: Record) -> tuple[bytes, memoryview]:
    """A layout and a body. The rules go by type, so a large sample is tried with tiny arrays of zeros in its place."""
    if example.size <= _LARGEST_TRIED:
        return example.layout, memoryview(bytearray(example.body()))
    packed = layout.pack(_shrunk(layout.unpack(example.layout)))
    return packed, memoryview(bytearray(Plan(packed).size))


def _shrunk(node: Node) -> Node:
    if node[0] in (Kind.ARRAY, Kind.TENSOR):
        shape, strides = [min(size, 2) for size in node[2]], node[3]
        # The dimensions keep their order in memory.
        steps = strides and [
            math.prod(size for size, other in zip(shape, strides, strict=True) if other < own) for own in strides
        ]
        return [*node[:2], shape, steps, *node[4:]]
    return node if columns.builder(node) is None else [*node[:-1], list(map(_shrunk, node[-1]))]
