"""Decides whether a pass over a stream may be replayed."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from worker_cache._cache import randomness, recordings
from worker_cache._cache.cache import Cache
from worker_cache._cache.decoder import CHECK_BUDGET
from worker_cache._cache.recordings import Shard
from worker_cache._cache.source import Source
from worker_cache._cache.tape import Tape, content_of, ending_of
from worker_cache._cache.trust import State
from worker_cache._codec.compare import difference
from worker_cache._errors import CacheError, StaleCacheWarning

RECORD, LIVE = -1, -2
#: Follows the last sample of a live stream.
END: Any = object()

_CHECKS = 2


def open_live(source: Source, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    return itertools.chain(source.watch.decoding(start), [END])


def trust_flag(take: int, state: State) -> object:
    """The name of the run's flag that says a recording agrees with the stream in this state."""
    return ("trusted", take, state[:2])


class Planner:
    def __init__(
        self, cache: Cache, source: Source, start: Callable[[], Iterator[Any]], shard: Shard, state: State, files: int
    ) -> None:
        self._cache, self._site, self._run, self._tape = cache, cache.site, cache.site.run, Tape(cache)
        self._source, self._start, self._shard, self._state, self._files = source, start, shard, state, files
        #: The stream that a failed check has begun to read, from its first sample.
        self.live: Iterator[Any] | None = None

    def plan(self) -> int:
        """The take to replay, or RECORD or LIVE."""
        endings = [ending_of(self._cache, shard) for shard in self._shard.siblings()]
        take, state, options = recordings.common_take(endings), self._state, self._site.options
        if not take or endings[0] is None:
            return LIVE if self._run.get("stream too long") else RECORD
        if self._source.files is not None and endings[0].files != self._files:
            self._run.warn(
                "source", StaleCacheWarning, f"A source file of {self._source.name} has changed. It is recorded again."
            )
            return RECORD
        if endings[0].state != state.read:  # a few samples cannot show that it was not lengthened or filtered
            self._warn_stale("stale", f"reads {state.names or 'state'}, which has changed, so it is recorded again")
            return RECORD
        if self._run.get(trust_flag(take, state)) or not (options.spot_check or state.read):
            return take
        if self._run.get("spent") + _CHECKS > CHECK_BUDGET:
            if not (options.spot_check and state.read):
                return take if state.read or state.unread else RECORD
            self._warn_stale("changed", f"keeps changing ({state.names}), and its checks are used up, so it runs live")
            return LIVE
        if self._agrees(take):
            self._run.set(trust_flag(take, state), 1)
            return take
        cause = f" after a change to {state.names}" if state.names else ""
        self._warn_stale("stale", f"yields other samples than were recorded{cause}, so it is recorded again")
        return RECORD

    def _warn_stale(self, topic: str, what: str) -> None:
        cure = (
            "If only its order should differ between epochs, leave that to shuffle=True. "
            "If its samples should, put @cached on its slow step instead."
        )
        self._run.warn(topic, StaleCacheWarning, f"{self._source.name} {what} (at {self._site.path}). {cure}")

    def _agrees(self, take: int) -> bool:
        """Whether the first samples of the live stream are in the recording, in any place."""
        before = randomness.Snapshot(self._source.watch.generators)
        live = open_live(self._source, self._start)
        seen, agrees = [], True
        for position in range(_CHECKS):
            fresh = self._cache.decoder.for_check(self._source, live)
            if fresh.sample is END:
                agrees = self._tape.stored(self._shard, position, take) is None or before.moved()
                break
            seen.append(fresh.sample)
            agrees = fresh.layout is not None and self._is_recorded(fresh.sample, position, take, before.moved())
            if not agrees:
                break
        if agrees:
            before.restore()
        else:
            self.live = itertools.chain(seen, live)  # the stream may not be able to start over
        return agrees

    def _is_recorded(self, sample: Any, position: int, take: int, drew: bool) -> bool:
        stored = self._tape.stored(self._shard, position, take)
        with contextlib.suppress(CacheError):
            if stored is not None and difference(self._tape.sample(stored), sample) is None:
                return True
        layout, content = self._tape.describe(sample)
        if drew:
            self._cache.decoder.warn_random(self._source)
        for found in itertools.chain.from_iterable(self._tape.all(shard, take) for shard in self._shard.siblings()):
            # Of a random stream only the shapes can be compared.
            if found.layout == layout and (drew or content_of(layout, found.body()) == content):
                return True
        return False
