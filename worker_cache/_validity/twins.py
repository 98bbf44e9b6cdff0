"""Makes sure that indices to which `key=` gives one key have one sample."""

from __future__ import annotations

import contextlib
import reprlib
from typing import Any

from worker_cache._codec.classes import attributes
from worker_cache._codec.compare import difference
from worker_cache._errors import SharedKeyError
from worker_cache._records.sample_keys import MOST_TWINS, SampleKeys
from worker_cache._records.shared_state import SharedState
from worker_cache._reflection import generators
from worker_cache._validity.decoder import Decoder
from worker_cache._validity.source import Source

_shown = reprlib.Repr()
_shown.maxstring = _shown.maxother = 200


def are_unchecked(keys: SampleKeys, shared: SharedState) -> bool:
    return bool(keys.twins) and shared.facts.twins_compared < _due(keys)


def _due(keys: SampleKeys) -> int:
    """All processes have the pairs of a table. Other pairs turn up as each process reads."""
    return len(keys.twins) if len(keys.table) else MOST_TWINS


def check(keys: SampleKeys, shared: SharedState, decoder: Decoder, source: Source) -> None:
    """Raises SharedKeyError, and does so again at every call. The caller holds the lock for checks."""
    pairs = list(keys.twins) if are_unchecked(keys, shared) else []
    for first, second in pairs:
        samples = _unlike_samples(decoder, source, first, second)
        if samples is not None:
            raise SharedKeyError(
                f"key= gives {_shown.repr(keys.function(first))} to both sample {_index(first)} and sample "
                f"{_index(second)}, which differ (in {difference(*samples)}):\n"
                f"  {_shown.repr(samples[0])}\n  {_shown.repr(samples[1])}\n"
                "A key must hold all that tells a sample from the others, such as its path and its label."
            )
    with shared.editing() as facts:
        facts.twins_compared += len(pairs)
    if not len(keys.table):
        del keys.twins[: len(pairs)]


def _unlike_samples(decoder: Decoder, source: Source, first: Any, second: Any) -> tuple[Any, Any] | None:
    """None unless their indices are what makes them differ."""
    with generators.preserved(source.watch.generators), contextlib.suppress(Exception):
        one, other = decoder.for_check(source, first), decoder.for_check(source, second)
        if one.objection or other.objection or difference(one.sample, other.sample) is None:
            return None
        again = decoder.for_check(source, first)
        is_random = again.draws is not None and not again.draws.are_all_seeded()
        if not is_random and difference(one.sample, again.sample) is None:
            return one.sample, other.sample
    return None


def _index(index: Any) -> str:
    has_own_text = any("__repr__" in vars(cls) for cls in type(index).__mro__[:-1])
    return _shown.repr(index) if has_own_text else f"{type(index).__name__}({_shown.repr(attributes(index))})"
