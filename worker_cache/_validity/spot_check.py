"""Compares a few stored samples with fresh decodes."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from worker_cache._codec.compare import differences
from worker_cache._codec.deserialize import deserialize
from worker_cache._errors import CacheError
from worker_cache._records.disk.folder import Folder
from worker_cache._records.disk.record import Record
from worker_cache._records.fetch import read_copies
from worker_cache._records.location import FAULTS, Location
from worker_cache._records.stores.protocol import Key
from worker_cache._reflection import generators
from worker_cache._validity.change.watch import State
from worker_cache._validity.decoder import Decoder, Fresh
from worker_cache._validity.source import Source

#: Frozen draws get this many trials. By chance, at most a quarter of them count against a good cache.
_TRIALS = 6


class Candidate(NamedTuple):
    key: Key
    argument: Any
    record: Record


class Mismatch(NamedTuple):
    candidate: Candidate
    field: str


class Outcome(NamedTuple):
    matches: int
    #: More decodes would take too long or tell nothing.
    is_final: bool = False
    mismatch: Mismatch | None = None


def stored_candidates(
    location: Location, folder: Folder, source: Source, keys: Iterable[Key], writer: int
) -> Iterator[Candidate]:
    """Entries of other writers that are whole and up to date."""
    for key in keys:
        try:
            (found,) = read_copies(folder, [key])
        except FAULTS as error:
            location.report(error)
            return
        if not isinstance(found, Record) or found.writer == writer:
            continue
        argument = source.recall(key, found.label)
        if argument is not None and source.is_current(argument, found):
            yield Candidate(key, argument, found)


class _Trial(NamedTuple):
    """One stored sample against two fresh decodes, or against one if that is enough."""

    #: The fields in which the fresh decodes agree with each other and not with the cache.
    against: list[str]
    #: The fields in which they differ from each other.
    varying: list[str]


class _Votes:
    """Weighs the trials of a random dataset, in which two fresh decodes can agree by chance."""

    def __init__(self) -> None:
        self.trials = 0
        self._against: dict[str, list[Candidate]] = collections.defaultdict(list)
        self._varying: set[str] = set()

    def add(self, candidate: Candidate, trial: _Trial) -> None:
        self.trials += 1
        self._varying.update(trial.varying)
        for field in trial.against:
            self._against[field].append(candidate)

    def mismatch(self) -> Mismatch | None:
        for field, candidates in self._against.items():
            # Most trials must be against a field, and all but one if it has been seen to vary.
            needed = self.trials - 1 if field in self._varying else self.trials // 2 + 1
            if len(candidates) >= max(needed, self.trials // 2 + 1):
                return Mismatch(candidates[0], field)
        return None

    def is_decided(self) -> bool:
        most = max(map(len, self._against.values()), default=0)
        return self.trials >= _TRIALS or self.trials - most >= _TRIALS // 2


class SpotCheck:
    """One round of checks. It remembers its decodes, so comparing them with a second folder costs none."""

    def __init__(self, decoder: Decoder, source: Source, state: State, location: Location) -> None:
        self._decoder, self._source, self._state = decoder, source, state
        self._sources, self._allow_pickle = location.sources, location.options.allow_pickle
        #: How many of the latest candidates could not be decoded, because their files are gone.
        self._gone = 0
        self._fresh: dict[Key, list[Fresh]] = {}
        self._is_random = False
        self._has_repeated = False
        #: Whether the outcome says nothing, because the dataset changed during a decode, or is not to be cached.
        self.is_void = False

    def keys_decoded(self) -> list[Key]:
        return list(self._fresh)

    def run(self, candidates: Iterable[Candidate], count: int) -> Outcome:
        self._gone = 0
        with generators.preserved(self._source.watch.generators):
            outcome = self._run(filter(self._has_its_files, candidates), count)
        # A cache outlives its sources, and the search for a sample to compare must end.
        return Outcome(self._gone, self._gone >= count) if outcome == Outcome(0) and self._gone else outcome

    def _has_its_files(self, candidate: Candidate) -> bool:
        """A changed file costs only its own entries, so it must not count against the cache."""
        files = self._sources.files_in(candidate.record.sources)
        if files is None or any(file.has_changed() for file in files):
            return False
        is_gone = any(file.is_gone() for file in files)
        self._gone += is_gone
        return not is_gone

    def _run(self, candidates: Iterator[Candidate], count: int) -> Outcome:
        votes, compared = _Votes(), list[Candidate]()
        failures: list[Exception] = []
        # A sample that cannot be decoded any more counts as tried, because a cache outlives its sources.
        tried, is_enough = 0, False
        while not is_enough and not self.is_void:
            candidate, turn = next(candidates, None), 0
            if candidate is None and self._is_random and compared:
                # With few entries, each gets several trials.
                turn, place = divmod(votes.trials, len(compared))
                candidate = compared[place]
            if candidate is None or self._decoder.must_not_cache(self._source):
                break
            try:
                trial = self._trial(candidate, turn)
            except Exception as error:
                failures.append(error)
                trial = None
            tried += not turn and candidate.key in self._fresh
            if trial is not None:
                if trial.against and not self._is_random:
                    return Outcome(0, True, Mismatch(candidate, trial.against[0]))
                compared += [] if turn else [candidate]
                votes.add(candidate, trial)
            is_enough = (votes.is_decided() or (turn > 0 and trial is None)) if self._is_random else tried >= count
        if failures and not compared:
            _add_note(failures[-1])
            raise failures[-1]
        if self.is_void:
            return Outcome(0)
        return Outcome(tried, True, votes.mismatch()) if is_enough else Outcome(tried)

    def _trial(self, candidate: Candidate, turn: int) -> _Trial | None:
        """None if this candidate can show nothing."""
        stored = candidate.record
        try:
            sample = deserialize(stored.layout, memoryview(bytearray(stored.body())), allow_pickle=self._allow_pickle)
        except CacheError:
            return None  # such an entry is never served
        first = self._decode(candidate, 2 * turn)
        if first is None:
            return None
        sample = self._source.comparable(sample)
        unlike = list(differences(sample, first.sample))
        if (
            unlike
            and self._source.may_batch
            and self._decoder.is_rounding(self._source, candidate.argument, sample, first)
        ):
            unlike = []
        # Code that seeds a generator draws from it too, and only a second decode tells that from randomness.
        if not unlike and (self._has_repeated or not first.drew):
            return _Trial([], [])
        self._has_repeated = True
        second = self._decode(candidate, 2 * turn + 1)
        if second is None:
            return None
        varying = list(differences(first.sample, second.sample))
        self._is_random |= self._decoder.judge(self._source, first, second, varying)
        if self._decoder.must_not_cache(self._source):
            self.is_void = True
            return None
        if unlike and first.layout == second.layout != stored.layout:
            return _Trial(unlike[:1], [])
        return _Trial([field for field in unlike if field not in varying], varying)

    def _decode(self, candidate: Candidate, number: int) -> Fresh | None:
        decodes = self._fresh.setdefault(candidate.key, [])
        if len(decodes) <= number:
            decodes.append(self._decoder.for_check(self._source, candidate.argument))
        fresh = decodes[min(number, len(decodes) - 1)]
        self.is_void |= fresh.state is None or fresh.state.changes != self._state.changes
        return None if fresh.objection is not None or self.is_void else fresh


def _add_note(error: Exception) -> None:
    with contextlib.suppress(AttributeError):  # Python 3.10 has no notes
        error.add_note(  # type: ignore[attr-defined, unused-ignore]
            "This came from decoding a cached sample to compare it. "
            "To use a cache without its source data, pass spot_check=False. "
            "To keep a model out of the workers, call warm(0) first, which makes the checks in your own process."
        )
