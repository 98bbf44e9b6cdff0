"""Fetches a batch whose records lie in several caches, as those of a `ConcatDataset` do.

Each record is checksummed once, where it lies in its mapped file. After that only its address is needed, so a batch
costs about as much from a hundred caches as from one, and holds none of their files open.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from worker_cache._cache.cache import Cache
from worker_cache._codec.arrays import Bytes
from worker_cache._records.disk import record
from worker_cache._records.disk.folder import Folder
from worker_cache._records.disk.record import Record
from worker_cache._records.fetch import (
    MOST_REMEMBERED,
    Builder,
    Checked,
    Positions,
    built_from,
    built_from_block,
)
from worker_cache._records.location import FAULTS
from worker_cache._records.shared_state import Tally
from worker_cache._records.stores.protocol import Block
from worker_cache._system import files, limits, mappings
from worker_cache._validity.source import Source

#: Up to this many files are asked for their revision in every batch. More are asked this often.
_FEW_FILES, _SECONDS_BETWEEN_LOOKS = 16, 0.02


class Part(NamedTuple):
    """A cache that is trusted in this generation of its folder."""

    cache: Cache
    source: Source
    generation: Hashable
    #: Its keys are below this.
    length: int


class _Mapped(NamedTuple):
    path: Path
    revision: Hashable
    data: Bytes


class JointFetcher:
    """Any thread may call it."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self._first_rows = np.array([0, *itertools.accumulate(part.length for part in parts)], np.int64)
        self._remembers = bool(self._first_rows[-1] <= MOST_REMEMBERED)
        #: For each key of each part: its address, its length, and 1 if it has the example's layout.
        self._rows: Positions = np.zeros((self._first_rows[-1] * self._remembers, 3), np.int64)
        self._mapped: dict[int, _Mapped] = {}
        #: An array over all of those mappings, with its address.
        self._span: tuple[int, Bytes] | None = None
        #: The parts with a record that has no lasting place, such as a small one in LMDB.
        self._unmappable: set[int] = set()
        self._example: Record | None = None
        self._next_look = 0.0
        self._mutex = threading.Lock()
        self._tally = Tally([part.cache.shared for part in parts])
        self.count_hits = self._tally.add

    def begin_epoch(self) -> None:
        self._next_look = 0.0
        self._unmappable.clear()

    def fetch(self, parts: Positions, keys: Positions, build: Builder) -> Any:
        """What the builder makes of these keys of these parts, or None."""
        if not self._remembers:
            return self._part_by_part(parts, keys, build)
        before = limits.blocks_read()
        with self._mutex:
            self._forget_changed_files()
            addresses, lengths, are_alike = self._rows[self._first_rows[parts] + keys].T
            if self._span is None:
                self._span = mappings.span_of([mapped.data for mapped in self._mapped.values()])
            start, span = self._span
        if np.count_nonzero(lengths) == len(keys):
            example = self._example if np.count_nonzero(are_alike) == len(keys) else None
            built = self._built(Checked(Block(span, addresses - start, lengths), example), keys, build)
            if limits.blocks_read() == before:
                return built
            # What has come from the disk anew may not be what was checked.
            with self._mutex:
                for number in list(self._mapped):
                    self._forget(number)
        return self._part_by_part(parts, keys, build)

    @staticmethod
    def _built(checked: Checked, keys: Positions, build: Builder) -> Any:
        built = built_from_block(checked, keys, None, build)
        # Records of several caches may be alike without being known to be, as when they are compressed.
        return built_from([*record.records_in(checked.block, keys)], build) if built is None else built

    def _forget_changed_files(self) -> None:
        now = time.monotonic()
        if len(self._mapped) > _FEW_FILES and now < self._next_look:
            return
        self._next_look = now + _SECONDS_BETWEEN_LOOKS * max(len(self._mapped) / 100, 1)
        for number, mapped in list(self._mapped.items()):
            if files.revision_at(mapped.path) != mapped.revision:
                self._forget(number)

    def _forget(self, number: int) -> None:
        rows = self._rows[self._first_rows[number] : self._first_rows[number + 1]]
        rows[np.flatnonzero(rows[:, 1])] = 0
        del self._mapped[number]
        self._span = None

    def _part_by_part(self, parts: Positions, keys: Positions, build: Builder) -> Any:
        places_of: dict[int, list[int]] = collections.defaultdict(list)
        for place, number in enumerate(parts.tolist()):
            places_of[number].append(place)
        all_keys = keys.tolist()
        records: list[Record | None] = [None] * len(keys)
        for number, places in places_of.items():
            part, own_keys = self.parts[number], [all_keys[place] for place in places]
            folder = part.cache.location.folder()
            if folder is None or folder.generation != part.generation:
                return None
            for place, found in zip(places, self._records(number, folder, own_keys), strict=True):
                records[place] = found
        return built_from(records, build)

    def _records(self, number: int, folder: Folder, keys: list[int]) -> Sequence[Record | None]:
        part = self.parts[number]
        # Source files have to be looked at on every read.
        if self._remembers and part.source.files is None and number not in self._unmappable:
            with contextlib.suppress(*FAULTS):  # the cache's own fetch reports it
                if (records := self._mapped_records(number, folder, keys)) is not None:
                    return records
        return part.cache.fetch(part.source, folder, keys, keys).records

    def _mapped_records(self, number: int, folder: Folder, keys: list[int]) -> list[Record] | None:
        """Check the records where they lie, and remember their places."""
        file, extents = folder.store.locate(keys)
        stat = file.stat()
        revision = files.revision(stat)
        found = [extent for extent in extents if extent is not None and sum(extent) <= stat.st_size]
        if len(found) < len(keys):
            self._unmappable.add(number)
        if revision is None or len(found) < len(keys):
            return None
        with self._mutex:
            if number in self._mapped and self._mapped[number].revision != revision:
                self._forget(number)
            if number not in self._mapped:
                self._mapped[number] = _Mapped(
                    folder.store.data_path, revision, mappings.map_for_reading(file, stat.st_size)
                )
                self._span = None
            mapped, first_row, records = self._mapped[number], self._first_rows[number], []
            data, address = mapped.data.data, mapped.data.ctypes.data
            for key, (offset, length) in zip(keys, found, strict=True):
                file.will_need(offset, length)
                records.append(record.parse(data[offset : offset + length], key, folder.seed))
                self._rows[first_row + key] = address + offset, length, self._is_like_the_example(records[-1])
        return records

    def _is_like_the_example(self, found: Record) -> bool:
        if found.method:
            return False
        self._example = self._example or found
        return found.layout == self._example.layout
