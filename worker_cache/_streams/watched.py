"""Reads a stream, and tells the run if it draws random numbers."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any

from worker_cache._cache.cache import Cache
from worker_cache._reflection import generators
from worker_cache._reflection.draws import Draws
from worker_cache._streams.reading import RecordingReader
from worker_cache._validity.files.noting import Noting
from worker_cache._validity.source import Source

#: Follows the last sample of a stream.
END: Any = object()


def opened(start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """The stream's samples, then END. It is started when the first is asked for."""
    stream = start()
    # Not a `for` loop, which would reset a stream that is its own iterator once more.
    while True:
        yield next(stream, END)


class WatchedStream(Iterator[Any]):
    """With `shuffles`, the draws before the first sample and after the last are its order, which a replay renews."""

    def __init__(self, cache: Cache, source: Source, start: Callable[[], Iterator[Any]], *, shuffles: bool) -> None:
        self._cache, self._source, self._start, self.shuffles = cache, source, start, shuffles
        self._samples, self._position = opened(start), 0
        #: Samples that a check has taken, and that come next.
        self.put_back: collections.deque[Any] = collections.deque()
        self.has_drawn = False
        #: The files of each sample that has been taken, until a recording takes them from here.
        self.files: list[Noting] = []
        #: Those inside the running stream. If it has drawn its order, it may have seeded them by that draw.
        self._own_generators = generators.Held()
        #: If the first sample may have seeded the generators: those, their states after it, and its digest.
        self._seeded: tuple[list[Any], generators.States, object] | None = None

    def __next__(self) -> Any:
        if self.put_back:
            return self.put_back.popleft()
        if self._cache.is_random(self._source):
            return next(self._samples)
        draws = Draws(self._source.watch, self._own_generators.that_tell())
        self.files.append(Noting(self._source.watch.files))
        sample = draws.during(self.files[-1].during, next, self._samples)
        is_order = self.shuffles and (self._position == 0 or sample is END)
        self.has_drawn |= draws.drew
        if draws.drew and not is_order:
            self._judge(draws, sample)
        if draws.drew and is_order:
            self._own_generators.add_hidden_in([self._samples])
        self._position += 1
        return sample

    def _judge(self, draws: Draws, sample: Any) -> None:
        decoder, location = self._cache.decoder, self._cache.location
        if location.serves_frozen_draws():
            location.mark_as_frozen()
            decoder.note_random(self._source)
        elif self._position == 0 and not draws.took_entropy and (draws.has_code_that_seeds or draws.are_all_seeded()):
            self._seeded = draws.moved, generators.States(self._source.watch.generators), self._digest(sample)
        elif self._seeded is None or not draws.are_all_seeded():
            decoder.note_random(self._source)

    def _digest(self, sample: Any) -> object:
        return RecordingReader(self._cache).describe(sample)

    def confirm_seeding(self) -> None:
        """Call this at the end. A stream that seeds its generators must start in the same way once more."""
        if self._seeded is None:
            return
        source, (seeded, states, digest) = self._source, self._seeded
        if not source.watch.keeps_state():
            with generators.preserved(source.watch.generators):
                again = self._cache.decoder.call(source, opened(self._start))
                if self._digest(again) == digest and not any(each in seeded for each in states.moved()):
                    return
        self._cache.decoder.note_random(source)
