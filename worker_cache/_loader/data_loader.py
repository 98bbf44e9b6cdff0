"""DataLoader."""

from __future__ import annotations

from typing import Any, TypeVar

import torch.utils.data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from worker_cache._cache.bulk import BulkReader
from worker_cache._datasets import indexing
from worker_cache._loader.gather_iterator import InlineGatherIterator, ThreadedGatherIterator
from worker_cache._loader.read_ahead import ReadAhead
from worker_cache._loader.route import Route, cached_in, collates_a_cache, could_gather
from worker_cache._system.allocator import expect_large_blocks
from worker_cache._system.support import require_linux
from worker_cache._transport.collate import ArenaCollate, land
from worker_cache._transport.workers import StandIn, WorkerIterator, variant_of

T_co = TypeVar("T_co", covariant=True)


class _Landed(StandIn):
    """A cached dataset whose samples are transformed one at a time, each straight into the batch."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._reader = BulkReader()

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        subsets, cached = indexing.unwrap_subsets(self.dataset)
        keys, arguments = cached._keyed(indexing.through(subsets, indices))
        stored = self._reader.read(cached._cache, cached._source, keys, arguments)[::-1]
        transform = cached.transform or (lambda sample: sample)
        return land((transform(stored.pop()) for _ in range(len(stored))), len(stored))


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's loader, with its arguments and its batches, but with another way from the workers to the trainer.

    Batches arrive as plain tensors with no descriptor or shared memory behind them, so the loop may keep any number.
    Over a filled `CachedDataset` with no transform and the default collation, they are read with no worker at all.
    """

    def __setattr__(self, attr: str, val: Any) -> None:
        if attr == "collate_fn" and val is not None:
            require_linux()
            val = ArenaCollate.around(val)
        super().__setattr__(attr, val)

    def _get_iterator(self) -> _BaseDataLoaderIter:
        expect_large_blocks()
        if could_gather(self):
            route = vars(self).setdefault("_route", Route())
            return (ThreadedGatherIterator if self.num_workers else InlineGatherIterator)(self, route)
        if not self.num_workers:
            return super()._get_iterator()
        self.check_worker_number_rationality()
        view = variant_of(self, dataset=_Landed(self.dataset)) if collates_a_cache(self) else self
        return WorkerIterator(view, on_indices=None if cached_in(self.dataset) is None else ReadAhead(self.dataset))
