"""Get or decode: the one way by which a stored sample is served, from one cache or from a concatenation of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from worker_cache._cache.cache import Cache
from worker_cache._cache.filling import UNREADABLE, Entry, Request
from worker_cache._cache.windows import Windows
from worker_cache._codec.deserialize import Planner
from worker_cache._records.disk import record
from worker_cache._records.disk.record import Record
from worker_cache._records.fetch import LARGE_RECORD, DamagedWhileRead, Records
from worker_cache._records.found import Found
from worker_cache._records.rows import Rows
from worker_cache._records.stores.protocol import Key
from worker_cache._validity.files import listening
from worker_cache._validity.source import Source

T = TypeVar("T")


class Part(NamedTuple):
    """One cache of a concatenation."""

    cache: Cache
    source: Source
    #: How its samples are read, if not plainly.
    plan_for: Planner | None = None


class Reader:
    """Nothing is read from a part until `admit` or `admit_settled` has been called for it."""

    def __init__(self, count: int, records: Records) -> None:
        self._records = records
        self._parts: dict[int, Part] = {}
        #: For each part, the generation of the folder that may be read. A folder itself would hold its files open.
        self._generations: list[Hashable] = [None] * count
        #: The parts whose records must be looked at one by one: for their source files, and for the spot check.
        self._with_source_files: set[int] = set()
        self._unsettled: set[int] = set()

    def admit(self, number: int, part: Part, keys: Iterable[Hashable] = ()) -> None:
        """Ask the part's guard whether it may be read now. This may decode. `keys` show when an epoch begins."""
        access = part.cache.guard.access(part.source, keys)
        self.admit_settled(number, part, access.folder.generation if access is not None and access.may_read else None)
        if access is not None and not access.is_settled:
            self._unsettled.add(number)

    def admit_settled(self, number: int, part: Part, generation: Hashable) -> None:
        """For a part whose guard has been asked already, and wants no more checks."""
        self._parts[number], self._generations[number] = part, generation
        self._unsettled.discard(number)
        if part.source.files is not None:
            self._with_source_files.add(number)

    def read(self, rows: Rows, use: Callable[[Found], T], complete: Callable[[Found], None] | None = None) -> T:
        """Fetch the records, let `complete` add the missing ones, and return what `use` makes of them."""
        while True:
            found = self._records.fetch(rows, self._generations)
            if self._unsettled or self._with_source_files:
                self._drop_unfit(found)
            if listening.audience():
                self._pass_on(found)
            if found.missing and complete is not None:
                complete(found)
            try:
                return self._records.using(found, use)
            except DamagedWhileRead:
                continue

    def _pass_on(self, found: Found) -> None:
        for place, stored in enumerate(found.records()):
            if stored is not None:
                listening.pass_on(self._parts[found.rows.cache_at(place)].cache.location.sources, stored.sources)

    def _drop_unfit(self, found: Found) -> None:
        """Drop the records whose `source_files` have changed, and those that a spot check speaks against."""
        rows, records = found.rows, found.records()
        for number, places in rows.by_cache().items():
            cache, source, _ = self._parts[number]
            stored = {place: each for place in places if (each := records[place]) is not None}
            for place, argument in zip(list(stored), rows.arguments_at(list(stored)), strict=True):
                if not source.is_current(argument, stored[place]):
                    found.drop(place)
                    del stored[place]
            if stored and number in self._unsettled:
                access, places = cache.guard.access(source), list(stored)
                candidates = rows.keys_at(places), rows.arguments_at(places), list(stored.values())
                is_the_same = access is not None and access.folder.generation == self._generations[number]
                if access is None or not is_the_same or not cache.guard.approves(source, access, *candidates):
                    for place in places:
                        found.drop(place)

    def fill(self, found: Found) -> None:
        """Decode what is missing. Each miss becomes a record like any other, whether or not it may be stored."""
        rows, missing, found.missing = found.rows, sorted(found.missing), []
        for number, places in rows.by_cache(missing).items():
            cache, source, plan_for = self._parts[number]
            entries = cache.filler.fill(Request(source, plan_for), rows.keys_at(places), rows.arguments_at(places))
            for place, entry in zip(places, entries, strict=True):
                assert entry is not None
                found.put(place, entry.record)
                found.samples[place] = entry.sample
                if entry.is_decoded:
                    found.decoded.append(place)

    def samples(self, found: Found, windows: Windows | None = None) -> list[Any] | None:
        """The samples, with large ones mapped into `windows`. None if some are missing, as unreadable ones then are."""
        samples, built, parts = [], found.samples, self._parts
        only = parts.get(found.rows.caches) if isinstance(found.rows.caches, int) else None
        for place, stored in enumerate(found.records()):
            sample = built.get(place, UNREADABLE)
            if stored is not None and sample is UNREADABLE:
                cache, _, plan_for = only or parts[found.rows.cache_at(place)]
                stored = stored if windows is None else self.lent(stored, found, place, windows)
                sample = cache.filler.sample_of(stored, plan_for)
            if sample is UNREADABLE and place not in found.missing:
                found.drop(place)
            samples.append(sample)
        return None if found.missing else samples

    def all_samples(self, found: Found, windows: Windows | None = None) -> list[Any]:
        """The same, but it decodes those that cannot be read."""
        while (samples := self.samples(found, windows)) is None:
            self.fill(found)
        return samples

    def lent(self, stored: Record, found: Found, place: int, windows: Windows) -> Record:
        """The record at a place, in a private mapping if it is large."""
        memory = self._records.copy_on_write(found, place, self._generations) if stored.size >= LARGE_RECORD else None
        return stored if memory is None else record.parse(windows.add(memory), found.rows.keys_at([place])[0], None)


def read_one(cache: Cache, source: Source, key: Key, argument: Any) -> Any:
    """The sample for one key, counted as a hit or a miss."""
    entry = _small_entry(cache, source, key, argument) or cache.filler.fill(Request(source), [key], [argument])[0]
    assert entry is not None
    cache.shared.count(not entry.is_decoded, entry.is_decoded)
    return entry.sample


def look_up(cache: Cache, source: Source, key: Key, argument: Any, windows: Windows) -> Entry | None:
    """One stored entry, which is mapped into `windows` if it is large. It is not counted, and a miss is not decoded."""
    if cache.records.are_quicker_to_copy(1) and cache.settled_generation(source) is not None:
        return _small_entry(cache, source, key, argument)

    def entry_in(found: Found) -> Entry | None:
        stored = found.record_at(0)
        if stored is None:
            return None
        sample = cache.filler.sample_of(reader.lent(stored, found, 0, windows))
        return None if sample is UNREADABLE else Entry(stored, sample, is_decoded=False)

    reader = Reader(1, cache.records)
    reader.admit(0, Part(cache, source))
    return reader.read(Rows(0, [key], [argument]), entry_in)


def _small_entry(cache: Cache, source: Source, key: Key, argument: Any) -> Entry | None:
    """A copy of one entry. For a small one, `Reader` would take three times as long."""
    access = cache.guard.access(source, (key,))
    found = cache.records.copy_of(access.folder, key) if access is not None and access.is_settled else None
    if found is None or not source.is_current(argument, found):
        return None
    listening.pass_on(cache.location.sources, found.sources)
    sample = cache.filler.sample_of(found)
    return None if sample is UNREADABLE else Entry(found, sample, False)
