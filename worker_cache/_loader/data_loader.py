"""DataLoader."""

from __future__ import annotations

from typing import Any, TypeVar

import torch.utils.data

from worker_cache._loader.iterator import BatchIterator
from worker_cache._loader.route import Route
from worker_cache._system.allocator import expect_large_blocks
from worker_cache._system.support import require_linux
from worker_cache._torch import loaders, probes
from worker_cache._transport.collate import ArenaCollate

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's loader, with its arguments and its batches, but with another way from the workers to the trainer.

    Batches arrive as plain tensors with no descriptor or shared memory behind them, so the loop may keep any number.
    Over a filled `CachedDataset` with no transform and the default collation, they are read with no worker at all.
    """

    def __setattr__(self, attr: str, val: Any) -> None:
        if attr == "collate_fn" and val is not None:
            require_linux()
            probes.warn_of_failures()
            val = ArenaCollate.around(val)
        super().__setattr__(attr, val)

    def __iter__(self) -> BatchIterator:  # type: ignore[override]
        expect_large_blocks()
        persists = self.persistent_workers and self.num_workers > 0
        iterator: BatchIterator | None = loaders.kept_iterator(self) if persists else None
        if iterator is None:
            iterator = BatchIterator(self, vars(self).setdefault("_route", Route()))
        iterator.begin_epoch()
        if persists:
            loaders.keep_iterator(self, iterator)
        return iterator
