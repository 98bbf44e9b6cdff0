"""Decides whether a pass over a stream may be replayed."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, NamedTuple

from worker_cache._cache.cache import Cache
from worker_cache._codec.compare import difference
from worker_cache._errors import CacheError, StaleCacheWarning
from worker_cache._records.disk import recordings
from worker_cache._records.disk.recordings import Shard
from worker_cache._records.shared_state import SharedState
from worker_cache._reflection import generators
from worker_cache._streams.reading import RecordingReader, content_of, ending_of
from worker_cache._streams.watched import END, WatchedStream
from worker_cache._validity.change.watch import State
from worker_cache._validity.decoder import Fresh
from worker_cache._validity.source import Source


class Plan(NamedTuple):
    #: The id of the recorded pass to replay, or 0 to read the stream itself.
    replay: int = 0
    may_record: bool = True


RECORD, LIVE = Plan(), Plan(may_record=False)

CHECKS = 2
#: The check reads only the start of a stream, and so at most about this many of its files.
_FIRST_FILES = 64


def note_agreement(shared: SharedState, pass_id: int, state: State) -> None:
    """The recordings of this pass agree with the stream in this state, for the rest of the run."""
    with shared.editing() as facts:
        facts.trusted_recordings.add((pass_id, state[:2]))


class Planner:
    def __init__(
        self, cache: Cache, source: Source, stream: WatchedStream, shard: Shard, state: State, files: int
    ) -> None:
        self._cache, self._location, self._shared, self._reader = (
            cache,
            cache.location,
            cache.shared,
            RecordingReader(cache),
        )
        self._source, self._stream, self._shard, self._state, self._files = source, stream, shard, state, files

    def plan(self) -> Plan:
        self._cache.decoder.heed_mark(self._source, self._location.folder())
        if self._cache.is_random(self._source):
            return LIVE
        endings = [ending_of(self._cache, shard) for shard in self._shard.siblings()]
        pass_id, state, options = recordings.common_pass_id(endings), self._state, self._location.options
        if not pass_id or endings[0] is None:
            return LIVE if self._shared.facts.stream_too_long else RECORD
        sources = self._location.sources
        has_other_files = self._source.files is not None and endings[0].files != self._files
        if has_other_files or not all(sources.are_current(each.sources) for each in endings if each):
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
        # A recording outlives its sources, and cannot be compared without them.
        lists = (sources.files_in(each.sources) or [] for each in endings if each)
        if any(file.is_gone() for files in lists for file in files[:_FIRST_FILES]):
            note_agreement(self._shared, pass_id, state)
            return Plan(pass_id)
        if self._cache.decoder.checks_left() < CHECKS:
            what = f"reads {state.names or 'state'}, which changes more often than the run's checks can follow"
            self._warn_stale("stale", f"{what}, so it is recorded again")
            return RECORD
        if self._source.watch.handles.shares_a_pipe():
            return LIVE
        if self._agrees(pass_id):
            note_agreement(self._shared, pass_id, state)
            return Plan(pass_id)
        if self._cache.is_random(self._source):
            return LIVE
        cause = f" after a change to {state.names}" if state.names else ""
        self._warn_stale("stale", f"yields other samples than were recorded{cause}, so it is recorded again")
        return RECORD

    def _warn_stale(self, topic: str, what: str) -> None:
        cure = (
            "If only its order should differ between epochs, leave that to shuffle=True. "
            "If its samples should, name its slow call with only=."
        )
        self._shared.warn(topic, StaleCacheWarning, f"{self._source.name} {what} (at {self._location.path}). {cure}")

    def _agrees(self, pass_id: int) -> bool:
        """Whether the first samples of the live stream are in the recording."""
        before, seen = generators.States(self._source.watch.generators), list[Fresh]()
        while len(seen) < CHECKS and not (seen and seen[-1].sample is END):
            seen.append(self._cache.decoder.for_check(self._source, self._stream))
        agrees = not self._cache.is_random(self._source) and all(
            self._matches(fresh, position, pass_id) for position, fresh in enumerate(seen)
        )
        if agrees:
            before.restore()
        else:
            self._stream.put_back.extend(fresh.sample for fresh in seen)  # the stream may not be able to start over
        return agrees

    def _matches(self, fresh: Fresh, position: int, pass_id: int) -> bool:
        if fresh.sample is END:
            return self._reader.stored(self._shard, position, pass_id) is None or self._stream.has_drawn
        return fresh.layout is not None and self._is_recorded(fresh.sample, position, pass_id)

    def _is_recorded(self, sample: Any, position: int, pass_id: int) -> bool:
        stored = self._reader.stored(self._shard, position, pass_id)
        is_frozen = self._stream.has_drawn and self._location.serves_frozen_draws()
        with contextlib.suppress(CacheError):
            if stored is not None and difference(self._reader.sample(stored), sample) is None:
                return True
        # A sample may lie elsewhere only if the order is ours to draw, and no change can have put it there.
        if not is_frozen and (not self._stream.shuffles or self._state.incidental):
            return False
        layout, content = self._reader.describe(sample)
        for found in itertools.chain.from_iterable(
            self._reader.all(shard, pass_id) for shard in self._shard.siblings()
        ):
            # Of frozen draws only the shapes can be compared.
            if found.layout == layout and (is_frozen or content_of(layout, found.body()) == content):
                return True
        return False
