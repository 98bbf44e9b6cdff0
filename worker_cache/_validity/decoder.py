"""Runs the user's code for one sample, and notices when the result must not be stored, as after a draw."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

from worker_cache._codec import rounding
from worker_cache._codec.compare import difference, differences
from worker_cache._codec.deserialize import deserialize
from worker_cache._codec.serialize import serialize
from worker_cache._errors import CacheError, CacheWarning, FrozenRandomnessWarning, GoesLive
from worker_cache._records.disk.folder import Folder
from worker_cache._records.disk.manifest import FROZEN
from worker_cache._records.location import Location
from worker_cache._reflection import generators
from worker_cache._reflection.draws import Draws
from worker_cache._system.messages import log
from worker_cache._validity import batch_check
from worker_cache._validity.batch_check import Finding
from worker_cache._validity.change.watch import State
from worker_cache._validity.files import listening
from worker_cache._validity.files.noting import Noting
from worker_cache._validity.source import Source

T = TypeVar("T")

#: Once checks have added this many decodes to a run, whatever would need one more check is not cached.
#: A check that has begun is never cut short, and a folder always gets its first.
CHECK_BUDGET = 16

DRAWS = "draws random numbers"
_NOT_CACHED = "{name} {evidence}, so it is not cached. Keep only the repeatable work in it, and do the rest outside it."
_FROZEN = (
    "{name} {evidence}, and this read-only cache repeats one draw in every epoch. "
    "For new draws, leave out read_only=True. To keep this one without a warning, pass freeze_random=True."
)
_REPEATS = 2
_ROUNDING_MARGIN = 3


class Fresh(NamedTuple):
    """One decode, with what was seen while it ran."""

    sample: Any
    #: The state that it ran under. None if that changed meanwhile.
    state: State | None
    #: Why the sample must not be stored, if it must not.
    objection: str | None
    #: The files that it has read.
    files: Noting
    #: What it did to the generators, if that was watched.
    draws: Draws | None = None
    #: Set once the sample has been through the codec, unless it cannot be cached.
    layout: bytes | None = None

    @property
    def drew(self) -> bool:
        return self.draws is not None and self.draws.drew

    def belongs_to(self, state: State) -> bool:
        """Whether it may be stored in the folder of this state."""
        return self.objection is None and self.state is not None and self.state.changes == state.changes


class Decoder:
    def __init__(self, location: Location) -> None:
        self._location, self._shared = location, location.shared
        self._slowest = 0.0

    def call(self, source: Source, argument: Any) -> Any:
        """The user's code and nothing else. Its errors pass through."""
        return self._timed(source, source.decode, argument)[0]

    def _timed(
        self, source: Source, decode: Callable[[Any], T], argument: Any, *, may_be_stored: bool = False
    ) -> tuple[T, State | None, Noting]:
        start, files = time.monotonic(), Noting(source.watch.files, may_be_stored=may_be_stored)
        try:
            result, state = source.watch.decoding(files.during, decode, argument)
            files.pass_on()
            return result, state, files
        finally:
            seconds = time.monotonic() - start
            if seconds > max(2 * self._slowest, 0.1):
                self._slowest = seconds
                with self._shared.editing() as facts:
                    facts.slowest_decode = max(facts.slowest_decode, seconds)

    def _observed(self, source: Source, argument: Any, *, may_be_stored: bool = False) -> Fresh:
        draws = Draws(source.watch)
        decode = functools.partial(draws.during, source.decode_observed)
        (sample, objection), state, files = self._timed(source, decode, argument, may_be_stored=may_be_stored)
        return Fresh(sample, state, objection, files, draws)

    def patience(self) -> float:
        """How long to wait for another process's decode before taking it for stalled."""
        return max(5.0, 5 * self._shared.facts.slowest_decode)

    def checks_left(self) -> int:
        return CHECK_BUDGET - self._shared.facts.check_decodes

    def miss(self, source: Source, argument: Any, state: State | None) -> tuple[Fresh, bool]:
        """Decode a sample. Returns it, and whether it may be stored in the folder of `state`. Raises GoesLive."""
        if self._has_gone_uncached(source) or not source.may_draw:
            sample, state, files = self._timed(source, source.decode, argument, may_be_stored=True)
            return Fresh(sample, state, None, files), not source.may_draw
        fresh = self._observed(source, argument, may_be_stored=state is not None)
        assert fresh.draws is not None
        if fresh.objection is not None:
            if source.is_put_off(fresh.sample):
                source.take_back(argument, fresh.sample, fresh.draws)
            message = f"{source.describe(argument)}: {source.name} {fresh.objection}"
            self._shared.warn("fallback", CacheWarning, message)
            return fresh, False
        is_repeatable = True
        if self._location.serves_frozen_draws():
            self._freeze(source, fresh)
        elif self.must_not_cache(source):
            pass  # that has been found out meanwhile
        elif fresh.drew or fresh.draws.made_a_generator:
            # A private copy, because a second decode may reuse the memory of the first.
            draws, fresh = fresh.draws, self._through_codec(fresh)
            is_repeatable = self._is_seeded(source, argument, fresh, draws)
        elif state is not None and self._claim_repeat():
            fresh = self._through_codec(fresh)
            if fresh.layout is not None:
                self._repeat(source, argument, fresh)
        if not self.must_not_cache(source):
            return fresh, is_repeatable and state is not None and fresh.belongs_to(state)
        if source.can_go_live and fresh.draws is not None:
            source.take_back(argument, fresh.sample, fresh.draws)
            raise GoesLive
        return fresh, False

    def _has_gone_uncached(self, source: Source) -> bool:
        """Raises GoesLive instead if it can."""
        is_random = self.must_not_cache(source)
        if is_random and source.can_go_live:
            raise GoesLive
        return is_random

    def _freeze(self, source: Source, fresh: Fresh) -> None:
        if fresh.drew:
            self._location.mark_as_frozen()
            self.note_random(source)

    def _is_seeded(self, source: Source, argument: Any, fresh: Fresh, draws: Draws) -> bool:
        """Whether a decode that has used a generator would give the same sample again."""
        are_all_seeded = draws.are_all_seeded()
        if source.may_seed and are_all_seeded and self._shared.facts.seeds_from_index:
            return True
        # A seed can lead to where a generator would have got anyway. Only a second decode tells that from a draw.
        may_be_seeded = source.may_seed and (are_all_seeded or not source.watch.keeps_state())
        if (draws.moved and not may_be_seeded) or self.checks_left() <= 0:
            self.note_random(source)
            return False
        return self._repeat(source, argument, fresh)

    def misses(self, source: Source, arguments: list[Any]) -> list[Fresh]:
        """Decode a batch. The result is empty if its samples have to be decoded singly. Raises GoesLive."""
        self._has_gone_uncached(source)
        if self._shared.facts.batch_matches < batch_check.MATCHES_WANTED:
            # One process compares while the others wait, so that their batches cost no checks.
            with self._shared.checking(12 * self.patience()) as held:
                if not held or self._shared.facts.are_batches_refused or len(arguments) < 2:
                    return []
                if self._shared.facts.batch_matches < batch_check.MATCHES_WANTED:
                    return self._compared_batch(source, arguments)
        return self._batch(source, arguments)

    def _batch(self, source: Source, arguments: list[Any]) -> list[Fresh]:
        places = batch_check.places_in_order(arguments, self._shared.facts.batch_matches)
        draws = Draws(source.watch)
        decode = functools.partial(draws.during, source.decode_many)
        samples, state, files = self._timed(source, decode, [arguments[place] for place in places], may_be_stored=True)
        if draws.drew and not self._location.serves_frozen_draws():
            draws.undo()  # single decodes will show which samples draw
            return []
        if not samples:
            return []
        by_place = dict(zip(places, samples, strict=True))
        batch = [Fresh(by_place[place], state, None, files, draws) for place in range(len(arguments))]
        self._freeze(source, batch[0])
        return batch

    def _compared_batch(self, source: Source, arguments: list[Any]) -> list[Fresh]:
        """A sample is served in other company later, so it must not depend on its batch, as by padding."""
        if self.checks_left() <= 0:
            self._stop_batches(
                "The samples that were compared are too much alike to show that __getitems__ keeps order"
            )
            return []
        # Private copies, because a single decode may reuse the batch's memory.
        batch = list(map(self._through_codec, self._batch(source, arguments)))
        if not batch or any(fresh.layout is None for fresh in batch):
            return []
        samples, matches = [source.comparable(fresh.sample) for fresh in batch], 0
        for place in batch_check.places_to_compare(samples):
            with generators.preserved(source.watch.generators):
                single = self.for_check(source, arguments[place]).sample
            finding = batch_check.compare(samples, place, single, is_random=batch[0].drew)
            if finding is Finding.MISMATCH:
                self._stop_batches(_unlike(source, samples[place], single))
                return []
            matches += finding is Finding.MATCH
        with self._shared.editing() as facts:
            facts.batch_matches += matches
        return batch

    def _stop_batches(self, reason: str) -> None:
        with self._shared.editing() as facts:
            facts.are_batches_refused = True
        message = (
            f"{reason}, so decode_batch is not used. "
            "Return the samples in the order of the indices, pad to a fixed length, and use eval mode."
        )
        self._shared.warn("batches", CacheWarning, message)

    def is_rounding(self, source: Source, argument: Any, stored: Any, single: Fresh) -> bool:
        """Whether a sample that may have been stored from a batch differs from a single decode only by rounding."""
        error = rounding.distance(stored, single.sample, above_floor=True)
        if not error or single.drew:
            return not error
        # A model in half precision may give float32, so decode the sample in a batch to see how much it rounds.
        samples = [single.sample]
        with contextlib.suppress(Exception):  # a companion may be a bad file
            companions = source.with_companions(argument)
            samples = listening.aside(self._timed, source, source.decode_many, companions)[0] or samples
        batched = self._comparable(source, Fresh(samples[0], None, None, single.files)).sample
        noise = rounding.distance(batched, single.sample)
        if noise > rounding.MOST:
            self._stop_batches(_unlike(source, batched, single.sample))
        return noise <= rounding.MOST and error <= _ROUNDING_MARGIN * noise

    def _claim_repeat(self) -> bool:
        """Whether this process is to decode its sample again. The first few are, to find draws that we cannot see."""
        if not self._location.options.spot_check or self._shared.facts.repeats >= _REPEATS:
            return False
        with self._shared.editing() as facts:
            facts.repeats += 1
        return facts.repeats <= _REPEATS

    def _repeat(self, source: Source, argument: Any, first: Fresh) -> bool:
        """Decode a sample again, and say whether that shows it to be repeatable."""
        first = self._comparable(source, first)
        with generators.preserved(source.watch.generators):
            try:
                second = self.for_check(source, argument)
            except Exception:  # nobody asked for this decode, so its failure is not theirs to handle
                return False
        if second.objection is not None or second.state is None or second.state is not first.state:
            return False
        varying = [] if first.layout is None else list(differences(first.sample, second.sample))
        return not self.judge(source, first, second, varying)

    def _through_codec(self, fresh: Fresh) -> Fresh:
        """With a private sample, as the cache would give it back."""
        allowed = self._location.options.allow_pickle
        try:
            layout, chunks = serialize(fresh.sample, allow_pickle=allowed)
            sample = deserialize(layout, memoryview(bytearray().join(chunks)), allow_pickle=allowed)
        except CacheError:
            return fresh
        return fresh._replace(sample=sample, layout=layout)

    def for_check(self, source: Source, argument: Any) -> Fresh:
        """One extra decode. The caller puts the generators back."""
        with self._shared.editing() as facts:
            facts.check_decodes += 1
        return self._comparable(source, listening.aside(self._observed, source, argument))

    def _comparable(self, source: Source, fresh: Fresh) -> Fresh:
        fresh = self._through_codec(fresh)
        return fresh._replace(sample=source.comparable(fresh.sample))

    def judge(self, source: Source, first: Fresh, second: Fresh, varying: list[str]) -> bool:
        """Whether two decodes of one sample, one straight after the other, show randomness. The run is told if so."""
        # Code that seeds a generator from the index moves it too, but to the same state both times.
        draws = second.drew or (first.drew and not source.may_seed)
        if draws:
            self.note_random(source)
        elif varying:
            self.note_random(source, f"gave two different results for one sample (in {varying[0]})")
        elif first.drew or (first.draws is not None and first.draws.made_a_generator):
            with self._shared.editing() as facts:
                facts.seeds_from_index = True
        return draws or bool(varying)

    def note_random(self, source: Source, evidence: str = DRAWS) -> None:
        if source.name in self._shared.facts.random_code or self._location.options.freeze_random:
            return
        if self._location.serves_frozen_draws():
            message = _FROZEN.format(name=source.name, evidence=evidence)
            return self._shared.warn("frozen", FrozenRandomnessWarning, message)
        with self._shared.editing() as facts:
            facts.random_code[source.name] = evidence
        if source.can_go_live:
            log.info("%s %s, so it runs live, and the files that it decodes are cached.", source.name, evidence)
        else:
            message = _NOT_CACHED.format(name=source.name, evidence=evidence)
            self._shared.warn(f"random {source.name}", FrozenRandomnessWarning, message)

    def go_live_without_a_key(self, source: Source, index: Any) -> NoReturn:
        evidence = f"is indexed by a {type(index).__name__}, which we cannot make a key of"
        with self._shared.editing() as facts:
            facts.random_code.setdefault(source.name, evidence)
        message = (
            f"{source.name} {evidence}. So it runs live, on every read, and only the files that it decodes are "
            "cached. If the same indices come again in every epoch, pass key= to cache whole samples."
        )
        self._shared.warn("unkeyed", CacheWarning, message)
        raise GoesLive

    def heed_mark(self, source: Source, folder: Folder | None) -> None:
        """A cache that is marked as frozen shows that its dataset is random."""
        if folder is not None and folder.manifest.draws == FROZEN and not self._location.serves_frozen_draws():
            self.note_random(source)

    def must_not_cache(self, source: Source) -> bool:
        """Whether the run knows this code to be random, and has not been asked to keep one draw."""
        return source.name in self._shared.facts.random_code


def _unlike(source: Source, batched: Any, single: Any) -> str:
    field = difference(batched, single)
    return f"{source.name} gives another result (in {field}) than __getitems__ does for the same sample in a batch"
