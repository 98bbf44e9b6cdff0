"""Makes the batch that `default_collate` would, a field at a time, from records of one layout. No sample is built."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from worker_cache._batching.fused import whole_batches
from worker_cache._batching.fused.fusion import Fusion, inputs_of_calls
from worker_cache._batching.fused.whole_batches import Target
from worker_cache._codec import columns, layout, pixels
from worker_cache._codec.arrays import Allocate
from worker_cache._codec.columns import Bodies, Collator
from worker_cache._codec.compare import difference
from worker_cache._codec.deserialize import Plan, deserialize
from worker_cache._codec.layout import Kind, Node
from worker_cache._codec.pixels import PixelColumns
from worker_cache._records.found import Alike
from worker_cache._source import placeholders
from worker_cache._source.split import Stored

_MOST_LAYOUTS, _LARGEST_TRIED = 256, 1 << 20


class _Columns(NamedTuple):
    """How to read the bodies of one layout."""

    #: The bytes that each body must have.
    size: int
    #: Collates all but the images that are fused.
    collate: Collator
    #: For each of those images, where its result goes and how its pixels are found.
    targets: tuple[Target, ...] = ()
    images: tuple[Callable[[Bodies], PixelColumns | None], ...] = ()
    #: For a split sample, what `Stored.plan` must be in every body.
    split_plan: bytes | None = None


class ColumnCollator:
    """Several threads may call it."""

    def __init__(self, *, as_worker: bool) -> None:
        self._as_worker = as_worker
        self._by_layout: dict[tuple[bytes, object], _Columns | None] = {}

    def collate(self, records: Alike, fusion: Fusion | None, seed: int, allocate: Allocate) -> Any:
        """None for a batch that has to be made sample by sample."""
        way, bodies = self._columns_for(records, fusion), records.bodies
        if way is None or not bodies.have_at_least(way.size):
            return None
        # `Stored.plan` is the first field of its body.
        if way.split_plan is not None and bodies.common_text(0, way.size) != way.split_plan:
            return None
        batch = way.collate(bodies, allocate)
        if fusion is None:
            return batch
        images = [find(bodies) for find in way.images]
        rendered = whole_batches.render(fusion, way.targets, images, len(bodies), seed, allocate)
        if rendered is None:
            return None
        for target, results in zip(way.targets, rendered, strict=True):
            batch = placeholders.put_in(batch, target.path, results.stacked())
        return batch

    def _columns_for(self, records: Alike, fusion: Fusion | None) -> _Columns | None:
        key = records.layout, fusion and fusion.plan_for
        try:
            return self._by_layout[key]
        except KeyError:
            pass
        if len(self._by_layout) >= _MOST_LAYOUTS:
            self._by_layout.clear()
        try:
            way = self._plain_columns(records) if fusion is None else self._fused_columns(records, fusion)
        except Exception:  # the samples will be collated one by one, which raises the error where torch would
            way = None
        self._by_layout[key] = way
        return way

    def _plain_columns(self, records: Alike) -> _Columns | None:
        packed, body = _small_example(records)
        small, plan = Plan(packed), Plan(records.layout)
        if not _agrees(columns.collator(small, small.root, (), self._as_worker), body, deserialize(packed, body)):
            return None
        collate = columns.collator(plan, plan.root, (), self._as_worker)
        return None if collate is None else _Columns(plan.size, collate)

    def _fused_columns(self, records: Alike, fusion: Fusion) -> _Columns | None:
        body, plan_for = memoryview(bytearray(records.example)), fusion.plan_for
        parts = whole_batches.taken_apart(fusion, deserialize(records.layout, body, plan_for=plan_for))
        if parts is None or plan_for is None:
            return None
        plan = plan_for(records.layout)
        if fusion.split is None:
            rest, image_nodes = (
                plan.root,
                [node for node in pixels.root_and_fields(plan.root) if id(node) in plan.images],
            )
        else:
            rest = Stored(*plan.root[1]).sample
            image_nodes = [inputs_of_calls(plan.root)[target.call] for target in parts.targets]
        collate = columns.collator(plan, rest, plan.images, self._as_worker)
        if collate is None or not _agrees(collate, body, parts.rest):
            return None
        images = tuple(plan.images[id(node)].columns for node in image_nodes)
        return _Columns(plan.size, collate, parts.targets, images, parts.split_plan)


def _agrees(collate: Collator | None, body: memoryview, sample: Any) -> bool:
    """Compare our collation with the real one once, because torch has rules of its own and users can add more."""
    if collate is None:
        return False
    return difference(collate(Bodies.of([body] * 2), None), default_collate([sample] * 2)) is None


def _small_example(records: Alike) -> tuple[bytes, memoryview]:
    """A layout and a body. The rules go by type, so a large sample is tried with tiny arrays of zeros in its place."""
    if len(records.example) <= _LARGEST_TRIED:
        return records.layout, memoryview(bytearray(records.example))
    packed = layout.pack(_shrunk(layout.unpack(records.layout)))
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
