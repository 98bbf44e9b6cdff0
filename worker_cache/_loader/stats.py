"""Where an epoch's time went."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple

from worker_cache._loader.obstacles import LIVE, Obstacle
from worker_cache._source.live import LiveCalls

#: A loop that waits for less of its time than this has little to gain.
_SMALL_SHARE = 0.1


class _Details(NamedTuple):
    hits: int = 0
    misses: int = 0
    cure: str = ""
    #: For a dataset that runs live, what caching its decoding saves.
    gain: str = ""


@dataclasses.dataclass(frozen=True)
class LoaderStats:
    """A loader's current or last epoch. Print it for advice."""

    #: "gather", "fused", "workers" or "inline".
    route: str
    #: Why it was not a faster route. It is empty if there is none.
    reason: str
    batches: int
    seconds: float
    #: The seconds that the loop spent in `iter()` and `next()`.
    waited: float
    _details: _Details = dataclasses.field(default=_Details(), repr=False, compare=False)

    def __str__(self) -> str:
        route = f"Route: {self.route}{f', because {self.reason}' if self.reason else ''}."
        if not self.batches:
            return f"{route}\nNo batch has been read yet."
        hits, misses, cure, gain = self._details
        share = self.waited / self.seconds
        rate = f"{hits * 100 // (hits + misses)}% of reads were hits" if hits + misses else "No cache was read"
        time = f"{self.batches:,} batches in {self.seconds:.3g} s, of which the loop waited {share:.0%}. {rate}."
        advice = "The loader is not the bottleneck." if share < _SMALL_SHARE else cure
        return "\n".join(filter(None, (route, time, gain, advice)))


class Meter:
    """Measures one epoch."""

    def __init__(self, route: str, obstacle: Obstacle | None, counts: Callable[[], tuple[int, int]]) -> None:
        self.route, self.obstacle = route, obstacle
        self.batches, self.waited = 0, 0.0
        self._counts, self._first_counts = counts, counts()
        self._last_counts: tuple[int, int] | None = None
        self._start = self._latest = time.perf_counter()

    def note_wait(self, start: float) -> None:
        self._latest = time.perf_counter()
        self._start = min(self._start, start)
        self.waited += self._latest - start

    def finish(self) -> None:
        self._last_counts = self._last_counts or self._counts()

    def stats(self, workers: int, cpus: int, live: LiveCalls | None) -> LoaderStats:
        """The epoch lasts until the loop last asked for a batch."""
        if live is not None:  # which the epoch itself may have shown
            self.obstacle = LIVE
        hits, misses = (
            now - then for now, then in zip(self._last_counts or self._counts(), self._first_counts, strict=True)
        )
        details = _Details(
            hits, misses, self._cure(workers, cpus, is_filling=misses > hits), "" if live is None else live.advice()
        )
        reason = "" if self.obstacle is None else self.obstacle.reason
        return LoaderStats(self.route, reason, self.batches, self._latest - self._start, self.waited, details)

    def _cure(self, workers: int, cpus: int, *, is_filling: bool) -> str:
        if is_filling:
            return "Most samples were decoded. The next epoch will be faster if they fit: see max_size, and warm()."
        if self.obstacle is not None:
            return self.obstacle.cure
        if self.route == "fused" and workers < cpus:
            return f"Raise num_workers: each is a thread, and there are {cpus} CPUs."
        if not workers:
            return "Pass num_workers=2, so that batches are read ahead on threads."
        return "This is the fastest route. Only smaller samples, or more CPUs or memory, would help."
