"""Remembers the source files that have been found unchanged, for all the processes of a run.

It is a set of digests that any process may add to with no lock. One that gets lost costs only another comparison.
"""

from __future__ import annotations

from xxhash import xxh3_64_intdigest

from worker_cache._records.shared_state import SharedState
from worker_cache._system.shared_blocks import Area

_BUCKET, _FEWEST_BUCKETS, _MOST_WORDS = 8, 128, 100 << 20


class ComparedFiles:
    """A hash table in levels, each four times the one before, so it takes little memory while it is small."""

    def __init__(self, shared: SharedState, expected: int) -> None:
        #: The first word of each level, and its buckets. Word 0 is the seed of the digests.
        self._levels = []
        words, buckets = _BUCKET, min(max(expected // 4, _FEWEST_BUCKETS), _MOST_WORDS // (2 * _BUCKET))
        while words + buckets * _BUCKET <= _MOST_WORDS:
            self._levels.append((words, buckets))
            words, buckets = words + buckets * _BUCKET, 4 * buckets
        self._words = shared.area(Area.COMPARED_FILES, 8 * words).data.cast("Q")

    def _find(self, packed: bytes) -> tuple[int, int]:
        """The digest, and the word that has it or would get it."""
        words = self._words
        digest = xxh3_64_intdigest(packed, words[0]) or 1
        for first, buckets in self._levels:
            start = first + digest % buckets * _BUCKET
            bucket = words[start : start + _BUCKET].tolist()
            if digest in bucket:
                return digest, start + bucket.index(digest)
            if not bucket[-1]:
                return digest, start + bucket.index(0)
        return digest, start

    def __contains__(self, packed: bytes) -> bool:
        digest, word = self._find(packed)
        return self._words[word] == digest

    def add(self, packed: bytes) -> None:
        digest, word = self._find(packed)
        self._words[word] = digest

    def forget_all(self) -> None:
        self._words[0] += 1
