"""Batches as torch's loader makes them: it indexes the dataset, collates and pins, in workers or in this thread."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from worker_cache._batching import seeds
from worker_cache._batching.caches import Caches, caches_of
from worker_cache._batching.view import view_of
from worker_cache._loader.order import Order, SeededIndices
from worker_cache._loader.read_ahead import ReadAhead
from worker_cache._loader.stream_resume import ResumedStream, StreamStart
from worker_cache._system import support
from worker_cache._torch import loaders
from worker_cache._transport.workers import StandIn, Workers

_DEFAULT_PREFETCH_FACTOR = 2


class DatasetSource:
    def __init__(self, loader: DataLoader[Any], caches: Caches | None, order: Order) -> None:
        self._loader, self._caches, self._order = loader, caches, order
        self._changes: dict[str, Any] = {}
        self._epochs: Workers | DataLoader[Any] | None = None
        self._batches: Iterator[Any] = iter(())
        self.is_started = False
        #: For the rest of a resumed stream's epoch: a loader of its own, and its batches that have to be dropped.
        self._resumed: Workers | DataLoader[Any] | None = None
        self._repeated = 0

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
        self._resumed, self._repeated = None, 0
        self._batches = iter(self._epochs)
        self.is_started = True

    def resume_stream(self, start: StreamStart) -> None:
        loader = self._loader
        copy = loaders.plain_copy(
            loader,
            dataset=ResumedStream(loader.dataset, start.cursor),
            num_workers=start.workers,
            prefetch_factor=loader.prefetch_factor or _DEFAULT_PREFETCH_FACTOR,
            persistent_workers=False,
        )
        self._resumed, self._repeated = Workers(copy) if start.workers else copy, start.repeated
        self._batches = iter(self._resumed)
        self.is_started = True

    def _new_loader(self) -> Workers | DataLoader[Any]:
        loader, changes = self._loader, self._changes
        views = [] if self._caches is None or loader.batch_sampler is None else self._caches.views
        reads_views = bool(views) and not any(view.is_overridden for view in views)
        fuses = reads_views and any(view.fuses for view in views)
        sampler: Any = self._order.as_sampler(with_seeds=fuses)
        if loader.num_workers and views and (view := view_of(loader.dataset)) is not None:
            sampler = ReadAhead(sampler, view)
        together = reads_views and len(views) == 1 and loader.num_workers > 0 and loader.collate_fn == default_collate
        decodes_batches = reads_views and any(view.cache.location.options.decode_batch for view in views)
        if together or fuses or decodes_batches:
            changes["dataset"] = _BatchReader(loader.dataset, together=together)
        if not isinstance(loader.dataset, IterableDataset):
            changes["sampler" if loader.batch_sampler is None else "batch_sampler"] = sampler
        copy = loaders.plain_copy(loader, **changes)
        return Workers(copy) if loader.num_workers and support.is_linux() else copy

    def next_batch(self) -> Any:
        if not self.is_started:
            self.start()
        while self._repeated:
            self._repeated -= 1
            next(self._batches)
        return next(self._batches)

    def close(self) -> None:
        for epochs in (self._epochs, self._resumed):
            if isinstance(epochs, Workers):
                epochs.close()


class _BatchReader(StandIn):
    """Reads cached datasets with what only the loader knows."""

    def __init__(self, dataset: Any, *, together: bool) -> None:
        """Samples that go straight into a default collation can be read `together`, and share their memory."""
        super().__init__(dataset)
        self._together = together
        self._caches: Caches | None = None

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        seed = indices.seed if isinstance(indices, SeededIndices) else None
        if seed is not None and get_worker_info() is not None:
            seeds.seed_global_generators(seed)
        # A concatenation may have a thousand members, so only those that are read are looked at again.
        caches = self._caches = self._caches or caches_of(self.dataset)
        try:
            groups = None if caches is None else caches.by_member(indices)
        except (IndexError, TypeError):
            groups = None
        if caches is None or groups is None:
            return [self.dataset[index] for index in indices]
        samples: dict[int, Any] = {}
        for member, group in groups.items():
            found = (
                caches.views[member]
                .renewed()
                .read(list(group.values()), together=self._together, seed=seed, places=list(group))
            )
            samples.update(zip(group, found, strict=True))
        return [samples[place] for place in range(len(indices))]
