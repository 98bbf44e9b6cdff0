"""Fills a cache ahead of training."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from worker_cache._batching.view import CacheView
from worker_cache._datasets import bad_samples
from worker_cache._datasets.jobs import JobPool, WorkerSetup, failure_in, run_one
from worker_cache._errors import GoesLive
from worker_cache._records.disk.folder import size_of
from worker_cache._records.disk.sizes import format_size
from worker_cache._records.stores.protocol import Key
from worker_cache._reflection import generators
from worker_cache._source.calls.sample_read import Purpose
from worker_cache._system import processes
from worker_cache._transport.failures import Failure

#: Short enough for a lively bar and a prompt Ctrl-C, long enough that the messages cost nothing.
_JOB_SECONDS = 0.1
_LARGEST_JOB = 4096


class FillOptions(NamedTuple):
    skips_errors: bool
    #: In the place of the dataset's `decode_batch`.
    batch_size: int | None


class _Report(NamedTuple):
    done: int
    busy: list[Any]
    seconds: float
    #: The samples that were skipped, with their errors.
    failed: dict[Any, str]
    #: Nothing more can be stored.
    stop: bool = False
    failure: Failure | None = None
    has_lost_an_entry: bool = False


def try_a_sample(view: CacheView) -> None:
    """Decode the first sample and store nothing, so that the run knows whether it draws."""
    with contextlib.suppress(Exception):
        (key,), (argument,) = view.keyed([0])
        view.cache.size_if_stored(view.source, key, argument)


def prove(view: CacheView, setup: WorkerSetup, indices: Sequence[Any]) -> CacheView:
    """Have a worker try the split, if there is one to try. Returns the view to go on with."""
    if view.has_unproven_split:
        run_one(view, setup, functools.partial(_prove, [*indices[:1], *indices[-1:]]))
    return view.renewed()


def _prove(indices: list[Any], view: CacheView) -> None:
    view.prove_split(view.member.arguments(indices))


def warm(
    view: CacheView, setup: WorkerSetup, indices: Iterable[Any] | None, progress: bool, fill_options: FillOptions
) -> dict[Any, str]:
    """Returns the samples that were skipped."""
    wanted = view.all_indices() if indices is None else list(indices)
    failed = {}
    with contextlib.suppress(GoesLive):  # an index has no key
        failed = _warm(view, setup, wanted, progress, fill_options)
    return _warm(view.renewed(), setup, wanted, progress, fill_options) if _has_gone_live(view) else failed


def _has_gone_live(view: CacheView) -> bool:
    return view.live is None and view.renewed().live is not None


def _warm(
    view: CacheView, setup: WorkerSetup, wanted: Sequence[Any], progress: bool, fill_options: FillOptions
) -> dict[Any, str]:
    cache = view.cache
    options = cache.options
    if not options.lacks_write_permission or view.missing(wanted, cache.contents()):
        cache.require_writable("warm")
    if not len(wanted):
        return {}
    view.keyed(wanted[:1])  # here, and not in a worker, an index with no key sends the dataset live
    view = prove(view, setup, wanted)
    for index in bad_samples.spread(wanted) if fill_options.skips_errors else ():
        view = prove(view, setup, [index])
    cache = view.cache
    view.source.watch.begin_epoch()
    has_entries = view.live is None and (cache.has_other_variants() or cache.contents().entries)
    # The check comes first, because it may move the dataset to another folder.
    if has_entries and not _is_usable(view, setup, bad_samples.spread(wanted)):
        return {}
    batch_size = fill_options.batch_size or view.source.batch_size
    if not setup.count and view.live is None and (fill_options.batch_size or options.decode_batch):
        cache.keep_checks_in_this_process()
    todo = view.to_decode(wanted)
    # One bar for each machine: every rank walks all of the missing samples, whoever decodes them.
    quiet = not progress or not processes.is_first_on_its_node()
    pace = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10  # a log file keeps every refresh
    description = f"caching {cache.name}"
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
        bar.set_postfix_str(format_size(size_of(cache.path)))
        filling = _Filling(
            pool, bar, view, fill_options, max(setup.count, 1), batch_size, has_decoded_any=bool(has_entries)
        )
        failed = filling.run(todo)
        bar.leave = not _has_gone_live(view)
    if view.live is not None:
        if isinstance(wanted, range):
            cache.note_warmed(is_whole=filling.has_stored_all and not failed and not view.live.calls.caches_nothing)
        return failed
    warned = cache.topics_warned_of()
    if fill_options.skips_errors and "fallback" in warned and warned.isdisjoint(("full", "failed", "changed")):
        return {
            **dict.fromkeys(map(bad_samples.name_of, view.missing(todo, cache.contents())), bad_samples.FALLBACK),
            **failed,
        }
    return failed


def _is_usable(view: CacheView, setup: WorkerSetup, indices: list[Any]) -> bool:
    # After a `worker_init_fn`, only a worker knows what state the dataset is in.
    is_settled = setup.worker_init_fn is None and view.cache.settled_generation(view.source) is not None
    return is_settled or run_one(view, setup, functools.partial(CacheView.settle, indices=indices))


@dataclasses.dataclass
class _Filling:
    pool: JobPool
    bar: _Bar
    view: CacheView
    fill_options: FillOptions
    workers: int
    batch_size: int
    #: Whether any sample is known to decode.
    has_decoded_any: bool
    failed: dict[Any, str] = dataclasses.field(default_factory=dict)
    has_stored_all: bool = True

    def run(self, todo: Sequence[Any]) -> dict[Any, str]:
        # First whatever nobody else is decoding, then the rest. That shares the work between ranks with no barrier.
        busy = self._pass(todo, wait=False)
        if busy and not self.has_decoded_any and self.failed:
            self._pass(bad_samples.spread(todo), wait=True, shows=False)
        if busy and (self.has_decoded_any or not self.failed):
            self._pass(busy, wait=True)
        if self.failed and not self.has_decoded_any and not _has_gone_live(self.view):
            raise bad_samples.giving_up(self.failed)
        return self.failed

    def _pass(self, todo: Sequence[Any], *, wait: bool, shows: bool = True) -> list[Any]:
        """Returns the samples that are left. It starts no more jobs if it has seen only failures for long."""
        schedule = _Schedule(todo, self.workers, self.batch_size, functools.partial(_fill, wait, self.fill_options))
        busy = []
        with contextlib.closing(self.pool.run(schedule)) as reports:
            for report in reports:
                if report.failure is not None:
                    report.failure.reraise()
                schedule.note(report)
                busy += report.busy
                self.failed.update(report.failed)
                self.has_decoded_any |= report.done > 0
                self.bar.set_postfix_str(format_size(size_of(self.view.cache.path)), refresh=False)
                self.bar.update((report.done + len(report.failed)) * shows)
                self.has_stored_all &= not (report.stop or report.has_lost_an_entry)
                if report.stop:
                    return []
                if not wait and not self.has_decoded_any and len(self.failed) >= bad_samples.FAILURES_BEFORE_PROBING:
                    schedule.is_halted = True
        return [*busy, *schedule.rest()]


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread that outlives the bar
    # tqdm's own lock is a semaphore, and making one would fix the process's start method.
    _lock = threading.RLock()


class _Schedule:
    """Jobs over the indices, sized by how long the earlier ones took."""

    def __init__(self, indices: Any, workers: int, batch_size: int, fill: Callable[..., _Report]) -> None:
        self._indices, self._workers, self._batch_size, self._fill = indices, workers, batch_size, fill
        self._size, self._start = 1, 0
        self.is_halted = False

    def note(self, report: _Report) -> None:
        fitting = _JOB_SECONDS * (report.done + len(report.busy)) / max(report.seconds, 1e-6)
        self._size = max(1, min(int(fitting), 4 * max(self._size, self._batch_size), _LARGEST_JOB))

    def __iter__(self) -> Iterator[Callable[[Any], _Report]]:
        while self._start < len(self._indices) and not self.is_halted:
            size = min(self._size, math.ceil((len(self._indices) - self._start) / (4 * self._workers)))
            start = self._start
            self._start += math.ceil(size / self._batch_size) * self._batch_size
            yield functools.partial(self._fill, list(self._indices[start : self._start]))

    def rest(self) -> Any:
        return self._indices[self._start :]


def _fill(wait: bool, fill_options: FillOptions, indices: list[Any], view: CacheView) -> _Report:
    cache, source, live = view.cache, view.source, view.live
    start, done, stop, has_lost_an_entry = time.monotonic(), 0, False, False
    busy: list[Any] = []
    failed: dict[Any, str] = {}
    with generators.preserved(source.watch.generators if not processes.is_helper() else ()):
        stored, failure = _fill_in_batches(indices, fill_options, view) if live is None else (set(), None)
        for index in indices:
            try:
                (key,), (argument,) = view.keyed([index])
                if live is not None:
                    has_lost_an_entry |= live.rehearse(argument, Purpose.WARMING).has_lost_an_entry
                    done += 1
                    stop = has_lost_an_entry and "full" in cache.topics_warned_of()
                elif key not in stored and not cache.may_store(source):
                    stop = True
                elif key in stored or cache.store(source, key, argument, wait=wait):
                    done += 1
                else:
                    busy.append(index)
            except GoesLive:
                stop = True
            except Exception as error:
                if not fill_options.skips_errors or isinstance(error, Warning):
                    return _Report(done, busy, time.monotonic() - start, failed, failure=failure_in(error, index))
                failed[bad_samples.name_of(index)] = bad_samples.describe(view, index, error)
            if stop:
                break
    # A batch that fails although its samples do not, as for lack of memory, is no bad file.
    failure = None if failed or stop else failure
    return _Report(done, busy, time.monotonic() - start, failed, stop, failure, has_lost_an_entry)


def _fill_in_batches(indices: list[Any], fill_options: FillOptions, view: CacheView) -> tuple[set[Key], Failure | None]:
    """The keys that were decoded. The samples of a batch that fails are left to be tried singly."""
    source, size = view.source, fill_options.batch_size or view.source.batch_size
    stored: set[Key] = set()
    failure = None
    source.asked_batch_size = size
    try:
        for start in range(0, len(indices) if size > 1 else 0, size):
            batch = indices[start : start + size]
            try:
                if view.cache.may_store(source):
                    stored.update(view.cache.store_in_batches(source, dict(zip(*view.keyed(batch), strict=True))))
            except Exception as error:
                failure = Failure(error, f"while decoding a batch of {len(batch)}, from sample {batch[0]!r}")
    finally:
        source.asked_batch_size = None
    return stored, failure
