"""Answers the cached calls that a live dataset makes for one sample."""

from __future__ import annotations

import dataclasses
import enum
import time
from collections.abc import Callable
from typing import Any

from worker_cache._cache.cache import Cache
from worker_cache._cache.filling import Entry, Request
from worker_cache._cache.reader import look_up
from worker_cache._cache.windows import Windows
from worker_cache._errors import CacheWarning
from worker_cache._records.disk.record import Record
from worker_cache._records.stores.protocol import MAX_RECORD, Key
from worker_cache._reflection.hooks import unanswered
from worker_cache._source.calls.encoded import Declined
from worker_cache._source.calls.figures import Figures, Site
from worker_cache._system.finalizers import WeakSet
from worker_cache._system.lazy import lazy
from worker_cache._validity.source import Source

_GROWS = (
    "{site} is called with new arguments each time that a sample is read, so no more of its results are stored. "
    "Cache a call whose arguments recur, such as one that reads a whole file."
)


class Purpose(enum.Enum):
    TRAINING = enum.auto()
    #: These two count as neither hits nor misses, and the second stores nothing.
    WARMING = enum.auto()
    ESTIMATING = enum.auto()


@dataclasses.dataclass
class Work:
    """One call, as the argument of its `Source`."""

    key: Key
    run: Callable[[], Any]
    #: Stands for the files that its result is made from.
    stamp: int = 0
    #: Whether there is no end to the keys that such calls can have, as there is to the files on a disk.
    is_unbounded: bool = False
    #: The bytes of its result, if they are known beforehand.
    size: int = 0
    #: For a window, the share of the result that the library would have decoded.
    share: float = 1.0
    #: Turns the result of `run` into what is stored.
    pack: Callable[[Any], Any] | None = None
    #: How long `run` took.
    nanoseconds: int = 0


class NotKept(Exception):
    """Carries a result that is to be served, and not stored, out of a `Work`."""


class WorkSource(Source):
    """An entry's label has the time that it took to decode."""

    def decode(self, argument: Work) -> Any:
        start = time.perf_counter_ns()
        result = argument.run()
        argument.nanoseconds = time.perf_counter_ns() - start
        return result if argument.pack is None else argument.pack(result)

    def describe(self, argument: Work) -> str:
        return f"a call of {self.name}"

    def label(self, key: Key, argument: Work) -> bytes:
        return argument.nanoseconds.to_bytes(8, "little")

    def stamp(self, argument: Work) -> int:
        return argument.stamp

    def is_current(self, argument: Work, stored: Record) -> bool:
        return stored.stamp == argument.stamp


class SampleRead:
    def __init__(self, cache: Cache, figures: Figures, purpose: Purpose, index: Any, *, is_revisit: bool) -> None:
        self.cache, self.figures, self.index = cache, figures, index
        self._purpose, self._is_revisit = purpose, is_revisit
        self.started_ns = time.time_ns()
        #: The large entries that the dataset has been lent.
        self.windows = Windows()
        #: Whether the dataset has encoded something, so that the bytes which it decodes may be of its own making.
        self.has_encoded = False
        self.has_used_the_cache = False
        #: Whether an entry that it needed could not be stored.
        self.has_lost_an_entry = False
        #: For an estimate, the bytes of each entry that it needs.
        self.sizes: dict[Key, float] = {}
        #: Of the call that is being handled: its site, how long it takes to decode, and whether it was a hit.
        self._answered: tuple[Site, int, bool] | None = None

    @lazy
    def opened(self) -> WeakSet[Any]:
        """The handles opened during this read. Dropping one must still close it."""
        return WeakSet()

    def handle(self, serve: Callable[[], Any], call: Callable[[], Any]) -> Any:
        """What `serve` gives by way of `answer`, or else what the library's own `call` does."""
        start, self._answered = time.perf_counter_ns(), None
        try:
            result = serve()
        except Declined:
            pass
        else:
            self._note_time(time.perf_counter_ns() - start)
            return result
        return call()

    def _note_time(self, spent: int) -> None:
        if self._answered is not None:
            site, decode_time, is_hit = self._answered
            self._answered = None
            self.figures.note_call(spent, decode_time)
            if is_hit and self._purpose is Purpose.TRAINING:
                site.note_hit(spent, decode_time)

    def answer(self, source: WorkSource, work: Work, site: Site) -> Any:
        """The work's result, from the cache if it can be. Raises Declined if that is no better than the library's."""
        if work.size >= MAX_RECORD or site.has_slow_hits:
            raise Declined
        self.has_used_the_cache = True
        try:
            entry = self._entry(source, work, site)
        except NotKept as outcome:
            site.note_hit(1, 0)  # it has gained nothing
            return outcome.args[0]
        stored_time = 0 if entry.record is None else int.from_bytes(entry.record.label, "little")
        decode_time = (work.nanoseconds if entry.is_decoded else stored_time) * work.share
        self._answered = site, int(decode_time), not entry.is_decoded
        if self._purpose is Purpose.TRAINING:
            self.cache.shared.count(not entry.is_decoded, entry.is_decoded)
        return entry.sample

    def _entry(self, source: WorkSource, work: Work, site: Site) -> Entry:
        if self._purpose is Purpose.ESTIMATING:
            result = unanswered(source.decode, work)
            self.sizes[work.key] = self.cache.size_of_entry(work.key, result)
            return Entry(None, result, is_decoded=True)
        entry = look_up(self.cache, source, work.key, work, self.windows)
        if entry is None and work.is_unbounded and site.has_keys_that_do_not_recur:
            self.cache.warn(f"grows {site.name}", CacheWarning, _GROWS.format(site=site.name))
            return self._uncached(source, work)
        if entry is None and not self.cache.make_room_for(source, work.size):
            self.has_lost_an_entry = True
            return self._uncached(source, work)
        entry = entry or self._filled(source, work)
        if self._is_revisit and work.is_unbounded and entry.record is not None:
            site.note_revisit(is_new=entry.is_decoded)
        return entry

    def _filled(self, source: WorkSource, work: Work) -> Entry:
        request = Request(source, is_strict=self._purpose is Purpose.WARMING)
        try:
            (entry,) = self.cache.filler.fill(request, [work.key], [work])
        except Exception:
            self.cache.remove_if_unused()
            raise
        assert entry is not None
        if self._purpose is Purpose.WARMING:
            self.has_lost_an_entry |= not self.cache.has_entries_for([work.key])
        return entry

    def _uncached(self, source: WorkSource, work: Work) -> Entry:
        if work.share == 1:
            return Entry(None, source.decode(work), is_decoded=True)
        self.figures.note_call(0, 0)
        self.cache.shared.count(0, self._purpose is Purpose.TRAINING)
        raise Declined
