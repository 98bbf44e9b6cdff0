"""What the cached calls of a live dataset have cost and saved, over all the processes of a run.

The counters are shared with no lock. They may lose a count, which affects only speed and advice.
"""

from __future__ import annotations

from xxhash import xxh3_64_intdigest

from worker_cache._records.shared_state import SharedState
from worker_cache._system.shared_blocks import Area

_SITES, _WORDS = 1023, 8
_ROWS_SIZE, _MARKS_SIZE = (_SITES + 1) * _WORDS * 8, 16 << 20
_SAMPLES, _CALLS, _SAMPLE_TIME, _CALL_TIME, _DECODE_TIME = range(5)
_HITS, _SLOW_HITS, _VERY_SLOW_HITS, _REVISITS, _NEW_ON_REVISITS = range(5)
#: A site is judged after this many calls. A close race takes longer to call.
_ENOUGH_VERY_SLOW_HITS, _ENOUGH_SLOW_HITS, _ENOUGH_NEW = 64, 512, 24


class Site:
    """One line of code that calls a reader, or one call that `only=` names."""

    def __init__(self, words: memoryview, name: str) -> None:
        self._words, self.name = words, name

    def note_hit(self, time: int, decode_time: int) -> None:
        self._words[_HITS] += 1
        self._words[_SLOW_HITS] += time > decode_time
        self._words[_VERY_SLOW_HITS] += time > 4 * decode_time

    def note_revisit(self, *, is_new: bool) -> None:
        """A call for a sample that has been read before."""
        self._words[_REVISITS] += 1
        self._words[_NEW_ON_REVISITS] += is_new

    @property
    def has_slow_hits(self) -> bool:
        """Whether most hits took longer than their decodes. A vote, because one pause would outweigh a sum."""
        most, slow, very_slow = 0.75 * self._words[_HITS], self._words[_SLOW_HITS], self._words[_VERY_SLOW_HITS]
        return slow >= max(most, _ENOUGH_SLOW_HITS) or very_slow >= max(most, _ENOUGH_VERY_SLOW_HITS)

    @property
    def has_keys_that_do_not_recur(self) -> bool:
        new = self._words[_NEW_ON_REVISITS]
        return new >= _ENOUGH_NEW and new > 0.75 * self._words[_REVISITS]


class Figures:
    """All times are nanoseconds."""

    def __init__(self, shared: SharedState) -> None:
        memory = shared.area(Area.FIGURES, _ROWS_SIZE + _MARKS_SIZE).data
        self._words, self._marks = memory[:_ROWS_SIZE].cast("q"), memory[_ROWS_SIZE:]
        self._sites: dict[str, Site] = {}

    def site(self, name: str) -> Site:
        if name not in self._sites:
            start = (1 + _digest(name) % _SITES) * _WORDS
            self._sites[name] = Site(self._words[start : start + _WORDS], name)
        return self._sites[name]

    def visit(self, index: int | bytes) -> bool:
        """Note that a sample is being read, and say whether it has been before."""
        byte, bit = divmod((index if type(index) is int else _digest(index)) % (8 * _MARKS_SIZE), 8)
        marks = self._marks[byte]
        self._marks[byte] = marks | 1 << bit
        return bool(marks >> bit & 1)

    def note_sample(self, time: int) -> None:
        self._words[_SAMPLES] += 1
        self._words[_SAMPLE_TIME] += time

    def note_call(self, time: int, decode_time: int) -> None:
        """`decode_time` is what the call takes without the cache."""
        self._words[_CALLS] += 1
        self._words[_CALL_TIME] += time
        self._words[_DECODE_TIME] += decode_time

    @property
    def samples(self) -> int:
        return self._words[_SAMPLES]

    @property
    def calls(self) -> int:
        return self._words[_CALLS]

    def decoding_share(self) -> float:
        """The share of the uncached dataset's time that goes into the calls which we can cache."""
        rest = max(self._words[_SAMPLE_TIME] - self._words[_CALL_TIME], 1)
        return self._words[_DECODE_TIME] / (rest + self._words[_DECODE_TIME])


def _digest(value: object) -> int:
    return xxh3_64_intdigest(ascii(value).encode())
