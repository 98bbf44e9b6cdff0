"""The loader's iterator: an order, and two sources that turn its indices into batches.

Each batch comes from the cache if it can, and otherwise from the dataset, by way of torch's loader.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from worker_cache._datasets import seeds
from worker_cache._datasets.view import view_of
from worker_cache._loader.gathering import CacheSource
from worker_cache._loader.order import Order, SeededIndices
from worker_cache._loader.read_ahead import ReadAhead
from worker_cache._loader.route import Route, collates_a_cache, could_gather, fuses
from worker_cache._torch import loaders
from worker_cache._transport.workers import StandIn, Workers


class BatchIterator(loaders.Closable, Iterator[Any]):
    """Lasts for one epoch, or for all of them if the workers are persistent."""

    def __init__(self, loader: DataLoader[Any], route: Route) -> None:
        # A copy, because a loader with persistent workers holds its iterator, and a cycle would keep them alive.
        self._loader = loader = loaders.plain_copy(loader)
        gathers = could_gather(loader)
        self._order = Order(loader, for_gathering=gathers)
        self._cache = CacheSource(loader, route, self._order) if gathers else None
        self._dataset = DatasetSource(loader, self._order)
        self._has_begun = False

    def begin_epoch(self) -> None:
        self._order.seed_epoch()
        if self._cache is None:
            self._dataset.start()
            return
        # These steps are in the order of torch's own, so that the random generators end up in the same state.
        self._order.restart()
        if not self._loader.num_workers:
            self._dataset.start()
            return
        if not self._has_begun:
            self._has_begun = True
            self._dataset.reserve_seeds()
            self._order.restart()
        self._dataset.is_started = False
        if not self._cache.begin_epoch():
            self._dataset.start()

    def __next__(self) -> Any:
        batch = None if self._cache is None else self._cache.next_batch()
        if batch is None:
            batch = self._dataset.next_batch()
        self._order.position += 1
        return batch

    def __len__(self) -> int:
        return len(self._order)

    def close(self) -> None:
        if self._cache is not None:
            self._cache.close()
        self._dataset.close()


class DatasetSource:
    """Batches as torch's loader makes them: it indexes the dataset, collates and pins, in workers or in this thread."""

    def __init__(self, loader: DataLoader[Any], order: Order) -> None:
        self._loader, self._order = loader, order
        self._changes: dict[str, Any] = {}
        self._epochs: Workers | DataLoader[Any] | None = None
        self._batches: Iterator[Any] = iter(())
        self.is_started = False

    def reserve_seeds(self) -> None:
        """Draw what torch draws when it starts workers, so that they get those seeds if they are started later."""
        generator = self._loader.generator or torch.default_generator
        self._changes["generator"] = torch.Generator(generator.device).set_state(generator.get_state())
        # An iterator over nothing makes the draw. It also gives torch's warnings about pinning, which must not repeat.
        iter(loaders.plain_copy(self._loader, dataset=[], batch_sampler=[], num_workers=0, timeout=0))
        self._changes["pin_memory"] = self._loader.pin_memory and torch.accelerator.is_available()

    def start(self) -> None:
        if self._epochs is None:
            self._epochs = self._new_loader()
        self._batches = iter(self._epochs)
        self.is_started = True

    def _new_loader(self) -> Workers | DataLoader[Any]:
        loader, changes = self._loader, self._changes
        sampler: Any = self._order.as_sampler(with_seeds=fuses(loader))
        if loader.num_workers and loader.batch_sampler is not None and (view := view_of(loader.dataset)) is not None:
            sampler = ReadAhead(sampler, view)
        together = loader.num_workers > 0 and collates_a_cache(loader)
        if together or fuses(loader):
            changes["dataset"] = _BatchReader(loader.dataset, together=together)
        if not isinstance(loader.dataset, IterableDataset):
            changes["sampler" if loader.batch_sampler is None else "batch_sampler"] = sampler
        copy = loaders.plain_copy(loader, **changes)
        return Workers(copy) if loader.num_workers else copy

    def next_batch(self) -> Any:
        if not self.is_started:
            self.start()
        return next(self._batches)

    def close(self) -> None:
        if isinstance(self._epochs, Workers):
            self._epochs.close()


class _BatchReader(StandIn):
    """Reads a cached dataset with what only the loader knows."""

    def __init__(self, dataset: Any, *, together: bool) -> None:
        """Samples that go straight into a default collation can be read `together`, and share their memory."""
        super().__init__(dataset)
        self._together = together

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        view = view_of(self.dataset)
        seed = indices.seed if isinstance(indices, SeededIndices) else None
        if seed is not None and get_worker_info() is not None:
            seeds.seed_global_generators(seed)
        if view is None:
            return self.dataset.__getitems__(indices)  # type: ignore[no-any-return]
        return view.read(indices, together=self._together, seed=seed)
