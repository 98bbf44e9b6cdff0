"""Keys in, checked records out. This is the only place that checksums what is served, or asks a cold disk for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from worker_cache._codec.arrays import Bytes
from worker_cache._errors import DamageError
from worker_cache._records.checked import CheckedRecords, Names
from worker_cache._records.disk import record
from worker_cache._records.disk.folder import Folder
from worker_cache._records.disk.record import Record
from worker_cache._records.found import COMPRESSED, Block, Found, layout_digest
from worker_cache._records.location import FAULTS, Location
from worker_cache._records.mapped_files import MappedFile, MappedFiles, Span, map_data, were_written_to
from worker_cache._records.rows import Numbers, Rows, as_list, dense_limit
from worker_cache._records.sources import Comparison
from worker_cache._records.stores.protocol import Key
from worker_cache._system import limits, mappings
from worker_cache._system.lazy import lazy

T = TypeVar("T")
#: The arguments of `_checksummed`.
_Located = tuple[memoryview, Key, int, int, bool]

#: Below this, copying a record costs no more than the page faults of mapping it.
LARGE_RECORD = 2 << 20
_FEW_RECORDS, _FEW_BYTES = 8, 512 << 10


class DamagedWhileRead(DamageError):
    """A record has changed while it was in use, by a write or on its way from the disk. Fetch the batch again."""


def read_copies(folder: Folder, keys: Sequence[Key]) -> list[Record | DamageError | None]:
    """A private copy of each record, checksummed after it was copied. It raises what the store raises."""
    found: list[Record | DamageError | None] = []
    for key, raw in zip(keys, folder.store.read(keys), strict=True):
        try:
            found.append(None if raw is None else record.parse(raw, key, folder.seed))
        except DamageError as error:
            found.append(error.with_traceback(None))
    return found


def ask_disk_for(folder: Folder, keys: Sequence[Key]) -> None:
    """Start reading these records, and nothing else, without waiting for them."""
    size = folder.store.data.size()
    for offset, length in filter(None, folder.store.locate(keys)):
        if offset + length <= size:
            folder.store.data.will_need(offset, length)


class Records:
    """The records of a concatenation of caches. Any thread may call it. A store that fails costs a warning.

    A record is checksummed once, where it lies in its mapped file, and is then served from there. It is checksummed
    again after a write to that file, and after it has had to come from the disk. A record whose source files have
    changed counts as missing.
    """

    def __init__(self, locations: Sequence[Location]) -> None:
        self._locations = locations
        self._files = MappedFiles(len(locations))
        self.look_again, self.unmap = self._files.look_again, self._files.unmap
        #: Whether the last batch had to come from the disk, and not from the page cache.
        self.is_cold = True
        #: The length of the longest record that has been seen, or 0.
        self._longest = 0

    @lazy
    def _checked(self) -> CheckedRecords:
        lengths = [dense_limit(each.length) for each in self._locations]
        return CheckedRecords(self._locations[0].shared, lengths)

    def are_quicker_to_copy(self, count: int) -> bool:
        """Whether so many records are copied and checksummed in less time than it takes to look them up."""
        return count < _FEW_RECORDS and count * (self._longest or _FEW_BYTES) < _FEW_BYTES

    def copy_of(self, folder: Folder, key: Key) -> Record | None:
        """One record, with none of the work for a batch. Whatever is wrong with it is left for a second look."""
        try:
            (raw,) = folder.store.read((key,))
        except FAULTS as error:
            self._locations[0].report(error)
            return None
        try:
            found = None if raw is None else record.parse(raw, key, folder.seed)
        except DamageError:
            return None
        if found is None or not self._locations[0].sources.are_current(found.sources):
            return None
        if found.size > self._longest:
            self._longest = found.size
        return found

    def fetch(self, rows: Rows, generations: list[Hashable]) -> Found:
        """`generations` has, for each cache, that of the folder which may be read, or None."""
        if self.are_quicker_to_copy(len(rows.keys)):
            return self._with_copies(Found(rows, None, list(range(len(rows.keys)))), generations)
        # Reading ahead costs a system call for each record, so it is done only while reads really reach the disk.
        if self.is_cold:
            self.read_ahead(rows)
        found = self._in_place(rows, generations)
        return self._with_copies(found, generations) if found.missing else found

    def read_ahead(self, rows: Rows) -> None:
        """Ask the disk for records that this or another process is about to fetch."""
        before = limits.blocks_read()
        for cache, places in rows.by_cache().items():
            if (folder := self._locations[cache].last_opened()) is not None:
                with contextlib.suppress(*FAULTS):  # fetching reports it
                    ask_disk_for(folder, rows.keys_at(places))
        is_cold = self.is_cold = limits.blocks_read() > before
        if is_cold:
            self._checked.forget(Names.of(rows))

    def using(self, found: Found, use: Callable[[Found], T]) -> T:
        """Call `use`, which reads the records where they lie. Raises DamagedWhileRead in place of its outcome."""
        if found.block is None:
            return use(found)
        before = limits.blocks_read()
        try:
            return use(found)
        finally:
            has_read_disk = limits.blocks_read() > before
            if has_read_disk:
                self.is_cold = True
            if has_read_disk or were_written_to(found.block.files):
                self._check_again(found.rows, found.block)

    def copy_on_write(self, found: Found, place: int, generations: list[Hashable]) -> Bytes | None:
        """A mapping of one record that can be written to, if there can be one. It reads only what is touched."""
        cache = found.rows.cache_at(place)
        folder = self._folder(cache, generations[cache])
        if found.block is not None and found.is_in_block(place) and folder is not None:
            with contextlib.suppress(OSError):
                extent = found.block.offsets.item(place), found.block.lengths.item(place)
                return mappings.map_private(folder.store.data, *extent)
        return None

    def _folder(self, cache: int, generation: Hashable) -> Folder | None:
        location = self._locations[cache]
        folder = location.last_opened()
        if generation is not None and (folder is None or folder.generation != generation):
            folder = location.folder()
        return folder if folder is not None and folder.generation == generation else None

    def _for_each_cache(
        self,
        rows: Rows,
        places: Sequence[int] | None,
        generations: list[Hashable],
        action: Callable[[int, Folder, Sequence[int]], None],
    ) -> None:
        """One folder at a time, because there may be more of them than this process can have open."""
        for cache, own_places in rows.by_cache(places).items():
            try:
                if (folder := self._folder(cache, generations[cache])) is not None:
                    action(cache, folder, own_places)
            except FAULTS as error:
                self._locations[cache].report(error)

    def _with_copies(self, found: Found, generations: list[Hashable]) -> Found:
        """Add those of the missing records that the stores can give."""
        copies: dict[int, Record] = {}

        def copy(cache: int, folder: Folder, places: Sequence[int]) -> None:
            for place, copied in zip(places, read_copies(folder, found.rows.keys_at(places)), strict=True):
                if isinstance(copied, Record):
                    copies[place] = copied
                    self._longest = max(self._longest, copied.size, 1)

        self._for_each_cache(found.rows, found.missing, generations, copy)
        packed = {place: each.sources for place, each in copies.items()}
        for place in self._comparison(found.rows, packed).outdated():
            del copies[place]
        for place, copied in copies.items():
            found.put(place, copied)
        found.missing = sorted(set(found.missing) - copies.keys())
        return found

    def _comparison(self, rows: Rows, sources: Mapping[int, bytes | None]) -> Comparison:
        """Of the files of the records at some places."""
        listed = ((place, packed) for place, packed in sources.items() if packed)
        return Comparison((place, self._locations[rows.cache_at(place)].sources, packed) for place, packed in listed)

    def _in_place(self, rows: Rows, generations: list[Hashable]) -> Found:
        """The records that can be served from mapped files."""
        span = self._mapped(rows, generations)
        if not span.files:
            return Found(rows, None, list(range(len(rows.keys))))
        names = Names.of(rows)
        table, is_checked = self._checked.look_up(names, span.tags)
        has_all = np.count_nonzero(is_checked) == len(is_checked)
        if not has_all:
            self._check(rows, names, np.flatnonzero(~is_checked).tolist(), span, generations)
            table, is_checked = self._checked.look_up(names, span.tags)
            table[~is_checked] = 0
        offsets, lengths, layouts, digests, _ = table.T
        block = Block(span.data, offsets + span.starts[rows.caches], lengths, offsets, layouts, span.files.values())
        if span.has_movable_records and np.count_nonzero(digests):
            block, has_all = _with_movable_records_copied(block, digests), False
        if len(lengths) < _FEW_RECORDS:
            self._longest = max(self._longest, int(lengths.max()))
        return Found(rows, block, [] if has_all else np.flatnonzero(lengths == 0).tolist())

    def _mapped(self, rows: Rows, generations: list[Hashable]) -> Span:
        mapped, added = self._files.unchanged(generations, len(rows.keys)), {}

        def add(cache: int, folder: Folder, _: Sequence[int]) -> None:
            if (file := map_data(folder)) is not None:
                added[cache] = file

        if len(mapped) < len(self._locations):
            firsts = [places[0] for cache, places in rows.by_cache().items() if cache not in mapped]
            self._for_each_cache(rows, firsts, generations, add)
        return self._files.keep({**mapped, **added} if added else mapped, generations)

    def _check(self, rows: Rows, names: Names, places: list[int], span: Span, generations: list[Hashable]) -> None:
        """Checksum these records where they lie, compare their source files, and remember those that pass."""
        located: dict[int, _Located] = {}

        def locate(cache: int, folder: Folder, own_places: Sequence[int]) -> None:
            if (file := span.files.get(cache)) is not None:
                located.update(_located(folder, file, own_places, rows.keys_at(own_places)))

        before = limits.blocks_read()
        self._for_each_cache(rows, places, generations, locate)
        # This comes first, so that a slow file system answers while the checksums are computed.
        comparison = self._comparison(rows, {place: record.sources_in(each[0]) for place, each in located.items()})
        passed = {place: row for place, each in located.items() if (row := _checksummed(*each)) is not None}
        self.is_cold |= limits.blocks_read() > before
        for place in comparison.outdated():
            passed.pop(place, None)
        if passed:
            self._checked.add(names.at(list(passed)), span.tags, list(passed.values()))

    def _check_again(self, rows: Rows, block: Block) -> None:
        if any(map(MappedFile.is_cut, block.files)):
            raise DamagedWhileRead("a data file has been cut short")
        extents = zip(block.starts.tolist(), block.lengths.tolist(), as_list(rows.keys), strict=True)
        for place, (start, length, key) in enumerate(extents):
            try:
                if length:
                    seed = self._locations[rows.cache_at(place)].manifest.seed
                    record.parse(block.data.data[start : start + length], key, seed)
            except DamageError as error:
                self._checked.forget(Names.of(rows))
                raise DamagedWhileRead(str(error)) from None


def _located(folder: Folder, file: MappedFile, places: Sequence[int], keys: list[Key]) -> dict[int, _Located]:
    located, data = {}, file.data.data
    extents = folder.store.locate(keys)
    shortest_fixed = folder.store.shortest_fixed_record()
    for place, key, extent in zip(places, keys, extents, strict=True):
        if extent is None:
            continue
        offset, length = extent
        raw = data[offset : offset + length]
        may_move = length < shortest_fixed
        if may_move:
            raw = memoryview(raw.tobytes())
        elif length > LARGE_RECORD and len(raw) == length:
            folder.store.data.will_need(offset, length)  # a cold mapping would be read a page at a time
        located[place] = raw, key, folder.seed, offset, may_move
    return located


def _checksummed(raw: memoryview, key: Key, seed: int, offset: int, may_move: bool) -> tuple[int, int, int, int] | None:
    """The record's row among the checked ones, if it passes."""
    try:
        found = record.parse(raw, key, seed)
    except DamageError:
        return None
    layout = COMPRESSED if found.method else layout_digest(found.layout)
    return offset, len(raw), layout, xxh3_64_intdigest(raw) if may_move else 0


def _with_movable_records_copied(block: Block, digests: Numbers) -> Block:
    """A copy counts only if it is what was checked. Otherwise its length becomes 0."""
    places, data = np.flatnonzero(digests), block.data.data
    starts, lengths = block.starts[places], block.lengths[places]
    copies = [data[a:b].tobytes() for a, b in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)]
    actual: NDArray[np.uint64] = np.array(list(map(xxh3_64_intdigest, copies)), np.uint64)
    block.lengths[places[actual.view(np.int64) != digests[places]]] = 0
    both, (old_start, copies_start) = mappings.span_of([block.data, np.frombuffer(b"".join(copies), np.uint8)])
    new_starts = block.starts + old_start
    new_starts[places] = np.cumsum(lengths) - lengths + copies_start
    return block._replace(data=both, starts=new_starts)
