"""Runs the batch maker on threads, for as long as none of the user's code has to run."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from worker_cache._batching.maker import BatchMaker, Made, Task
from worker_cache._codec.arrays import Allocate
from worker_cache._loader.order import Order
from worker_cache._system import processes
from worker_cache._system.pools import Job, Pool
from worker_cache._torch import loaders
from worker_cache._transport.failures import TIMED_OUT

#: A batch that is made faster than this is not worth handing to a thread.
_QUICK_SECONDS, _QUICK_FUSED_SECONDS = 8e-4, 3e-4
#: More threads than this copy no faster. Fused steps are bound by the CPU, and get one for each worker.
_MOST_THREADS = 4
_JOB_SECONDS = 4e-3

#: None stands for a batch that has raised an error.
_Batches = Sequence[Made | None]


class _Stalled(Exception):
    pass


@dataclasses.dataclass
class Pace:
    """How long a batch has taken lately. It is kept from one epoch to the next."""

    seconds: float = 0.0


class Threads:
    """Takes the place of the workers for one epoch, and reads as far ahead as they would.

    It takes a batch from the order only once that has been made, so that another executor can go on at any batch.
    """

    def __init__(
        self, loader: DataLoader[Any], maker: BatchMaker, order: Order, pace: Pace, allocate: Allocate
    ) -> None:
        self._maker, self._order, self._pace = maker, order, pace
        self._depth = (loader.prefetch_factor or 0) * loader.num_workers
        self._device = torch.accelerator.current_device_index() if loaders.pins(loader) else None
        fuses = maker.caches.views[0].fusion is not None
        self._quick_seconds = _QUICK_FUSED_SECONDS if fuses else _QUICK_SECONDS
        self._thread_count = loader.num_workers if fuses else min(loader.num_workers, _MOST_THREADS)
        self._allocate = allocate
        self._timeout = loader.timeout or None
        self._pool = Pool(min(self._thread_count, processes.usable_cpus()))
        #: By its number in the epoch, the job of each upcoming batch that has one, and its place in that job.
        self._jobs: dict[int, tuple[Job[_Batches] | _Batches, int]] = {}
        self._read_ahead()

    def next_batch(self) -> Made | None:
        """A batch that cannot be made here gives None, or says what it needs. Raises StopIteration at the end."""
        upcoming, number = len(self._order.upcoming(self._depth or 1)), self._order.taken
        if not upcoming:
            self.close()
            raise StopIteration
        try:
            made = self._made(number, upcoming)
        except _Stalled:
            raise RuntimeError(f"{TIMED_OUT} after {self._timeout} seconds") from None
        except Exception:
            # The epoch goes on after this batch. The others of its job would only raise the same error again.
            self._order.take()
            self._drop_jobs()
            raise
        if made is None or made.users_work is not None:
            self.close()
            self._pool.wait(self._timeout or math.inf)  # workers are about to be forked
            return made
        del self._jobs[number]
        self._order.take()
        self._maker.caches.count(made.rows)
        self._read_ahead()
        return made

    def _made(self, number: int, upcoming: int) -> Made | None:
        """The job stays where it is, so that the loop can ask again after a timeout or a Ctrl-C."""
        if number not in self._jobs:
            self._start_job(range(min(self._job_size(threads=1), upcoming)))
        job, place = self._jobs[number]
        if isinstance(job, Job) and not job.wait(self._timeout):
            raise _Stalled
        return (job.result() if isinstance(job, Job) else job)[place]

    @property
    def _uses_threads(self) -> bool:
        """The trainer's thread makes quick batches itself, but it never pins, and it cannot time itself out."""
        is_slow = self._pace.seconds > self._quick_seconds
        return self._depth > 0 and (is_slow or self._device is not None or self._timeout is not None)

    def _read_ahead(self) -> None:
        upcoming = len(self._order.upcoming(self._depth))
        if not self._uses_threads:
            return
        size, taken = self._job_size(self._thread_count), self._order.taken
        first = max(self._jobs, default=taken - 1) + 1 - taken
        # A job waits for all of its batches to be drawn, unless the sampler has ended.
        last_start = upcoming - (size if upcoming == self._depth else 1)
        for start in range(first, last_start + 1, size):
            self._start_job(range(start, min(start + size, upcoming)))

    def _job_size(self, threads: int) -> int:
        """Short batches are made a few at a time, which spares most of the work that is not for their samples."""
        # An error in pinning, or a stall, must cost only its own batch.
        if self._device is not None or self._timeout is not None:
            return 1
        fitting = int(_JOB_SECONDS / self._pace.seconds) if self._pace.seconds else 1
        return max(min(fitting, self._depth // threads), 1)

    def _start_job(self, batches: range) -> None:
        """`batches` counts from the next one to be taken."""
        tasks = list(map(self._order.task, batches))
        job = self._pool.submit(self._make_on_a_thread, tasks) if self._uses_threads else self._make(tasks)
        for place, ahead in enumerate(batches):
            self._jobs[self._order.taken + ahead] = job, place

    def _make_on_a_thread(self, tasks: list[Task]) -> _Batches:
        if self._device is not None:
            torch.accelerator.set_device_index(self._device)  # or pinning would open a context on device 0
            if torch.get_num_threads() > 1:
                torch.set_num_threads(1)  # as torch's own pinning thread does, or each copy would take every core
        return self._make(tasks)

    def _make(self, tasks: list[Task]) -> _Batches:
        start = time.perf_counter()
        try:
            batches = self._maker.make_from_stored(tasks, self._allocate)
        except Warning:
            raise
        except Exception:  # the next executor raises it, where torch would
            return [None] * len(tasks)
        if self._device is not None:
            batches = [made._replace(batch=loaders.pinned(made.batch)) for made in batches]
        self._pace.seconds += ((time.perf_counter() - start) / len(tasks) - self._pace.seconds) / 4
        return batches

    def _drop_jobs(self) -> None:
        jobs, self._jobs = self._jobs, {}
        for job, _ in jobs.values():
            if isinstance(job, Job):
                job.cancel()

    def close(self) -> None:
        self._drop_jobs()
        self._pool.close()
