"""Remembers the source files that have been found unchanged, for all the processes of a run.

It is a set of digests that any process may add to with no lock. One that gets lost costs only another comparison.
"""

from __future__ import annotations

from xxhash import xxh3_64_intdigest

from worker_cache._records.shared_state import SharedState
from worker_cache._system.shared_blocks import Area

_BUCKET = 8
#: Each level has four times the buckets of the one before, so the set takes little memory while it is small.
_BUCKETS = [128 * 4**level for level in range(9)]
#: The first word of each level, and its buckets. Word 0 is the seed of the digests.
_LEVELS = [(_BUCKET * (1 + sum(_BUCKETS[:level])), buckets) for level, buckets in enumerate(_BUCKETS)]


class ComparedFiles:
    def __init__(self, shared: SharedState) -> None:
        self._words = shared.area(Area.COMPARED_FILES, 8 * _BUCKET * (1 + sum(_BUCKETS))).data.cast("Q")

    def _find(self, packed: bytes) -> tuple[int, int]:
        """The digest, and the word that has it or would get it."""
        words = self._words
        digest = xxh3_64_intdigest(packed, words[0]) or 1
        for first, buckets in _LEVELS:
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
