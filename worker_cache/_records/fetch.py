"""Keys in, checked records out. Whatever is served from one cache, in any form, is read through a `Fetcher`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker_cache._batching.windows import LARGE, Windows
from worker_cache._cache.back_off import BackOff
from worker_cache._codec.columns import Bodies, MappedBodies, SeparateBodies
from worker_cache._errors import CacheError, DamageError
from worker_cache._records.disk import record
from worker_cache._records.disk.folder import Folder
from worker_cache._records.disk.record import Record
from worker_cache._records.stores.protocol import Block, Key, Store
from worker_cache._system import limits

#: Dense keys as an array, which spares making an object for each.
Positions = NDArray[np.int64]
Keys = Sequence[Key] | Positions
#: Records with higher keys are checked on every read, because a table for them could be too large to make.
MOST_REMEMBERED = 1 << 26


class Alike(NamedTuple):
    """Records of one layout. The bodies may lie in a mapped file, so whatever is built from them must be a copy."""

    layout: bytes
    bodies: Bodies
    #: A body of this layout.
    example: memoryview


class Builder(NamedTuple):
    """Makes one thing, such as a collated batch, from all the records. A function returns None if it cannot."""

    from_alike: Callable[[Alike], Any]
    #: The slower way, for records of any layouts. They too may lie in a mapped file.
    from_records: Callable[[list[Record]], Any] | None = None


class Outdated(NamedTuple):
    """A whole record whose source files are not as they were."""

    was_tracked: bool


class Fetched(NamedTuple):
    #: What the builder made. If it is None, `records` has a private record, or None, for each key.
    built: Any
    records: list[Record | None]
    #: By place among the keys, why a record that is stored was left out.
    problems: dict[int, DamageError | Outdated]


class Checked(NamedTuple):
    """Records that have passed their checksum."""

    block: Block
    #: One of them, or one like them, if they are known to have one layout.
    example: Record | None


class _Checksummed:
    """Where the records are that have passed their checksum, in one revision of a mapped file."""

    def __init__(self, revision: Hashable, data: NDArray[np.uint8]) -> None:
        self.revision, self._data = revision, data
        #: The first example that any thread has added.
        self._examples: list[Record] = []
        #: For each key a start, a length, and 1 if it has the example's layout. The length is 0 until it is checked.
        self._extents: Positions = np.zeros((0, 3), np.int64)

    def find(self, keys: Positions) -> Checked | None:
        """None unless every one of these records has been checked."""
        try:
            starts, lengths, are_alike = self._extents.take(keys, axis=0).T
        except IndexError:
            return None
        if np.count_nonzero(lengths) < len(keys):
            return None
        example = self._examples[0] if np.count_nonzero(are_alike) == len(keys) else None
        return Checked(Block(self._data, starts, lengths), example)

    def add(self, keys: Positions, checked: Checked) -> None:
        extents, needed = self._extents, int(keys.max()) + 1
        if needed > MOST_REMEMBERED:
            return
        if needed > len(extents):
            # Rows of zeros take no memory until they are written to.
            grown, used = np.zeros((2 * needed, 3), np.int64), np.flatnonzero(extents[:, 1])
            grown[used] = extents[used]
            extents = self._extents = grown
        if checked.example is not None:
            self._examples.append(checked.example)
            del self._examples[1:]
        layout = checked.example and checked.example.layout
        # The length comes last, because another thread takes it for the sign that the rest is there.
        extents[keys, 0] = checked.block.starts
        extents[keys, 2] = layout is not None and layout == self._examples[0].layout
        extents[keys, 1] = checked.block.lengths


class Fetcher:
    """Reads one open folder, from any thread. It raises what the store raises."""

    def __init__(self, store: Store, seed: int) -> None:
        self._store, self._seed = store, seed
        #: Whether the last batch had to come from the disk, and not from the page cache.
        self.is_cold = True
        self._blocks = BackOff()
        self._may_hold_large_records = True
        self._checksummed: _Checksummed | None = None

    def fetch(self, keys: Keys, stamps: list[int] | None = None, build: Builder | None = None) -> Fetched:
        """The records that are whole and, if `stamps` are given, that have these stamps.

        If all of them are there, `build` gets them together.
        """
        if len(keys) == 1 and build is None:
            return self._one_by_one(as_list(keys), stamps, None)
        before = limits.blocks_read()
        # Asking costs a system call for each record, so it is done only while reads really reach the disk.
        if self.is_cold:
            self._store.will_need(as_list(keys))
        if build is not None and isinstance(keys, np.ndarray):
            revision, known = self._store.revision(), self._checksummed
            if known is not None and known.revision == revision and (checked := known.find(keys)) is not None:
                built = built_from_block(checked, keys, stamps, build)
                # If that had to read from the disk, these are no longer the bytes that were checked.
                if not self._note_disk_reads(before) and built is not None:
                    return Fetched(built, [], {})
            if self._blocks.is_due() and (built := self._as_a_block(keys, stamps, build, revision)) is not None:
                self._note_disk_reads(before)
                return Fetched(built, [], {})
        fetched = self._one_by_one(as_list(keys), stamps, build)
        self._note_disk_reads(before)
        return fetched

    def fetch_lending(self, keys: Sequence[Key], stamps: list[int] | None, windows: Windows) -> Fetched:
        """The same, but large records are lent through `windows`, and not copied."""
        lent: dict[int, Record] = {}
        if self._may_hold_large_records:
            file, extents = self._store.locate(keys)
            for place, extent in enumerate(extents):
                with contextlib.suppress(DamageError, OSError):  # the usual way finds out what is wrong
                    if extent is not None and extent[1] >= LARGE:
                        lent[place] = windows.open(file, extent, keys[place], self._seed)
        if lent:
            rest = [
                place
                for place in range(len(keys))
                if place not in lent or (stamps and stamps[place] != lent[place].stamp)
            ]
            others = self._one_by_one(
                [keys[place] for place in rest], stamps and [stamps[place] for place in rest], None
            )
            records = {**lent, **dict(zip(rest, others.records, strict=True))}
            return Fetched(None, [records[place] for place in range(len(keys))], {})
        fetched = self.fetch(keys, stamps)
        sizes = [each.size for each in fetched.records if each is not None]
        self._may_hold_large_records = max(sizes) >= LARGE if sizes else self._may_hold_large_records
        return fetched

    def read_ahead(self, keys: Sequence[Key]) -> bool:
        """Ask the disk for records that some process is about to fetch. Returns whether any had to be read."""
        before = limits.blocks_read()
        self._store.will_need(keys)
        return self._note_disk_reads(before)

    def _note_disk_reads(self, before: int) -> bool:
        is_cold = self.is_cold = limits.blocks_read() > before
        if is_cold:
            # Pages have been dropped from memory, and what comes back from the disk may not be what was checked.
            self._checksummed = None
        return is_cold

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
        return Fetched(None if build is None else built_from(records, build), records, problems)

    def _as_a_block(self, keys: Positions, stamps: list[int] | None, build: Builder, revision: Hashable) -> Any:
        """Build from the records where they lie. None if they must be read one by one, which finds what is wrong."""
        block = self._store.read_block(keys)
        try:
            if block is None:
                return None
            checked = Checked(block, record.parse_alike(block, keys, self._seed))
        except DamageError:
            return None
        if revision is not None:
            known = self._checksummed
            if known is None or known.revision != revision:
                known = self._checksummed = _Checksummed(revision, block.data)
            known.add(keys, checked)
        built = built_from_block(checked, keys, stamps, build)
        self._blocks.note(worked=built is not None)
        return built


def built_from_block(checked: Checked, keys: Positions, stamps: list[int] | None, build: Builder) -> Any:
    block, example = checked
    if stamps is not None and record.stamps_in(block) != stamps:
        return None
    built = None if example is None else build.from_alike(Alike(example.layout, MappedBodies(*block), example.stored))
    if built is None and build.from_records is not None:
        return build.from_records(record.records_in(block, keys))
    return built


def built_from(records: list[Record | None], build: Builder) -> Any:
    present = [each for each in records if each is not None]
    if len(present) < len(records):
        return None
    if build.from_records is not None:
        return build.from_records(present)
    if len({each.layout for each in present}) != 1:
        return None
    try:
        bodies = [each.body() for each in present]
    except CacheError:  # the package for its compression is missing, or it does not decompress
        return None
    return build.from_alike(Alike(present[0].layout, SeparateBodies(bodies), bodies[0]))


def as_list(keys: Keys) -> Sequence[Key]:
    return keys.tolist() if isinstance(keys, np.ndarray) else keys  # type: ignore[no-any-return, unused-ignore]


_fetchers: weakref.WeakKeyDictionary[Folder, Fetcher] = weakref.WeakKeyDictionary()


def fetcher_of(folder: Folder) -> Fetcher:
    """All readers of a folder in this process share one, for as long as the folder is open."""
    return _fetchers.get(folder) or _fetchers.setdefault(folder, Fetcher(folder.store, folder.seed))
