"""The caches behind a dataset: those of a `ConcatDataset`, or one, which is a concatenation of one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset

from worker_cache._batching.view import CacheView, view_of
from worker_cache._records.fetch import Records
from worker_cache._records.rows import Keys, Numbers, Rows
from worker_cache._records.shared_state import Tally
from worker_cache._system import processes
from worker_cache._system.lazy import lazy
from worker_cache._torch import datasets


class Caches:
    def __init__(
        self, dataset: Any, views: list[CacheView], subsets: Sequence[Subset[Any]] = (), bounds: Numbers | None = None
    ) -> None:
        """`subsets` and `bounds` are those of a concatenation, as `Keys` takes them."""
        self.dataset, self.views, self.subsets, self._bounds = dataset, views, subsets, bounds
        self.records = views[0].cache.records if len(views) == 1 else Records([view.cache.location for view in views])

    def with_views(self, views: list[CacheView]) -> Caches:
        return Caches(self.dataset, views, self.subsets, self._bounds)

    def keep_mappings_of(self, earlier: Caches | None) -> None:
        """Mapping the files again for each epoch would cost a page fault for each record."""
        if earlier is not None and [view.cache for view in earlier.views] == [view.cache for view in self.views]:
            self.records = earlier.records

    def keys(self) -> Keys:
        return Keys([view.member for view in self.views], self.subsets, self._bounds)

    def begin_epoch(self) -> None:
        self.records.look_again()
        for view in self.views:
            view.cache.begin_epoch(view.source)

    def read_ahead(self, indices: Iterable[Any]) -> None:
        self.records.read_ahead(self.keys().rows(indices))

    @lazy
    def fuses(self) -> bool:
        return any(view.cache.options.fuse for view in self.views)

    @lazy
    def _has_a_live_member(self) -> bool:
        return any(view.live for view in self.views)

    def count(self, rows: Rows, decoded: Sequence[int] = ()) -> None:
        """Count the places that were `decoded` as misses, and the others as hits."""
        if isinstance(rows.caches, int):
            self.views[rows.caches].cache.shared.count(len(rows.keys) - len(decoded), len(decoded))
        elif decoded or processes.is_helper() or self._has_a_live_member:
            misses = rows.by_cache(decoded)
            for number, places in rows.by_cache().items():
                missed = len(misses.get(number, ()))
                if not self.views[number].live:  # that counts its calls
                    self.views[number].cache.shared.count(len(places) - missed, missed)
        else:
            self._tally.add(rows.caches)

    @lazy
    def _tally(self) -> Tally:
        return Tally([view.cache.shared for view in self.views])

    def counts(self) -> tuple[int, int]:
        """The hits and misses of this run."""
        counts = [shared.counts() for shared in {view.cache.shared for view in self.views}]
        return sum(hits for hits, _ in counts), sum(misses for _, misses in counts)


def caches_of(dataset: Any) -> Caches | None:
    """None unless every sample comes from a `CachedDataset`."""
    if (view := view_of(dataset)) is not None:
        return Caches(dataset, [view])
    subsets, inner = datasets.unwrap_subsets(dataset)
    members = list(datasets.members_of(inner)) if datasets.is_concatenation(inner) else []
    views = [view for _, member in members if (view := view_of(member)) is not None]
    if not members or len(views) < len(members):
        return None
    return Caches(dataset, views, subsets, np.array([*(start for start, _ in members), len(inner)], np.int64))
