"""The records of one batch, wherever they came from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from worker_cache._codec.arrays import Bytes
from worker_cache._codec.columns import Bodies
from worker_cache._errors import CacheError, DamageError
from worker_cache._records.disk import record
from worker_cache._records.disk.record import Record
from worker_cache._records.mapped_files import MappedFile
from worker_cache._records.rows import Numbers, Rows, as_list
from worker_cache._records.stores.protocol import Key

#: Stands for the layout of a compressed record, whose body is not where the record is.
COMPRESSED = 0


class Block(NamedTuple):
    """Checked records in one read-only array, which holds other things too. A length of 0 means that it has none."""

    data: Bytes
    starts: Numbers
    lengths: Numbers
    #: Where each record is in its file.
    offsets: Numbers
    #: The `layout_digest` of each record.
    layouts: Numbers
    #: The files that `data` spans.
    files: Collection[MappedFile]


class BatchBodies(NamedTuple):
    """The bodies of a whole batch. They may lie in a mapped file, so whatever is built from them must be a copy."""

    bodies: Bodies
    #: A digest of each one's layout, or only one if they all have the same.
    layouts: list[int]
    #: Gives the record at a place, to show what its layout is.
    record_at: Callable[[int], Record | None]


class Found:
    """While all the records are in the block, no object is made for any of them."""

    __slots__ = ("_records", "block", "decoded", "missing", "rows", "samples")

    def __init__(self, rows: Rows, block: Block | None, missing: list[int]) -> None:
        self.rows, self.block = rows, block
        #: The places that have no record yet, and those that had to be decoded.
        self.missing = missing
        self.decoded: list[int] = []
        #: By place, the samples that have been built already. One that cannot be cached has no record.
        self.samples: dict[int, Any] = {}
        self._records: dict[int, Record | None] = {}

    def between(self, start: int, stop: int) -> Found:
        """A range of the places, as a batch of its own."""
        block = None
        if self.block is not None:
            data, starts, lengths, offsets, layouts, files = self.block
            cut = slice(start, stop)
            block = Block(data, starts[cut], lengths[cut], offsets[cut], layouts[cut], files)
        part = Found(
            self.rows.between(start, stop), block, [each - start for each in self.missing if start <= each < stop]
        )
        part._records = {place - start: found for place, found in self._records.items() if start <= place < stop}
        return part

    def put(self, place: int, found: Record | None) -> None:
        self._records[place] = found

    def drop(self, place: int) -> None:
        self._records[place] = None
        self.missing.append(place)

    @property
    def is_all_in_block(self) -> bool:
        return self.block is not None and not self._records and not self.missing

    def is_in_block(self, place: int) -> bool:
        return self.block is not None and place not in self._records

    def records(self) -> list[Record | None]:
        records: list[Record | None] = [None] * len(self.rows.keys)
        if self.block is not None:
            extents = self.block.starts.tolist(), self.block.lengths.tolist(), as_list(self.rows.keys)
            records = list(map(functools.partial(_record_in, self.block.data.data), *extents))
        for place, found in self._records.items():
            records[place] = found
        return records

    def record_at(self, place: int) -> Record | None:
        if self.block is None or place in self._records:
            return self._records.get(place)
        extent = self.block.starts.item(place), self.block.lengths.item(place)
        return _record_in(self.block.data.data, *extent, *self.rows.keys_at([place]))

    def bodies(self) -> BatchBodies | None:
        """None unless every place has a record."""
        if self.missing:
            return None
        block, keys = self.block, self.rows.keys
        # A named key with no position has to be compared with the one in its record.
        has_positions = isinstance(keys, np.ndarray) or bytes not in map(type, keys)
        if block is not None and has_positions and not self._records:
            first = block.layouts.item(0)
            layouts = block.layouts.tolist() if np.count_nonzero(block.layouts != first) else [first]
            if COMPRESSED not in layouts:
                return BatchBodies(Bodies(block.data, block.starts, block.lengths), layouts, self.record_at)
        records = [each for each in self.records() if each is not None]
        if len(records) < len(keys):
            return None
        try:
            bodies = Bodies.of([each.body() for each in records])
        except CacheError:  # the package for its compression is missing, or it does not decompress
            return None
        layouts = [layout_digest(each.layout) for each in records]
        return BatchBodies(bodies, layouts if len(set(layouts)) > 1 else layouts[:1], self.record_at)


def layout_digest(layout: bytes) -> int:
    return xxh3_64_intdigest(layout) >> 1 | 1


def _record_in(data: memoryview, start: int, length: int, key: Key) -> Record | None:
    try:
        return record.parse(data[start : start + length], key, None) if length else None
    except DamageError:  # the file has been overwritten since it was checked
        return None
