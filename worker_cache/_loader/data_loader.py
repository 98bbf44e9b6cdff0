"""DataLoader."""

from __future__ import annotations

from typing import Any, TypeVar

import torch.utils.data

from worker_cache._batching.caches import caches_of
from worker_cache._datasets.iterable import CachedIterableDataset
from worker_cache._loader import epochs, resuming
from worker_cache._loader.iterator import BatchIterator, History, new_meter
from worker_cache._loader.stats import LoaderStats
from worker_cache._system import support
from worker_cache._system.allocator import expect_large_blocks
from worker_cache._torch import loaders, probes
from worker_cache._transport.collate import ArenaCollate

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's loader, with its arguments and its batches, but with another way from the workers to the trainer.

    Batches arrive as plain, private tensors, and the loop may keep any number without running out of anything.
    Over a filled `CachedDataset` with no transform and the default collation, they are read with no worker at all.
    """

    def __setattr__(self, attr: str, val: Any) -> None:
        if attr == "collate_fn" and val is not None and support.can_cache():
            probes.warn_of_failures()
            val = ArenaCollate.around(val)
        super().__setattr__(attr, val)

    def __iter__(self) -> BatchIterator:
        expect_large_blocks()
        persists = self.persistent_workers and self.num_workers > 0
        iterator: BatchIterator | None = loaders.kept_iterator(self) if persists else None
        if iterator is None:
            iterator = BatchIterator(self, _history_of(self))
        iterator.begin_epoch()
        loaders.pass_on_length(self, iterator.torchs_iterator())
        if persists:
            loaders.keep_iterator(self, iterator)
        return iterator

    def state_dict(self) -> dict[str, Any]:
        """Where the latest epoch stands, in a few plain values. After its last batch, that is the start of the next."""
        history = _history_of(self)
        return (history.bookmark or resuming.bookmark_of(self, history.order)).as_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next `iter` go on with the first batch that the saved loader's loop had not received."""
        history = _history_of(self)
        history.bookmark, history.order = resuming.accepted(self, state), None

    def stats(self) -> LoaderStats:
        """The current or last epoch: its route, and how long the loop waited. Print it for advice."""
        history, caches = _history_of(self), caches_of(self.dataset)
        meter = history.meter or new_meter(self, caches)
        if isinstance(self.dataset, CachedIterableDataset):
            calls, used = self.dataset.__live_calls__(), self.dataset.__caches__()
        else:
            views = caches.views if caches else []
            calls, used = next((view.live.calls for view in views if view.live), None), [view.cache for view in views]
        return meter.stats(self, used, calls, () if history.order is None else history.order.latest)


def _history_of(loader: DataLoader[Any]) -> History:
    epochs.listen_for_announcements(loader)
    history: History = vars(loader).setdefault("_history", History())
    return history
