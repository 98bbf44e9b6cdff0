"""Where an epoch's time went."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from worker_cache._batching.caches import caches_of
from worker_cache._cache.cache import Cache
from worker_cache._loader import advice
from worker_cache._loader.obstacles import LIVE, MISSES, Obstacle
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
        last = "The loader is not the bottleneck." if share < _SMALL_SHARE else cure
        return "\n".join(filter(None, (route, time, gain, last)))


class Meter:
    """Measures one epoch."""

    def __init__(self, route: str, obstacle: Obstacle | None, counts: Callable[[], tuple[int, int]]) -> None:
        self.route, self.obstacle = route, obstacle
        self.batches, self.waited = 0, 0.0
        self._counts, self._first_counts = counts, counts()
        self._last_counts: tuple[int, int] | None = None
        self._start = self._latest = time.perf_counter()
        #: By the number of batches that were tried, whether their samples can be stacked.
        self._alike: dict[int, bool] = {}

    def note_wait(self, start: float) -> None:
        self._latest = time.perf_counter()
        self._start = min(self._start, start)
        self.waited += self._latest - start

    def finish(self) -> None:
        self._last_counts = self._last_counts or self._counts()

    def stats(
        self, loader: DataLoader[Any], caches: Sequence[Cache], live: LiveCalls | None, latest: Sequence[Any]
    ) -> LoaderStats:
        """The epoch lasts until the loop last asked for a batch. `latest` has the indices of its last few batches."""
        if live is not None:  # which the epoch itself may have shown
            self.obstacle = LIVE
        hits, misses = (
            now - then for now, then in zip(self._last_counts or self._counts(), self._first_counts, strict=True)
        )
        obstacle = MISSES if misses > hits else self.obstacle
        if obstacle is not None and obstacle.cure_if_alike and self._are_alike(loader, latest):
            obstacle = obstacle._replace(cure=obstacle.cure_if_alike)
        cure = advice.cure(loader, self.route, obstacle, caches)
        details = _Details(hits, misses, cure, "" if live is None else live.advice())
        reason = "" if self.obstacle is None else self.obstacle.reason
        return LoaderStats(self.route, reason, self.batches, self._latest - self._start, self.waited, details)

    def _are_alike(self, loader: DataLoader[Any], latest: Sequence[Any]) -> bool:
        """A loop may ask for its statistics at every step, so the answer is kept."""
        if len(latest) not in self._alike:
            caches = caches_of(loader.dataset)
            batches = [list(latest)] if loader.batch_sampler is None else list(latest)
            self._alike[len(latest)] = caches is not None and advice.are_made_in_one_piece(caches, batches)
        return self._alike[len(latest)]
