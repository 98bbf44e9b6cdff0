"""Figures about a cache."""

from __future__ import annotations

import dataclasses
from typing import Any

from worker_cache._records.disk.sizes import format_size


@dataclasses.dataclass(frozen=True)
class CacheStats:
    """`hits` and `misses` count one object's reads in this run, over all its workers. The rest describe the disk."""

    hits: int
    misses: int
    entries: int
    #: Bytes.
    size: int
    complete: bool
    #: From `warm(errors="skip")`: for each index that was skipped, the text of its error.
    failed: dict[Any, str] = dataclasses.field(default_factory=dict, hash=False)
    #: What is cached, where that is not simply the samples.
    _cached: str = dataclasses.field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        reads = self.hits + self.misses
        rate = f" ({self.hits * 100 // reads}% hits)" if reads else ""
        disk = f"{self.entries:,} entries, {format_size(self.size)}{', complete' if self.complete else ''}"
        skipped = f", {len(self.failed):,} failed" if self.failed else ""
        counts = f"{disk}{skipped}; {self.hits:,} hits, {self.misses:,} misses{rate}"
        return f"{counts}; {self._cached}" if self._cached else counts


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What a complete cache would take, judging by a few samples."""

    #: Bytes on disk.
    size: int
    #: Time to decode every sample, with the workers that were asked about.
    seconds: float
    #: The least and the most bytes that are likely, if the samples vary so widely that the size is uncertain.
    _range: tuple[int, int] | None = dataclasses.field(default=None, repr=False)

    def __str__(self) -> str:
        time = f"{self.seconds:.1f} s" if self.seconds < 120 else f"{self.seconds / 60:.0f} min"
        spread = (
            "" if self._range is None else " (between {} and {}: sizes vary)".format(*map(format_size, self._range))
        )
        return f"about {format_size(self.size)}{spread} and {time}"
