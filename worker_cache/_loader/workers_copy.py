"""What workers have of the dataset: a copy from when they were started, whereas threads read it as it is now."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.caches import Caches
from worker_cache._batching.view import CacheView


class DatasetCopy:
    """All that decides the batches of a loader's caches, as it is when this is made."""

    def __init__(self, caches: Caches) -> None:
        self._chosen = list(map(_indices_of, caches.subsets))
        self._members = [(view.cache, _state_of(view)) for view in caches.views]

    def differs_from(self, other: DatasetCopy) -> bool:
        """A member that has gone to another cache, as after a split that did not hold, has done so in all processes."""
        pairs = zip(self._members, other._members, strict=False)
        has_other_members = any(own[0] is theirs[0] and own[1] != theirs[1] for own, theirs in pairs)
        return has_other_members or len(self._members) != len(other._members) or self._chosen != other._chosen


def _state_of(view: CacheView) -> object:
    steps = view.may_skip_user_code, None if view.fusion is None else view.fusion.settings()
    return steps, view.source.watch.state().changes, list(map(_indices_of, view.subsets))


def _indices_of(subset: Any) -> object:
    indices = subset.indices
    if hasattr(indices, "tolist"):
        return indices.tolist()
    return indices.copy() if isinstance(indices, list) else indices
