"""Reads collated batches from trusted caches, on any thread."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from worker_cache._batching.caches import Caches
from worker_cache._batching.fused.batches import FusedBatches
from worker_cache._batching.gather import Gather
from worker_cache._cache.joint_fetch import JointFetcher, Part
from worker_cache._loader.order import Indices, as_list
from worker_cache._records.fetch import Builder, Positions
from worker_cache._source import whole


class Reader:
    def __init__(
        self, caches: Caches, parts: list[Part], joint: JointFetcher | None, maker: Gather | FusedBatches
    ) -> None:
        """`joint` is for a concatenation."""
        self._caches, self._parts, self._joint, self._maker = caches, parts, joint, maker
        self.fuses = isinstance(maker, FusedBatches)
        self.is_joint = joint is not None
        self._folder = None if self.is_joint else parts[0].cache.location.folder()
        self._lengths = np.array([part.length for part in parts], np.uint64)
        self._has_subsets = any(view.subsets for view in caches.views)

    def read(self, indices: Indices, seed: int) -> Any:
        """The batch, or None if it has to come from the dataset, which also raises whatever is wrong with it."""
        try:
            if self._joint is not None:
                return self._joint.fetch(*self._parts_and_keys(indices), self._builder(seed))
            view, folder = self._caches.views[0], self._folder
            if folder is None or folder.generation != self._parts[0].generation:
                return None
            keys, arguments = view.keyed_for_gathering(indices)
            return view.cache.fetch(view.source, folder, keys, arguments, self._builder(seed)).built
        except Warning:
            raise
        except Exception:
            return None

    def _builder(self, seed: int) -> Builder:
        maker = self._maker
        if isinstance(maker, Gather):
            return Builder(maker)
        return Builder(functools.partial(maker.from_alike, seed), functools.partial(maker.from_records, seed))

    def _parts_and_keys(self, indices: Indices) -> tuple[Positions, Positions]:
        members, keys = self._caches.locate(indices)
        if self._has_subsets:
            pairs = zip(members.tolist(), keys.tolist(), strict=True)
            keys = np.array(
                [whole.through(self._caches.views[each].subsets, [key])[0] for each, key in pairs], np.int64
            )
        if np.count_nonzero(keys.view(np.uint64) >= self._lengths[members]):
            raise IndexError("such an index has a named key")
        return members, keys

    def is_stored(self, indices: Indices) -> bool:
        """Whether a batch that could not be read has all its samples in the cache."""
        try:
            groups = self._caches.by_member(as_list(indices))
            return all(self._caches.views[member].holds(list(group.values())) for member, group in groups.items())
        except Exception:
            return False

    def count_hits(self, indices: Indices) -> None:
        if self._joint is None:
            self._parts[0].cache.shared.count(len(indices), 0)
        else:
            self._joint.count_hits(self._caches.locate(indices)[0])
