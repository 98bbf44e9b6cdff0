"""Builders for `Fetcher.fetch`: they make a batch's samples, or the collated batch, a field at a time."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from torch.utils.data import default_collate

from worker_cache._codec import columns, layout, rows
from worker_cache._codec.compare import difference
from worker_cache._codec.deserialize import Plan, deserialize
from worker_cache._codec.layout import Kind, Node
from worker_cache._errors import CacheError
from worker_cache._records.fetch import Alike

_MOST_LAYOUTS, _LARGEST_TRIED = 256, 1 << 20


def split_into_samples(records: Alike) -> list[Any] | None:
    """For samples that are dropped together: their arrays do not overlap, but share one allocation."""
    with contextlib.suppress(CacheError, LookupError, TypeError, ValueError):  # a malformed layout, or a lost class
        split = rows.splitter(records.layout)
        return None if split is None else list(split(records.bodies))
    return None


class Gather:
    """Makes the batch that `default_collate` would, without making its samples. Several threads may call it."""

    def __init__(self, *, as_worker: bool) -> None:
        self._as_worker = as_worker
        self._collators: dict[bytes, columns.Collator | None] = {}

    def __call__(self, records: Alike) -> Any:
        try:
            collate = self._collators[records.layout]
        except KeyError:
            if len(self._collators) >= _MOST_LAYOUTS:
                self._collators.clear()
            collate = self._collators[records.layout] = self._proven_collator(records)
        return None if collate is None else collate(records.bodies)

    def _proven_collator(self, records: Alike) -> columns.Collator | None:
        """Compare our collation with the real one once, because torch has rules of its own and users can add more."""
        try:
            packed, body = _small_example(records)
            collate = columns.collator(packed, as_worker=self._as_worker)
            if collate is None:
                return None
            expected = default_collate([deserialize(packed, body)] * 2)
            is_same = difference(collate(columns.SeparateBodies([body] * 2)), expected) is None
            return columns.collator(records.layout, as_worker=self._as_worker) if is_same else None
        except Exception:  # the samples will be collated one by one, which raises the error where torch would
            return None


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
