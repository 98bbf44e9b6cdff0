"""Fills a cache ahead of training."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch._utils import ExceptionWrapper
from tqdm.auto import tqdm

from worker_cache._cache import randomness
from worker_cache._cache.folder import size_of
from worker_cache._cache.sizes import format_size
from worker_cache._cache.trust import Verdict
from worker_cache._datasets.jobs import Workers, WorkerSetup, run_one
from worker_cache._errors import CacheError, UncacheableError
from worker_cache._system import processes

if TYPE_CHECKING:
    from worker_cache._datasets.map_style import CachedDataset

Failure = ExceptionWrapper | UncacheableError | None

#: Short enough for a lively bar and a prompt Ctrl-C, long enough that the messages cost nothing.
_JOB_SECONDS = 0.1
_LARGEST_JOB = 4096


class _Report(NamedTuple):
    done: int
    busy: list[Any]
    seconds: float
    #: Nothing more can be stored.
    stop: bool = False
    failure: Failure = None


def worker_setup(count: int | None, worker_init_fn: Callable[[int], None] | None, context: Any) -> WorkerSetup:
    if count is not None and (not isinstance(count, int) or count < 0):
        raise ValueError(f"num_workers={count!r} must be a whole number from 0 up, or None for every usable CPU.")
    return WorkerSetup(processes.usable_cpus() if count is None else count, worker_init_fn, context)


def settle(dataset: CachedDataset[Any]) -> bool:
    """Make the checks that are due, and say whether the cache may be used. This decodes."""
    return dataset._cache.trust.access(dataset._source, settle=True) is not None


def warm(dataset: CachedDataset[Any], setup: WorkerSetup, indices: Iterable[Any] | None, progress: bool) -> None:
    cache = dataset._cache
    if cache.site.options.read_only:
        raise CacheError(f"cannot warm {dataset.path}: it was opened with read_only=True.")
    wanted = all_indices(dataset) if indices is None else list(indices)
    known = cache.trust.known(dataset._source)
    settled = known is not None and known.verdict == Verdict.SETTLED and setup.worker_init_fn is None
    has_entries = cache.site.variants()[1:] or dataset._measure()[0]
    # The check comes first, because it may move the dataset to another folder.
    if not settled and has_entries and not run_one(dataset, setup, settle):
        return
    todo = wanted if dataset._source.files is not None else dataset._missing(wanted)
    # One bar for each machine: every rank walks all of the missing samples, whoever decodes them.
    quiet = not progress or os.environ.get("LOCAL_RANK", "0") != "0"
    pace = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10  # a log file keeps every refresh
    description = f"caching {type(dataset.dataset).__name__}"
    setup = WorkerSetup(min(setup.count, len(todo)), setup.worker_init_fn, setup.multiprocessing_context)
    with (
        _Bar(
            total=len(wanted),
            initial=len(wanted) - len(todo),
            desc=description,
            unit=" samples",
            disable=quiet,
            mininterval=pace,
        ) as bar,
        Workers(dataset, setup) as workers,
    ):
        bar.set_postfix_str(format_size(size_of(dataset.path)))
        # First whatever nobody else is decoding, then the rest. That shares the work between ranks with no barrier.
        for wait in (False, True):
            schedule, todo = _Schedule(todo, max(setup.count, 1), wait), []
            with contextlib.closing(workers.run(schedule)) as reports:  # type: ignore[type-var]
                for report in reports:
                    raise_failure(report.failure)
                    schedule.note(report)
                    todo += report.busy
                    bar.set_postfix_str(format_size(size_of(dataset.path)), refresh=False)
                    bar.update(report.done)
                    if report.stop:
                        return


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread that outlives the bar
    # tqdm's own lock is a semaphore, and making one would fix the process's start method.
    _lock = threading.RLock()


def all_indices(dataset: CachedDataset[Any]) -> range:
    try:
        return range(len(dataset))
    except TypeError:
        raise TypeError(
            f"{type(dataset.dataset).__name__} has no length. Say which samples to cache: warm(indices=...)."
        ) from None


def raise_failure(failure: Failure) -> None:
    if isinstance(failure, UncacheableError):
        raise failure
    if failure is not None:
        failure.reraise()


class _Schedule:
    """Jobs over the indices, sized by how long the earlier ones took."""

    def __init__(self, indices: Any, workers: int, wait: bool) -> None:
        self._indices, self._workers, self._wait = indices, workers, wait
        self._size = 1

    def note(self, report: _Report) -> None:
        fitting = _JOB_SECONDS * (report.done + len(report.busy)) / max(report.seconds, 1e-6)
        self._size = max(1, min(int(fitting), 4 * self._size, _LARGEST_JOB))

    def __iter__(self) -> Iterator[Callable[[Any], _Report]]:
        start = 0
        while start < len(self._indices):
            size = min(self._size, math.ceil((len(self._indices) - start) / (4 * self._workers)))
            yield functools.partial(_fill, list(self._indices[start : start + size]), self._wait)
            start += size


def _fill(indices: list[Any], wait: bool, dataset: CachedDataset[Any]) -> _Report:
    cache, source = dataset._cache, dataset._source
    start, done = time.monotonic(), 0
    busy: list[Any] = []
    failure: Failure = None
    with randomness.preserved(source.watch.generators if not processes.is_helper() else ()):
        for index in indices:
            try:
                (key,), (argument,) = dataset._keyed([index])
                access = cache.trust.access(source)
                if cache.budget.resting() or access is None or not access.may_write:
                    return _Report(done, busy, time.monotonic() - start, stop=True)
                if cache.fill(source, key, argument, wait=wait):
                    done += 1
                else:
                    busy.append(index)
            except UncacheableError as error:
                failure = error
            except Exception:
                failure = ExceptionWrapper(where=f"while decoding sample {index!r}")
            if failure is not None:
                break
    return _Report(done, busy, time.monotonic() - start, failure=failure)
