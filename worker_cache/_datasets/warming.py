"""Fills a cache ahead of training."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from worker_cache._cache.policy import Verdict
from worker_cache._datasets.jobs import JobPool, WorkerSetup, failure_in, run_one
from worker_cache._datasets.view import CacheView
from worker_cache._disk.folder import size_of
from worker_cache._disk.sizes import format_size
from worker_cache._errors import CacheError
from worker_cache._identity import generators
from worker_cache._system import processes
from worker_cache._transport.failures import Failure

#: Short enough for a lively bar and a prompt Ctrl-C, long enough that the messages cost nothing.
_JOB_SECONDS = 0.1
_LARGEST_JOB = 4096


class _Report(NamedTuple):
    done: int
    busy: list[Any]
    seconds: float
    #: Nothing more can be stored.
    stop: bool = False
    failure: Failure | None = None


def settle(view: CacheView) -> bool:
    """Make the checks that are due, and say whether the cache may be used. This decodes."""
    return view.cache.trust.access(view.source, settle=True) is not None


def prove(view: CacheView, setup: WorkerSetup, indices: Sequence[Any]) -> CacheView:
    """Have a worker try the split, if there is one to try. Returns the view to go on with."""
    if view.needs_proof:
        run_one(view, setup, functools.partial(_prove, [*indices[:1], *indices[-1:]]))
    return view.renewed()


def _prove(indices: list[Any], view: CacheView) -> None:
    view.proved(indices)


def warm(view: CacheView, setup: WorkerSetup, indices: Iterable[Any] | None, progress: bool) -> None:
    cache = view.cache
    if cache.location.options.read_only:
        raise CacheError(f"cannot warm {cache.location.path}: it was opened with read_only=True.")
    wanted = view.all_indices() if indices is None else list(indices)
    if not len(wanted):
        return
    view = prove(view, setup, wanted)
    cache = view.cache
    view.source.watch.begin_epoch()
    # After a `worker_init_fn`, only a worker knows what state the dataset is in.
    known = cache.trust.known(view.source) if setup.worker_init_fn is None else None
    settled = known is not None and known.verdict == Verdict.SETTLED
    has_entries = cache.location.has_rivals() or cache.contents().entries
    # The check comes first, because it may move the dataset to another folder.
    if not settled and has_entries and not run_one(view, setup, settle):
        return
    todo = wanted if view.source.files is not None else view.missing(wanted, cache.contents())
    # One bar for each machine: every rank walks all of the missing samples, whoever decodes them.
    quiet = not progress or os.environ.get("LOCAL_RANK", "0") != "0"
    pace = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10  # a log file keeps every refresh
    description = f"caching {cache.location.manifest.name}"
    setup = setup.at_most(len(todo))
    with (
        _Bar(
            total=len(wanted),
            initial=len(wanted) - len(todo),
            desc=description,
            unit=" samples",
            disable=quiet,
            mininterval=pace,
        ) as bar,
        JobPool(view, setup) as pool,
    ):
        bar.set_postfix_str(format_size(size_of(cache.location.path)))
        # First whatever nobody else is decoding, then the rest. That shares the work between ranks with no barrier.
        for wait in (False, True):
            schedule, todo = _Schedule(todo, max(setup.count, 1), wait), []
            with contextlib.closing(pool.run(schedule)) as reports:
                for report in reports:
                    if report.failure is not None:
                        report.failure.reraise()
                    schedule.note(report)
                    todo += report.busy
                    bar.set_postfix_str(format_size(size_of(cache.location.path)), refresh=False)
                    bar.update(report.done)
                    if report.stop:
                        return


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread that outlives the bar
    # tqdm's own lock is a semaphore, and making one would fix the process's start method.
    _lock = threading.RLock()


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


def _fill(indices: list[Any], wait: bool, view: CacheView) -> _Report:
    cache, source = view.cache, view.source
    start, done = time.monotonic(), 0
    busy: list[Any] = []
    failure: Failure | None = None
    with generators.preserved(source.watch.generators if not processes.is_helper() else ()):
        for index in indices:
            try:
                (key,), (argument,) = view.keyed([index])
                access = cache.trust.access(source)
                if cache.budget.is_paused() or access is None or not access.may_write:
                    return _Report(done, busy, time.monotonic() - start, stop=True)
                if cache.fill(source, key, argument, wait=wait):
                    done += 1
                else:
                    busy.append(index)
            except Exception as error:
                failure = failure_in(error, index)
                break
    return _Report(done, busy, time.monotonic() - start, failure=failure)
