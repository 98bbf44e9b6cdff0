"""Fetches a batch whose records lie in several caches, as those of a `ConcatDataset` do.

Each record first comes through its own cache's fetch, which checks it. After that only its place in the mapped file is
needed, so a batch costs about as much from a hundred caches as from one, and holds none of their files open.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from worker_cache._cache.cache import Cache
from worker_cache._cache.fetch import (
    MOST_REMEMBERED,
    Builder,
    Checked,
    Positions,
    built_from,
    built_from_block,
    fetcher_of,
)
from worker_cache._cache.shared_state import Tally
from worker_cache._cache.source import Source
from worker_cache._codec.arrays import Bytes
from worker_cache._disk.record import Record
from worker_cache._store.protocol import Block
from worker_cache._system import files, limits, mappings

#: Up to this many files are asked for their revision in every batch. More are asked this often.
_FEW_FILES, _SECONDS_BETWEEN_LOOKS = 16, 0.02
_AS_RECORDS = Builder(lambda alike: None, list)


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
        self._example: Record | None = None
        self._next_look = 0.0
        self._mutex = threading.Lock()
        self._tally = Tally([part.cache.shared for part in parts])
        self.count_hits = self._tally.add

    def begin_epoch(self) -> None:
        self._next_look = 0.0

    def fetch(self, parts: Positions, keys: Positions, build: Builder) -> Any:
        """What the builder makes of these keys of these parts, or None."""
        if not self._remembers:
            return self._part_by_part(parts, keys, build)
        before = limits.blocks_read()
        with self._mutex:
            self._forget_changed_files()
            addresses, lengths, are_alike = self._rows[self._first_rows[parts] + keys].T
            mapped = list(self._mapped.values())  # this keeps the addresses good
        if np.count_nonzero(lengths) == len(keys):
            example = self._example if np.count_nonzero(are_alike) == len(keys) else None
            block = Block(mappings.address_space(), addresses - mappings.LOWEST_ADDRESS, lengths)
            built = built_from_block(Checked(block, example), keys, None, build)
            if limits.blocks_read() == before:
                return built
            # What has come from the disk anew may not be what was checked.
            with self._mutex:
                for number in list(self._mapped):
                    self._forget(number)
        del mapped
        return self._part_by_part(parts, keys, build)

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

    def _part_by_part(self, parts: Positions, keys: Positions, build: Builder) -> Any:
        records: list[Record | None] = [None] * len(keys)
        for number in np.unique(parts).tolist():
            part, places = self.parts[number], np.flatnonzero(parts == number)
            folder, own_keys = part.cache.location.folder(), keys[places]
            if folder is None or folder.generation != part.generation:
                return None
            found = part.cache.fetch(part.source, folder, own_keys, own_keys, _AS_RECORDS).built
            if found is None:
                return None
            for place, record in zip(places.tolist(), found, strict=True):
                records[place] = record
            # Source files have to be looked at on every read.
            remembers = self._remembers and part.source.files is None
            if remembers and (known := fetcher_of(folder).checked_before(own_keys)) is not None:
                self._remember(number, own_keys, folder.store.data_path, *known)
        return built_from(records, build)

    def _remember(self, number: int, keys: Positions, path: Path, revision: Hashable, checked: Checked) -> None:
        with self._mutex:
            mapped = self._mapped.setdefault(number, _Mapped(path, revision, checked.block.data))
            if mapped.revision != revision:
                return
            example = self._example = self._example or checked.example
            rows = self._first_rows[number] + keys
            self._rows[rows, 0] = checked.block.starts + mapped.data.ctypes.data
            self._rows[rows, 1] = checked.block.lengths
            self._rows[rows, 2] = bool(example and checked.example and checked.example.layout == example.layout)
