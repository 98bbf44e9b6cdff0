"""Keys in, checked records out. Whatever is served from a cache, in any form, is read through `Fetcher.fetch`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from worker_cache._cache.back_off import BackOff
from worker_cache._codec.columns import Bodies, MappedBodies, SeparateBodies
from worker_cache._disk import record
from worker_cache._disk.folder import Folder
from worker_cache._disk.record import Record
from worker_cache._errors import CacheError, DamageError
from worker_cache._store.protocol import Block, Key, Store
from worker_cache._system import limits

#: Dense keys as an array, which spares making an object for each.
Positions = NDArray[np.int64]
Keys = Sequence[Key] | Positions


class Alike(NamedTuple):
    """Records of one layout. The bodies may lie in a mapped file, so whatever is built from them must be a copy."""

    layout: bytes
    bodies: Bodies
    #: Starts with the first body.
    example: memoryview


#: Makes one thing, such as a collated batch, from all the records. It returns None if it cannot.
Builder = Callable[[Alike], Any]


class Outdated(NamedTuple):
    """A whole record whose source files are not as they were."""

    was_tracked: bool


class Fetched(NamedTuple):
    #: What the builder made. If it is None, `records` has a private record, or None, for each key.
    built: Any
    records: list[Record | None]
    #: By place among the keys, why a record that is stored was left out.
    problems: dict[int, DamageError | Outdated]


class _Checksummed:
    """Which records of one revision of a mapped file have passed their checksum, so that later epochs can skip it."""

    def __init__(self, revision: Hashable = None) -> None:
        self.revision = revision
        self._marks: Positions = np.zeros(0, np.int64)

    @staticmethod
    def marks_of(block: Block, layout: bytes) -> Positions:
        """A number for each record that stands for its place in the file and for its layout."""
        return block.starts ^ (block.lengths << 32) ^ (xxh3_64_intdigest(layout) >> 1)

    def lacks(self, keys: Positions, marks: Positions) -> NDArray[np.bool_]:
        try:
            unknown: NDArray[np.bool_] = self._marks.take(keys) != marks
        except IndexError:
            grown = np.zeros(2 * int(keys.max()) + 1, np.int64)
            grown[: len(self._marks)] = self._marks
            self._marks = grown
            unknown = grown.take(keys) != marks
        return unknown

    def add(self, keys: Positions, marks: Positions) -> None:
        with contextlib.suppress(IndexError):  # another thread has just put a shorter table in its place
            self._marks[keys] = marks


class Fetcher:
    """Reads one open folder, from any thread. It raises what the store raises."""

    def __init__(self, store: Store, seed: int) -> None:
        self._store, self._seed = store, seed
        #: Whether the last batch had to come from the disk, and not from the page cache.
        self.is_cold = True
        self._blocks = BackOff()
        self._checksummed = _Checksummed()

    def fetch(self, keys: Keys, stamps: list[int] | None = None, build: Builder | None = None) -> Fetched:
        """The records that are whole and, if `stamps` are given, that have these stamps.

        If all of them are there and have one layout, `build` gets them together.
        """
        if len(keys) == 1 and build is None:
            return self._one_by_one(as_list(keys), stamps, None)
        before = limits.blocks_read()
        # Asking costs a system call for each record, so it is done only while reads really reach the disk.
        if self.is_cold:
            self._store.will_need(as_list(keys))
        built = None
        if build is not None and isinstance(keys, np.ndarray) and self._blocks.is_due():
            built = self._as_a_block(keys, stamps, build, before)
        fetched = self._one_by_one(as_list(keys), stamps, build) if built is None else Fetched(built, [], {})
        self._note_disk_reads(before)
        return fetched

    def read_ahead(self, keys: Sequence[Key]) -> None:
        """Ask the disk for records that some process is about to fetch."""
        before = limits.blocks_read()
        self._store.will_need(keys)
        self._note_disk_reads(before)

    def _note_disk_reads(self, before: int) -> None:
        self.is_cold = limits.blocks_read() > before
        if self.is_cold:
            # Pages have been dropped from memory, and what comes back from the disk may not be what was checked.
            self._checksummed = _Checksummed()

    def _one_by_one(self, keys: Sequence[Key], stamps: list[int] | None, build: Builder | None) -> Fetched:
        records: list[Record | None] = [None] * len(keys)
        problems: dict[int, DamageError | Outdated] = {}
        parse, seed = record.parse, self._seed
        for place, raw in enumerate(self._store.read(keys)):
            if raw is None:
                continue
            try:
                found = parse(raw, keys[place], seed)
            except DamageError as error:
                problems[place] = error
                continue
            if stamps is None or found.stamp == stamps[place]:
                records[place] = found
            else:
                problems[place] = Outdated(was_tracked=bool(found.stamp))
        return Fetched(None if build is None else _built_from(records, build), records, problems)

    def _as_a_block(self, keys: Positions, stamps: list[int] | None, build: Builder, blocks_before: int) -> Any:
        """Build from the records where they lie. None if they must be read one by one, which finds what is wrong."""
        block = self._store.read_block(keys)
        if block is None:
            return None
        start = int(block.starts[0])
        first = block.data.data[start : start + int(block.lengths[0])]
        layout = record.unchecked_layout(first)
        try:
            skipped = self._check(block, keys, layout)
            if stamps is not None and record.stamps_in(block) != stamps:
                return None
            built = build(Alike(layout, MappedBodies(block.data, block.starts), first))
            if skipped and limits.blocks_read() > blocks_before:
                self._check(block._replace(revision=None), keys, layout)
        except DamageError:
            return None
        except _Unlike:
            built = None
        self._blocks.note(worked=built is not None)
        return built

    def _check(self, block: Block, keys: Positions, layout: bytes) -> bool:
        """Checksum the records that need it, and say whether any did not. Raises DamageError or _Unlike."""
        if block.revision is None:
            self._require_alike(block, keys, layout)
            return False
        known = self._checksummed
        if known.revision != block.revision:
            known = self._checksummed = _Checksummed(block.revision)
        marks = known.marks_of(block, layout)
        new = known.lacks(keys, marks)
        if not new.any():
            return True
        self._require_alike(Block(block.data, block.starts[new], block.lengths[new]), keys[new], layout)
        known.add(keys, marks)
        return not new.all()

    def _require_alike(self, block: Block, keys: Positions, layout: bytes) -> None:
        first = record.parse_alike(block, keys, self._seed)
        if first is None or first.layout != layout:
            raise _Unlike


class _Unlike(Exception):
    """The records of a block are whole, but are compressed or differ in layout."""


def _built_from(records: list[Record | None], build: Builder) -> Any:
    present = [each for each in records if each is not None]
    if len(present) < len(records) or len({each.layout for each in present}) != 1:
        return None
    try:
        bodies = [each.body() for each in present]
    except CacheError:  # the package for its compression is missing, or it does not decompress
        return None
    return build(Alike(present[0].layout, SeparateBodies(bodies), bodies[0]))


def as_list(keys: Keys) -> Sequence[Key]:
    return keys.tolist() if isinstance(keys, np.ndarray) else keys  # type: ignore[no-any-return, unused-ignore]


_fetchers: weakref.WeakKeyDictionary[Folder, Fetcher] = weakref.WeakKeyDictionary()


def fetcher_of(folder: Folder) -> Fetcher:
    """All readers of a folder in this process share one, for as long as the folder is open."""
    return _fetchers.get(folder) or _fetchers.setdefault(folder, Fetcher(folder.store, folder.seed))
