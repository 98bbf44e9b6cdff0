"""The caches behind a loader's dataset: one, or those of a `ConcatDataset`."""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from worker_cache._batching.view import CacheView, view_of
from worker_cache._records.fetch import Positions
from worker_cache._source import whole


@dataclasses.dataclass
class Caches:
    dataset: Any
    views: list[CacheView]
    #: The subsets around the concatenation, and the index at which each member of it starts and the last one ends.
    subsets: Sequence[Subset[Any]] = ()
    bounds: Positions | None = None

    def locate(self, indices: Any) -> tuple[Positions, Positions]:
        """For each index of a concatenation, the number of its member and its index there."""
        assert self.bounds is not None
        if self.subsets or not isinstance(indices, np.ndarray):
            indices = np.array(list(map(operator.index, whole.through(self.subsets, indices))), np.int64)
        if indices.view(np.uint64).max() >= self.bounds[-1]:
            raise IndexError("ConcatDataset itself has to say what a negative or too large an index means")
        members = self.bounds.searchsorted(indices, "right") - 1
        return members, indices - self.bounds[members]

    def by_member(self, indices: Iterable[Any]) -> dict[int, dict[int, Any]]:
        """For each member that is asked for, its indices by their place in the batch."""
        if self.bounds is None:
            return {0: dict(enumerate(indices))}
        groups: dict[int, dict[int, Any]] = collections.defaultdict(dict)
        members, own_indices = self.locate(indices)
        for place, (member, index) in enumerate(zip(members.tolist(), own_indices.tolist(), strict=True)):
            groups[member][place] = index
        return groups

    def counts(self) -> tuple[int, int]:
        """The hits and misses of this run."""
        counts = [shared.counts() for shared in {view.cache.shared for view in self.views}]
        return sum(hits for hits, _ in counts), sum(misses for _, misses in counts)


def _is_concatenation(dataset: Any) -> bool:
    is_plain = getattr(type(dataset), "__getitem__", None) is ConcatDataset.__getitem__
    return is_plain and not hasattr(dataset, "__getitems__")


def _members(dataset: Any, start: int) -> Iterator[tuple[int, Any]]:
    """Those that are not empty, each with its first index."""
    starts = [0, *dataset.cumulative_sizes]
    for member, first, end in zip(dataset.datasets, starts, starts[1:], strict=False):
        if _is_concatenation(member):
            yield from _members(member, start + first)
        elif end > first:
            yield start + first, member


def caches_of(dataset: Any) -> Caches | None:
    """None unless every sample comes from a `CachedDataset`."""
    if (view := view_of(dataset)) is not None:
        return Caches(dataset, [view])
    subsets, inner = whole.unwrap_subsets(dataset)
    members = list(_members(inner, 0)) if _is_concatenation(inner) else []
    views = [view for _, member in members if (view := view_of(member)) is not None]
    if not members or len(views) < len(members):
        return None
    return Caches(dataset, views, subsets, np.array([*(start for start, _ in members), len(inner)], np.int64))
