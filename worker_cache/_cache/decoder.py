"""Runs the user's code for one sample, and notices when it is random."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from worker_cache._cache.location import Location
from worker_cache._cache.source import Source
from worker_cache._codec.compare import difference
from worker_cache._codec.deserialize import deserialize
from worker_cache._codec.serialize import serialize
from worker_cache._errors import CacheError, FrozenRandomnessWarning
from worker_cache._identity import generators

#: Decodes that all checks together may add to a run.
CHECK_BUDGET = 16
DRAWS = "draws random numbers"
VARIES = "gave two different results for one sample"

_FROZEN = (
    "{name} {evidence}, so the cache repeats one draw in every epoch, and the spot check cannot compare its values. "
    "Keep only the repeatable work in the cached part, and move random steps such as flips and crops {cure}"
)
_REPEATS = 2
_TOO_SLOW_TO_REPEAT = 0.5
#: Looking at the generators takes 0.3 ms. After the first decodes, do it once in this much decoding.
_SECONDS_BETWEEN_LOOKS = 0.1


class Fresh(NamedTuple):
    """A sample as the cache would give it back. `layout` is None if it cannot be cached."""

    sample: Any
    layout: bytes | None


class Decoder:
    def __init__(self, location: Location) -> None:
        self._location, self._shared = location, location.shared
        self._credit = 16 * _SECONDS_BETWEEN_LOOKS
        self._slowest = 0.0

    def call(self, source: Source, argument: Any) -> Any:
        """The user's code and nothing else. Its errors pass through."""
        start = time.monotonic()
        try:
            return source.watch.decoding(source.decode, argument)
        finally:
            seconds = time.monotonic() - start
            self._credit += seconds
            if seconds > max(2 * self._slowest, 0.1):
                self._slowest = seconds
                with self._shared.editing() as facts:
                    facts.slowest_decode = max(facts.slowest_decode, seconds)

    def patience(self) -> float:
        """How long to wait for another process's decode before taking it for stalled."""
        return max(5.0, 5 * self._shared.facts.slowest_decode)

    def miss(self, source: Source, argument: Any) -> Any:
        """Decode a sample that is about to be stored, with an eye on the generators."""
        if self._credit < _SECONDS_BETWEEN_LOOKS or self._shared.facts.randomness_known:
            return self.call(source, argument)
        self._credit = min(self._credit, 16 * _SECONDS_BETWEEN_LOOKS) - _SECONDS_BETWEEN_LOOKS
        before, start = generators.States(source.watch.generators), time.monotonic()
        sample = self.call(source, argument)
        drew, quick = before.moved(), time.monotonic() - start < _TOO_SLOW_TO_REPEAT
        due = quick and self._location.options.spot_check and self._shared.facts.repeats < _REPEATS
        if not (drew or due) or not self._claim_repeat(drew):
            return sample
        first = self._private(sample)
        if first.layout is not None and self._shared.facts.check_decodes < CHECK_BUDGET:
            self.repeat(source, argument, first, drew)
        return first.sample

    def _claim_repeat(self, drew: bool) -> bool:
        """Whether this process is the one to decode its sample again."""
        with self._shared.editing() as facts:
            is_ours = not facts.randomness_known if drew else facts.repeats < _REPEATS
            facts.randomness_known |= drew
            facts.repeats += not drew
        return is_ours

    def _private(self, sample: Any) -> Fresh:
        allowed = self._location.options.allow_pickle
        try:
            layout, chunks = serialize(sample, allow_pickle=allowed)
            return Fresh(deserialize(layout, memoryview(bytearray().join(chunks)), allow_pickle=allowed), layout)
        except CacheError:
            return Fresh(sample, None)

    def for_check(self, source: Source, argument: Any) -> Fresh:
        """One extra decode. The caller puts the generators back."""
        with self._shared.editing() as facts:
            facts.check_decodes += 1
        return self._private(self.call(source, argument))

    def repeat(self, source: Source, argument: Any, first: Fresh, drew: bool) -> tuple[bool, Fresh]:
        """Decode again, straight after `first`. Returns whether the source is random, and warns if so."""
        with generators.preserved(source.watch.generators) as between:
            try:
                second = self.for_check(source, argument)
            except Exception:  # nobody asked for this decode, so its failure is not theirs to handle
                return False, first
            # Code that seeds a generator from the index moves it too, but to the same state both times.
            evidence = DRAWS if drew and between.moved() else None
        if evidence is None and (field := difference(first.sample, second.sample)) is not None:
            evidence = f"{VARIES} (in {field})"
        if evidence is not None:
            with self._shared.editing() as facts:
                facts.randomness_known = True
            self.warn_random(source, evidence)
        return evidence is not None, second

    def warn_random(self, source: Source, evidence: str = DRAWS) -> None:
        message = _FROZEN.format(name=source.name, evidence=evidence, cure=source.cure)
        self._shared.warn("random", FrozenRandomnessWarning, message)
