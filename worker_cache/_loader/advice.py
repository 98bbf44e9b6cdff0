"""What would make a loader's epoch faster. Each piece of advice has to work when it is followed."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader, default_collate

from worker_cache._batching.caches import Caches
from worker_cache._batching.columns import ColumnCollator
from worker_cache._batching.maker import BatchMaker, Task
from worker_cache._cache.cache import Cache
from worker_cache._loader.obstacles import MISSES, Obstacle
from worker_cache._system import processes

#: By the topic of a warning that a run has given, why its misses will not go away, the most telling first.
_WHY_NOT_STORED = {
    "uncacheable": "Some samples cannot be stored. The warning names the field, and what to return in its place.",
    "changed": "The dataset was changed after it was wrapped. Wrap it again after each change.",
    "full": "The cache is full, so the other samples are decoded in every epoch. Raise max_size, or free disk space.",
    **dict.fromkeys(
        ("pipe", "fallback", "failed", "changed in use", "another's"),
        "Some samples are decoded and not stored. The cache's warning says why.",
    ),
}
_READ_ONLY = "The cache is read-only, and lacks samples. Fill it in a run without read_only=True."
_FILLING = "Samples were decoded. The next epoch will be faster, because it finds them stored."


def cure(loader: DataLoader[Any], route: str, obstacle: Obstacle | None, caches: Sequence[Cache]) -> str:
    if obstacle is MISSES:
        return _for_misses(caches)
    if obstacle is not None:
        return obstacle.cure
    cpus = processes.usable_cpus()
    if route == "fused" and loader.num_workers < cpus:
        return f"Raise num_workers: each is a thread, and there are {cpus} CPUs."
    if not loader.num_workers:
        return "Pass num_workers=2, so that batches are read ahead on threads."
    return "This is the fastest route. Only smaller samples, or more CPUs or memory, would help."


def _for_misses(caches: Sequence[Cache]) -> str:
    topics = {topic for cache in caches for topic in cache.topics_warned_of()}
    usual = _READ_ONLY if any(cache.options.read_only for cache in caches) else _FILLING
    return next((why for topic, why in _WHY_NOT_STORED.items() if topic in topics), usual)


def are_made_in_one_piece(caches: Caches, batches: Sequence[Any]) -> bool:
    """Whether these batches can be gathered or fused with the default collation. This runs none of the user's code."""
    with contextlib.suppress(Exception):  # as the default collation raises for samples of different shapes
        maker = BatchMaker(caches, default_collate, ColumnCollator(as_worker=False))
        maker.admit_settled([view.cache.settled_generation(view.source) for view in caches.views])
        made = (maker.make_from_stored([Task(batch)])[0] for batch in batches)
        return bool(batches) and all(each.users_work is None for each in made)
    return False
