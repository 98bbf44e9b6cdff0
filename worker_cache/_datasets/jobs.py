"""Runs functions on a dataset inside loader workers, so that its `__getitem__` stays out of the calling process."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from worker_cache._cache import randomness
from worker_cache._transport.workers import StandIn, WorkerIterator

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class WorkerSetup:
    count: int
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None


class _Runner(StandIn, Dataset[Any]):
    def __getitem__(self, job: Callable[[Any], Any]) -> Any:
        return job(self.dataset)


def _unchanged(result: T) -> T:
    return result


class _Feed:
    jobs: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.jobs


class Workers:
    """Workers that live until the `with` block ends. The caller's random generators are left as they were."""

    def __init__(self, dataset: Any, setup: WorkerSetup) -> None:
        self._dataset, self._setup = dataset, setup
        self._feed = _Feed()
        self._iterator: Any = None

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        if self._iterator is not None:
            self._iterator._shutdown_workers()
            self._iterator = None

    def run(self, jobs: Iterable[Callable[[Any], T]]) -> Iterator[T]:
        """Results as they are ready. `jobs` is read only a little ahead of them."""
        if not self._setup.count:
            with randomness.preserved():
                yield from (job(self._dataset) for job in jobs)
            return
        self._feed.jobs = iter(jobs)
        loader = self._loader()
        if self._iterator is None:
            self._iterator = WorkerIterator(loader)
        else:
            self._iterator._reset(loader)
        yield from self._iterator

    def _loader(self) -> DataLoader[Any]:
        return DataLoader(
            _Runner(self._dataset),
            batch_size=None,
            sampler=self._feed,
            collate_fn=_unchanged,
            num_workers=self._setup.count,
            worker_init_fn=self._setup.worker_init_fn,
            multiprocessing_context=self._setup.multiprocessing_context,
            generator=torch.Generator().manual_seed(torch.initial_seed()),
            persistent_workers=True,
            in_order=False,
        )


def run_one(dataset: Any, setup: WorkerSetup, job: Callable[[Any], T]) -> T:
    with Workers(dataset, dataclasses.replace(setup, count=min(setup.count, 1))) as workers:
        (result,) = workers.run([job])
    return result
