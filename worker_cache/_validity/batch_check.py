"""Whether the samples that a dataset decodes in one batch are those that it decodes singly, each in its own place."""

from __future__ import annotations

import enum
from typing import Any

from worker_cache._codec import rounding

#: So many telling matches let a run trust its batches, and so many samples of one batch are compared.
MATCHES_WANTED = 6
#: One distance is clearly less than another if it is less by this factor.
_CLEARLY = 2


class Finding(enum.Enum):
    MATCH = enum.auto()
    #: It would have matched in any other place as well, and so says nothing about the order.
    WEAK_MATCH = enum.auto()
    MISMATCH = enum.auto()


def places_in_order(arguments: list[Any], matches: int) -> list[int]:
    """The order in which to ask for a batch's samples, after this many matches.

    Many readers return their samples sorted. A batch that will be compared is asked for out of order, so that this
    shows. The others are asked for in order, in case it shows only for some.
    """
    places = list(range(len(arguments)))
    if set(map(type, arguments)) in ({int}, {str}):
        places.sort(key=arguments.__getitem__)
    first = 0 if matches >= MATCHES_WANTED else (len(places) + matches) // 2 % len(places)
    return places[first:] + places[:first]


def places_to_compare(batch: list[Any]) -> list[int]:
    """Padding shows in a sample that is unlike the others, so these are spread by their size."""
    count = min(MATCHES_WANTED, len(batch))
    ranked = sorted(range(len(batch)), key=lambda place: rounding.magnitude(batch[place]))
    return [ranked[(len(batch) - 1) * part // (count - 1)] for part in range(count)]


def compare(batch: list[Any], place: int, single: Any, *, is_random: bool) -> Finding:
    """Of random samples, all that can be asked is that no other place fits clearly better."""
    others = [rounding.distance(sample, single) for sample in batch]
    own = others.pop(place)
    if _CLEARLY * min(others) < own or (own > rounding.MOST and not is_random):
        return Finding.MISMATCH
    return Finding.MATCH if _CLEARLY * own < max(others) else Finding.WEAK_MATCH
