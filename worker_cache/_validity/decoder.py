"""Runs the user's code for one sample, and notices when the result must not be stored or will not repeat."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from worker_cache._codec import rounding
from worker_cache._codec.compare import difference, differences
from worker_cache._codec.deserialize import deserialize
from worker_cache._codec.serialize import serialize
from worker_cache._errors import CacheError, CacheWarning, FrozenRandomnessWarning
from worker_cache._records.location import Location
from worker_cache._reflection import generators
from worker_cache._validity.change.watch import State
from worker_cache._validity.source import Source

T = TypeVar("T")

#: Decodes that all checks together may add to a run.
CHECK_BUDGET = 16

_DRAWS = "draws random numbers"
_FROZEN = (
    "{name} {evidence}, so the cache repeats one draw in every epoch. "
    "Keep only the repeatable work in the cached part, and move random steps such as flips and crops {cure}"
)
_REPEATS = 2
_ROUNDING_MARGIN, _SINGLES_COMPARED = 3, 6
_TOO_SLOW_TO_REPEAT = 0.5
#: Looking at the generators takes 0.3 ms. After the first decodes, do it once in this much decoding.
_SECONDS_BETWEEN_LOOKS = 0.1


class Fresh(NamedTuple):
    """One decode, with what was seen while it ran."""

    sample: Any
    #: The state that it ran under. None if that changed meanwhile.
    state: State | None
    #: Why the sample must not be stored, if it must not.
    objection: str | None
    #: Whether it was seen to change the state of a generator.
    drew: bool = False
    #: Set once the sample has been through the codec, unless it cannot be cached.
    layout: bytes | None = None

    def belongs_to(self, state: State) -> bool:
        """Whether it may be stored in the folder of this state."""
        return self.objection is None and self.state is not None and self.state.changes == state.changes


class Decoder:
    def __init__(self, location: Location) -> None:
        self._location, self._shared = location, location.shared
        #: Time spent on decoding that has not yet been used to pay for a look at the generators.
        self._seconds_decoded = 16 * _SECONDS_BETWEEN_LOOKS
        self._slowest = 0.0

    def call(self, source: Source, argument: Any) -> Any:
        """The user's code and nothing else. Its errors pass through."""
        return self._timed(source, source.decode, argument)[0]

    def _timed(self, source: Source, decode: Callable[[Any], T], argument: Any) -> tuple[T, State | None]:
        start = time.monotonic()
        try:
            return source.watch.decoding(decode, argument)
        finally:
            seconds = time.monotonic() - start
            self._seconds_decoded += seconds
            if seconds > max(2 * self._slowest, 0.1):
                self._slowest = seconds
                with self._shared.editing() as facts:
                    facts.slowest_decode = max(facts.slowest_decode, seconds)

    def _observed(self, source: Source, argument: Any, *, for_draws: bool) -> Fresh:
        before = generators.States(source.watch.generators) if for_draws else None
        (sample, objection), state = self._timed(source, source.decode_observed, argument)
        return Fresh(sample, state, objection, drew=before is not None and before.moved())

    def patience(self) -> float:
        """How long to wait for another process's decode before taking it for stalled."""
        return max(5.0, 5 * self._shared.facts.slowest_decode)

    def checks_left(self) -> int:
        return CHECK_BUDGET - self._shared.facts.check_decodes

    def miss(self, source: Source, argument: Any, state: State) -> tuple[Any, bool]:
        """Decode a sample for the folder of `state`. Returns it, and whether it may be stored there."""
        looks = self._seconds_decoded >= _SECONDS_BETWEEN_LOOKS and not self._shared.facts.randomness_known
        if looks:
            self._seconds_decoded = min(self._seconds_decoded, 16 * _SECONDS_BETWEEN_LOOKS) - _SECONDS_BETWEEN_LOOKS
        start = time.monotonic()
        fresh = self._observed(source, argument, for_draws=looks)
        if fresh.objection is not None:
            message = f"{source.describe(argument)}: {source.name} {fresh.objection}"
            self._shared.warn("fallback", CacheWarning, message)
            return fresh.sample, False
        if looks and self._claim_repeat(fresh.drew, is_quick=time.monotonic() - start < _TOO_SLOW_TO_REPEAT):
            fresh = self._through_codec(fresh)
            self._repeat(source, argument, fresh)
        return fresh.sample, fresh.belongs_to(state)

    def misses(self, source: Source, arguments: list[Any]) -> list[Fresh]:
        """Decode a batch. The result is empty if its samples have to be decoded singly."""
        is_first = self._shared.facts.batches_agree is None
        before = generators.States(source.watch.generators) if is_first else None
        samples, state = self._timed(source, source.decode_many, arguments)
        drew = before is not None and before.moved()
        batch = [Fresh(sample, state, None, drew) for sample in samples or ()]
        return batch if not is_first or len(batch) < 2 or self._agrees_with_singles(source, arguments, batch) else []

    def _agrees_with_singles(self, source: Source, arguments: list[Any], batch: list[Fresh]) -> bool:
        """A sample is served in other company later, so it must not depend on its batch, as by padding."""
        count = min(_SINGLES_COMPARED, len(batch), max(self.checks_left() // 2, 0))
        # Padding shows in a sample that is unlike the others, so these are spread by their size.
        ranked = sorted(range(len(batch)), key=lambda place: rounding.magnitude(batch[place].sample))
        for place in (ranked[(len(batch) - 1) * part // max(count - 1, 1)] for part in range(count)):
            first = self._through_codec(batch[place])
            with generators.preserved(source.watch.generators):
                second = self.for_check(source, arguments[place])
            if first.layout is None or rounding.distance(first.sample, second.sample) <= rounding.MOST:
                continue
            if not batch[0].drew:
                self._stop_batches(source, first.sample, second.sample)
                return False
            self.warn_random(source)
            break
        with self._shared.editing() as facts:
            facts.batches_agree = facts.batches_agree is not False
        return True

    def _stop_batches(self, source: Source, batched: Any, single: Any) -> None:
        with self._shared.editing() as facts:
            facts.batches_agree = False
        message = (
            f"{source.name} gives another result (in {difference(batched, single)}) than __getitems__ does for the "
            "same sample in a batch, so decode_batch is not used. Pad to a fixed length, and use eval mode."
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
            samples = self._timed(source, source.decode_many, source.with_companions(argument))[0] or samples
        batched = self._through_codec(Fresh(samples[0], None, None)).sample
        noise = rounding.distance(batched, single.sample)
        if noise > rounding.MOST:
            self._stop_batches(source, batched, single.sample)
        return noise <= rounding.MOST and error <= _ROUNDING_MARGIN * noise

    def _claim_repeat(self, drew: bool, is_quick: bool) -> bool:
        """Whether this process is to decode its sample again. The first few are, and the first that draws."""
        if not drew and not (is_quick and self._location.options.spot_check and self._shared.facts.repeats < _REPEATS):
            return False
        with self._shared.editing() as facts:
            is_ours = not facts.randomness_known if drew else facts.repeats < _REPEATS
            facts.randomness_known |= drew
            facts.repeats += not drew
        return is_ours and self.checks_left() > 0

    def _repeat(self, source: Source, argument: Any, first: Fresh) -> None:
        if first.layout is None:
            return
        with generators.preserved(source.watch.generators):
            try:
                second = self.for_check(source, argument)
            except Exception:  # nobody asked for this decode, so its failure is not theirs to handle
                return
        if second.objection is None and second.state is not None and second.state is first.state:
            self.judge(source, first, second, list(differences(first.sample, second.sample)))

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
        return self._through_codec(self._observed(source, argument, for_draws=True))

    def judge(self, source: Source, first: Fresh, second: Fresh, varying: list[str]) -> bool:
        """Whether two decodes of one sample, one straight after the other, show randomness. It warns if so."""
        # Code that seeds a generator from the index moves it too, but to the same state both times.
        if first.drew and second.drew:
            self.warn_random(source)
        elif varying:
            self.warn_random(source, f"gave two different results for one sample (in {varying[0]})")
        return bool(varying) or (first.drew and second.drew)

    def warn_random(self, source: Source, evidence: str = _DRAWS) -> None:
        if not self._shared.facts.randomness_known:
            with self._shared.editing() as facts:
                facts.randomness_known = True
        message = _FROZEN.format(name=source.name, evidence=evidence, cure=source.cure)
        if not self._location.options.freeze_random:
            self._shared.warn("random", FrozenRandomnessWarning, message)
