"""Compares a few stored samples with fresh decodes."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from worker_cache._cache.decoder import Decoder, Fresh
from worker_cache._cache.fetch import fetcher_of
from worker_cache._cache.source import Source
from worker_cache._codec.compare import difference
from worker_cache._codec.deserialize import deserialize
from worker_cache._disk.folder import Folder
from worker_cache._disk.record import Record
from worker_cache._errors import CacheError
from worker_cache._identity import generators
from worker_cache._store.protocol import Key

#: No new decode is started once a check has taken this long.
_SECONDS = 2.0


class Candidate(NamedTuple):
    key: Key
    argument: Any
    record: Record


class Outcome(NamedTuple):
    passed: int
    #: More decodes would take too long or tell nothing.
    final: bool = False
    mismatch: Candidate | None = None
    field: str = ""


def spread(keys: Any, count: int) -> list[Key]:
    """Keys from all over a sequence: one from each of `count` stretches, then more in case those cannot be used."""
    chooser = random.Random()  # other keys in every run, so that the runs together cover more
    size, stretches = len(keys), min(count, len(keys))
    bounds = [(part * size // stretches, (part + 1) * size // stretches) for part in range(stretches)]
    places = dict.fromkeys(chooser.randrange(*bound) for _ in range(4) for bound in bounds)
    return [key if isinstance(key := keys[place], bytes) else int(key) for place in places]


def stored_candidates(folder: Folder, source: Source, keys: Iterable[Key], writer: int) -> Iterator[Candidate]:
    """Entries of other writers that are whole and up to date."""
    for key in keys:
        (found,) = fetcher_of(folder).fetch([key]).records
        if found is None:
            continue
        argument = source.recall(key, found.label) if found.writer != writer else None
        if argument is not None and (source.files is None or found.stamp == source.stamp(argument)):
            yield Candidate(key, argument, found)


class SpotCheck:
    """One round of checks. It remembers its decodes, so comparing them with a second folder costs none."""

    def __init__(self, decoder: Decoder, source: Source, allow_pickle: bool) -> None:
        self._decoder, self._source, self._allow_pickle = decoder, source, allow_pickle
        self.fresh: dict[Key, Fresh] = {}
        self._repeatable: set[Key] = set()

    def run(self, candidates: Iterable[Candidate], count: int) -> Outcome:
        deadline = time.monotonic() + _SECONDS
        passed = tried = 0
        failure: Exception | None = None
        for candidate in candidates:
            with generators.preserved(self._source.watch.generators) as before:
                try:
                    if candidate.key not in self.fresh:
                        self.fresh[candidate.key] = self._decoder.for_check(self._source, candidate.argument)
                except Exception as error:
                    failure = error
                else:
                    outcome = self._compare(candidate, before.moved())
                    if outcome.final:
                        return outcome
                    passed += outcome.passed
            tried += 1
            if tried >= count or time.monotonic() > deadline:
                break
        if failure is not None and not passed:
            with contextlib.suppress(AttributeError):
                failure.add_note(  # type: ignore[attr-defined, unused-ignore]
                    "This came from decoding a cached sample to compare it. "
                    "To use a cache without its source data, pass spot_check=False."
                )
            raise failure
        return Outcome(passed, final=tried >= count or time.monotonic() > deadline)

    def _compare(self, candidate: Candidate, drew: bool) -> Outcome:
        key, argument, stored = candidate
        first = self.fresh[key]
        try:
            field = difference(deserialize(stored.layout, stored.body(), allow_pickle=self._allow_pickle), first.sample)
        except CacheError:
            return Outcome(0)  # such an entry is never served
        if key not in self._repeatable and (field is not None or (drew and not self._repeatable)):
            is_random, second = self._decoder.repeat(self._source, argument, first, drew)
            # Of a random sample only the shapes can be compared, and only if they stay the same.
            if is_random and not first.layout == second.layout != stored.layout:
                return Outcome(1, final=True)
            self._repeatable.add(key)
        return Outcome(1) if field is None else Outcome(0, True, candidate, field)
