"""Runs functions on a dataset inside loader workers, so that its `__getitem__` stays out of the calling process."""

from __future__ import annotations

import dataclasses
import multiprocessing
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from worker_cache._batching.caches import Caches, caches_of
from worker_cache._batching.view import CacheView, view_of
from worker_cache._errors import CacheWarning, UncacheableError
from worker_cache._reflection import generators
from worker_cache._system import processes
from worker_cache._transport.failures import Failure
from worker_cache._transport.workers import StandIn, Workers
from worker_cache._validity.guard import SHARED_PIPE

T = TypeVar("T")
V = TypeVar("V", CacheView, Caches)


@dataclasses.dataclass(frozen=True)
class WorkerSetup:
    count: int
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None
    #: As a loader takes it.
    timeout: float = 0

    @classmethod
    def checked(cls, count: int | None, worker_init_fn: Callable[[int], None] | None, context: Any) -> WorkerSetup:
        if count is not None and (not isinstance(count, int) or count < 0):
            raise ValueError(f"num_workers={count!r} must be a whole number from 0 up, or None for every usable CPU.")
        return cls(processes.usable_cpus() if count is None else count, worker_init_fn, context)

    @property
    def forks(self) -> bool:
        context = self.multiprocessing_context or multiprocessing
        method = context if isinstance(context, str) else context.get_start_method(allow_none=True)
        return self.count > 0 and (method or multiprocessing.get_all_start_methods()[0]) == "fork"

    def at_most(self, count: int) -> WorkerSetup:
        return dataclasses.replace(self, count=min(self.count, count))


class _Runner(StandIn, Dataset[Any]):
    """A dataset whose indices are jobs, and whose samples are their results."""

    def __init__(self, dataset: Any, look: Callable[[Any], Any]) -> None:
        super().__init__(dataset)
        self._look = look

    def __getitem__(self, job: Callable[[Any], Any]) -> Any:
        return job(self._look(self.dataset))


def _unchanged(result: T) -> T:
    return result


class _JobSampler:
    jobs: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.jobs


class JobPool:
    """Workers that live until the `with` block ends. The caller's random generators are left as they were."""

    def __init__(self, view: CacheView | Caches, setup: WorkerSetup) -> None:
        """A job is given what the worker sees in the place of `view`."""
        self._view = view
        self._sampler = _JobSampler()
        for each in view.views if isinstance(view, Caches) else [view]:
            # A `worker_init_fn` may open the pipe anew. If it does not, the workers find that out and store nothing.
            if setup.forks and setup.worker_init_fn is None and each.source.watch.handles.has_pipe():
                message = SHARED_PIPE.format(
                    name=each.source.name, consequence="It is decoded in this process instead."
                )
                each.cache.warn("pipe, in this process", CacheWarning, message)
                setup = setup.at_most(0)
        self._workers = Workers(self._loader(setup)) if setup.count else None

    def __enter__(self) -> JobPool:
        return self

    def __exit__(self, *_: object) -> None:
        if self._workers is not None:
            self._workers.close()

    def run(self, jobs: Iterable[Callable[[Any], T]]) -> Generator[T, None, None]:
        """Results as they are ready. `jobs` is read only a little ahead of them."""
        if self._workers is None:
            with generators.preserved():
                yield from (job(self._view) for job in jobs)
            return
        self._sampler.jobs = iter(jobs)
        yield from self._workers

    def _loader(self, setup: WorkerSetup) -> DataLoader[Any]:
        return DataLoader(
            _Runner(self._view.dataset, caches_of if isinstance(self._view, Caches) else view_of),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            num_workers=setup.count,
            worker_init_fn=setup.worker_init_fn,
            multiprocessing_context=setup.multiprocessing_context,
            timeout=setup.timeout,
            generator=torch.Generator().manual_seed(torch.initial_seed()),
            persistent_workers=True,
            in_order=False,
        )


def run_one(view: V, setup: WorkerSetup, job: Callable[[V], T]) -> T:
    with JobPool(view, setup.at_most(1)) as pool:
        (result,) = pool.run([job])
    return result


def failure_in(error: Exception, index: Any) -> Failure:
    """What a job returns for a sample that it could not decode or cache."""
    return Failure(error, None if isinstance(error, UncacheableError) else f"while decoding sample {index!r}")
