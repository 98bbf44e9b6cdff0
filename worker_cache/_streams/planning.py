"""Decides whether a pass over a stream may be replayed."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from worker_cache._cache.cache import Cache
from worker_cache._codec.compare import difference
from worker_cache._errors import CacheError, StaleCacheWarning
from worker_cache._records.disk import recordings
from worker_cache._records.disk.recordings import Shard
from worker_cache._records.shared_state import SharedState
from worker_cache._reflection import generators
from worker_cache._streams.reading import RecordingReader, content_of, ending_of
from worker_cache._validity.change.watch import State
from worker_cache._validity.source import Source


class Plan(NamedTuple):
    #: The id of the recorded pass to replay, or 0 to read the stream itself.
    replay: int = 0
    may_record: bool = True


RECORD, LIVE = Plan(), Plan(may_record=False)
#: Follows the last sample of a live stream.
END: Any = object()

CHECKS = 2


def open_live(source: Source, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    stream = source.watch.decoding(start)[0]
    # Not `iter(stream)`, which would reset a stream that is its own iterator once more.
    return (next(stream, END) for _ in itertools.count())


def note_agreement(shared: SharedState, pass_id: int, state: State) -> None:
    """The recordings of this pass agree with the stream in this state, for the rest of the run."""
    with shared.editing() as facts:
        facts.trusted_recordings.add((pass_id, state[:2]))


class Planner:
    def __init__(
        self, cache: Cache, source: Source, start: Callable[[], Iterator[Any]], shard: Shard, state: State, files: int
    ) -> None:
        self._cache, self._location, self._shared, self._reader = (
            cache,
            cache.location,
            cache.shared,
            RecordingReader(cache),
        )
        self._source, self._start, self._shard, self._state, self._files = source, start, shard, state, files
        #: If a check has begun to read the stream and then failed, that stream, with the samples that it took put back.
        self.live: Iterator[Any] | None = None

    def plan(self) -> Plan:
        endings = [ending_of(self._cache, shard) for shard in self._shard.siblings()]
        pass_id, state, options = recordings.common_pass_id(endings), self._state, self._location.options
        if not pass_id or endings[0] is None:
            return LIVE if self._shared.facts.stream_too_long else RECORD
        if self._source.files is not None and endings[0].files != self._files:
            self._shared.warn(
                "source", StaleCacheWarning, f"A source file of {self._source.name} has changed. It is recorded again."
            )
            return RECORD
        # A few samples cannot show that a changed stream was not lengthened or filtered.
        if endings[0].state not in (state.changes, state.earlier_digest or state.changes):
            self._warn_stale("stale", f"reads {state.names or 'state'}, which has changed, so it is recorded again")
            return RECORD
        if (pass_id, state[:2]) in self._shared.facts.trusted_recordings or not options.spot_check:
            return Plan(pass_id)
        if self._cache.decoder.checks_left() < CHECKS:
            return Plan(pass_id) if state.changes or state.incidental else RECORD
        if self._source.watch.handles.shares_a_pipe():
            return LIVE
        if self._agrees(pass_id):
            note_agreement(self._shared, pass_id, state)
            return Plan(pass_id)
        cause = f" after a change to {state.names}" if state.names else ""
        self._warn_stale("stale", f"yields other samples than were recorded{cause}, so it is recorded again")
        return RECORD

    def _warn_stale(self, topic: str, what: str) -> None:
        cure = (
            "If only its order should differ between epochs, leave that to shuffle=True. "
            "If its samples should, put @cached on its slow step instead."
        )
        self._shared.warn(topic, StaleCacheWarning, f"{self._source.name} {what} (at {self._location.path}). {cure}")

    def _agrees(self, pass_id: int) -> bool:
        """Whether the first samples of the live stream are in the recording, in any place."""
        before = generators.States(self._source.watch.generators)
        live = open_live(self._source, self._start)
        seen, agrees = [], True
        for position in range(CHECKS):
            fresh = self._cache.decoder.for_check(self._source, live)
            if fresh.sample is END:
                agrees = self._reader.stored(self._shard, position, pass_id) is None or before.moved()
                break
            seen.append(fresh.sample)
            agrees = fresh.layout is not None and self._is_recorded(fresh.sample, position, pass_id, before.moved())
            if not agrees:
                break
        if agrees:
            before.restore()
        else:
            self.live = itertools.chain(seen, live)  # the stream may not be able to start over
        return agrees

    def _is_recorded(self, sample: Any, position: int, pass_id: int, drew: bool) -> bool:
        stored = self._reader.stored(self._shard, position, pass_id)
        with contextlib.suppress(CacheError):
            if stored is not None and difference(self._reader.sample(stored), sample) is None:
                return True
        layout, content = self._reader.describe(sample)
        if drew:
            self._cache.decoder.warn_random(self._source)
        for found in itertools.chain.from_iterable(
            self._reader.all(shard, pass_id) for shard in self._shard.siblings()
        ):
            # Of a random stream only the shapes can be compared.
            if found.layout == layout and (drew or content_of(layout, found.body()) == content):
                return True
        return False
