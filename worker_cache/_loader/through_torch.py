"""Leaves an epoch to a plain torch loader. Its workers run the batch maker, or else index the dataset and collate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from worker_cache._batching import seeds
from worker_cache._batching.caches import Caches, caches_of
from worker_cache._batching.columns import ColumnCollator
from worker_cache._batching.maker import BatchMaker, Task
from worker_cache._loader.order import Order
from worker_cache._loader.read_ahead import ReadAhead
from worker_cache._loader.stream_resume import ResumedStream, StreamStart
from worker_cache._records.rows import as_list
from worker_cache._system import support
from worker_cache._torch import loaders
from worker_cache._transport import collate
from worker_cache._transport.workers import StandIn, Workers

_DEFAULT_PREFETCH_FACTOR = 2


class ThroughTorch:
    def __init__(self, loader: DataLoader[Any], order: Order, caches: Caches | None) -> None:
        """With `caches`, the workers run the batch maker."""
        self._loader, self._order, self._caches = loader, order, caches
        self._changes: dict[str, Any] = {}
        self._epochs: Workers | DataLoader[Any] | None = None
        self._batches: Iterator[Any] = iter(())
        #: For the rest of a resumed stream's epoch: a loader of its own, and its batches that have to be dropped.
        self._resumed: Workers | DataLoader[Any] | None = None
        self._repeated = 0

    def reserve_seeds(self) -> None:
        """Draw what torch draws when it starts an epoch, so that workers get those seeds if they are started later."""
        loader, order = self._loader, self._order
        generator = loader.generator or torch.default_generator
        copy = torch.Generator(generator.device).set_state(generator.get_state())
        self._changes["generator"] = copy if order.fresh_seed is None else copy.manual_seed(order.fresh_seed)
        # An iterator over nothing makes the draw. It also gives torch's warnings about pinning, which must not repeat.
        nothing = {"dataset": [], "batch_sampler": [], "num_workers": 0}
        timeout = 0 if loader.num_workers else loader.timeout
        drawn_from = torch.Generator() if order.keeps_seeds else loader.generator
        iter(loaders.plain_copy(loader, **nothing, timeout=timeout, generator=drawn_from))
        self._changes["pin_memory"] = loaders.pins(loader)
        self._epochs = None

    @property
    def has_workers(self) -> bool:
        return isinstance(self._epochs, Workers) and self._epochs.can_go_on

    @property
    def torchs_iterator(self) -> object:
        epochs = self._epochs if self._resumed is None else self._resumed
        return epochs.torchs_iterator if isinstance(epochs, Workers) else self._batches

    def start(self) -> None:
        if self._epochs is None:
            self._epochs = self._new_loader()
        self._resumed, self._repeated = None, 0
        self._batches = iter(self._epochs)

    def resume_stream(self, start: StreamStart) -> None:
        loader = self._loader
        copy = loaders.plain_copy(
            loader,
            **self._changes,
            dataset=ResumedStream(loader.dataset, start.cursor),
            num_workers=start.workers,
            prefetch_factor=loader.prefetch_factor or _DEFAULT_PREFETCH_FACTOR,
            persistent_workers=False,
        )
        self._resumed, self._repeated = Workers(copy) if start.workers else copy, start.repeated
        self._batches = iter(self._resumed)

    def _new_loader(self) -> Workers | DataLoader[Any]:
        loader, changes = self._loader, self._changes
        if self._caches is not None:
            changes["dataset"] = _MakerInWorker(loader.dataset, loader.collate_fn)
            changes["batch_sampler"] = ReadAhead(self._order, self._caches)
        elif not isinstance(loader.dataset, IterableDataset):
            changes["sampler" if loader.batch_sampler is None else "batch_sampler"] = self._order.as_sampler()
        copy = loaders.plain_copy(loader, **changes)
        return Workers(copy) if loader.num_workers and support.is_linux() else copy

    def next_batch(self) -> Any:
        while self._repeated:
            self._repeated -= 1
            next(self._batches)
        return next(self._batches)

    def close(self) -> None:
        for epochs in (self._epochs, self._resumed):
            if isinstance(epochs, Workers):
                epochs.close()
        self._batches = iter(())


class _MakerInWorker(StandIn):
    """To torch, a task is a batch of indices, and the finished parcel is its samples."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any]) -> None:
        super().__init__(dataset)
        self._collate_fn = collate.unwrapped(collate_fn)
        self._maker: BatchMaker | None = None

    def __getitems__(self, task: Task) -> Any:
        # Not earlier, because `worker_init_fn` may change the dataset.
        if self._maker is None and (caches := caches_of(self.dataset)) is not None:
            self._maker = BatchMaker(caches, self._collate_fn, ColumnCollator(as_worker=True))
        maker = self._maker
        if maker is None:
            return [self.dataset[index] for index in as_list(task.indices)]
        if task.seed is not None and maker.caches.fuses:
            seeds.seed_global_generators(task.seed)
        return collate.send(lambda allocate: maker.make(task, allocate).batch)
