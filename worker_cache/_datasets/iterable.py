"""CachedIterableDataset."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from worker_cache._cache.cache import Cache
from worker_cache._datasets import identities, rungs
from worker_cache._datasets.rungs import Rung
from worker_cache._datasets.wrapper import Wrapper
from worker_cache._errors import CacheWarning, GoesLive
from worker_cache._records.disk import recordings
from worker_cache._records.disk.recordings import Shard
from worker_cache._records.options import Options, PathLike, require_choice
from worker_cache._source import live
from worker_cache._source.live import LiveCalls
from worker_cache._streams import passes, reading
from worker_cache._streams.cursor import Cursor
from worker_cache._streams.planning import CHECKS
from worker_cache._streams.watched import END, opened
from worker_cache._torch import ranks
from worker_cache._transport.sharing import guard_worker
from worker_cache._validity.change.watch import OriginalState, Watch
from worker_cache._validity.source import Source

T_co = TypeVar("T_co", covariant=True)


class _StreamSource(Source):
    __slots__ = ("_stamp_of_pass", "calls", "cursor", "is_live", "resumed")

    can_go_live = True

    def __init__(self, dataset: Any, files: Any, original: OriginalState | None) -> None:
        self.name = f"{type(dataset).__name__}.__iter__"
        self.watch = Watch(dataset, original, has_position=True)
        self.files = None if files is None else lambda _: files() if callable(files) else files
        #: That of the latest pass in this process, and the one that the next pass goes on from.
        self.cursor = Cursor()
        self.resumed: Cursor | None = None
        #: Whether the latest pass reads the stream itself.
        self.is_live = False
        #: None unless the stream is never recorded, and only its calls are cached.
        self.calls: LiveCalls | None = None
        self._stamp_of_pass = 0

    def go_live(self, cache: Cache, dataset: Any) -> None:
        self.calls = LiveCalls(cache, dataset, self, None)

    def stamp(self, argument: Any) -> int:
        """The files are looked at once for a pass, which has None as its argument."""
        if argument is None:
            self._stamp_of_pass = super().stamp(None)
        return self._stamp_of_pass

    def decode(self, argument: Iterator[Any]) -> Any:
        return next(argument)


class CachedIterableDataset(Wrapper, IterableDataset[T_co]):
    """A stream that is recorded on its first whole pass and replayed from then on.

    The stream shards itself by worker and rank, as it would without a cache, and each shard is recorded apart.
    A replay keeps the recorded order, unless `shuffle` is set: then each worker replays its shard in a new order.
    A stream that draws random numbers is not recorded, and the files that it decodes are cached instead. With
    `shuffle`, the draws before its first sample count as its order.
    `source_files` is a path, several, or a function that lists them: when one changes, the stream is recorded again.
    The other arguments are those of `CachedDataset`.
    """

    _source: _StreamSource
    _shuffle: bool
    _passes: int
    _rank: tuple[int, int] | None

    def __init__(
        self,
        dataset: Any,
        cache_dir: PathLike | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        shuffle: bool = False,
        backend: str = "mmap",
        max_size: int | float | str | None = None,
        compression: str | None = None,
        fingerprint: str | None = None,
        source_files: PathLike | Sequence[PathLike] | Callable[[], Any] | None = None,
        spot_check: bool = True,
        sharing: str | None = "auto",
        allow_pickle: bool = False,
        read_only: bool = False,
        only: Any = None,
        freeze_random: bool = False,
    ) -> None:
        options = Options.checked(
            cache_dir, backend, max_size, compression, fingerprint, spot_check, allow_pickle, read_only
        )
        require_choice("shuffle", shuffle, (True, False))
        name = type(dataset).__name__
        if isinstance(dataset, (type, str, bytes)) or not hasattr(type(dataset), "__iter__"):
            raise TypeError(
                f"CachedIterableDataset needs an object with __iter__, which a {name} lacks. "
                "Use CachedDataset for a map-style dataset."
            )
        if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset) and not _starts_over(dataset):
            raise TypeError(f"a {name} can be read only once. Put the loop in the __iter__ of an IterableDataset.")
        self._wrap(
            dataset,
            options,
            only,
            freeze_random,
            transform=transform,
            _sharing=sharing,
            _files=source_files,
            _shuffle=shuffle,
            _passes=0,
            _rank=None,
        )

    def _open_afresh(self) -> None:
        if self._options.only:
            return self._open(rungs.of_named_calls(self.dataset, self._options))
        source = _StreamSource(self.dataset, self._files, None)
        whole = Rung(source, identities.of_dataset("stream", self.dataset, source.watch, self._options, {}))
        self._open(rungs.of_whole_samples(whole, self._options))

    def _source_like(self, original: OriginalState | None) -> _StreamSource:
        source = _StreamSource(self.dataset, self._files, original)
        if self._cache.holds_calls:
            source.go_live(self._cache, self.dataset)
        return source

    def _catch_up(self) -> None:
        if self._source.calls is None and self._cache.is_random(self._source):
            self._step_down(live.manifest_of_files(self._options.backend))
            self._source.go_live(self._cache, self.dataset)

    def __live_calls__(self) -> LiveCalls | None:
        self._catch_up()
        return self._source.calls

    def _what_is_cached(self) -> str:
        calls = self._source.calls
        return super()._what_is_cached() if calls is None else calls.describe()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        rank = ranks.rank_and_world() or self._rank
        return {**super().__getstate__(), "_rank": rank, "_resumed": self._source.resumed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_resumed"})
        self._source.resumed = state.get("_resumed")

    def _shard(self) -> Shard:
        info = get_worker_info()
        rank = (self._rank if info is not None else None) or ranks.rank_and_world() or (0, 1)
        return Shard(*rank, *((0, 1) if info is None else (info.id, info.num_workers)))

    def __iter__(self) -> Iterator[T_co]:
        self._catch_up()
        source, info, shard = self._source, get_worker_info(), self._shard()
        cursor, source.resumed = source.resumed or Cursor(), None
        self._passes += 1
        base_seed = None if info is None else info.seed - info.id
        pass_token = (base_seed, self._passes)
        # A worker that had ended must not start again while the others finish their pass.
        if not cursor.has_begun or (cursor.has_ended and info is None):
            # Seeded like torch's generator, but not drawn from it: a replay must leave it as a recording does.
            # Several ranks use no seed of their own, so that one rank's checkpoint serves them all.
            seed = 0 if shard.ranks > 1 else torch.initial_seed() if base_seed is None else base_seed
            cursor = Cursor(
                has_begun=True, seed=seed, epoch=cursor.epoch + 1 if cursor.epoch else self._epoch(shard, pass_token)
            )
        source.cursor, source.is_live = cursor, False
        return iter(()) if cursor.has_ended else self._transformed(cursor, shard, pass_token)

    def _epoch(self, shard: Shard, pass_token: object) -> int:
        plan = passes.latest_plan(self._cache, shard)
        return 1 if plan is None else plan.epoch + (not plan.awaits(shard.worker, pass_token))

    def _transformed(self, cursor: Cursor, shard: Shard, pass_token: object) -> Iterator[T_co]:
        guard_worker(self._sharing)
        for sample in self._samples(cursor, shard, pass_token):
            cursor.served += 1
            yield sample if self.transform is None else self.transform(sample)
        cursor.has_ended = True

    def _samples(self, cursor: Cursor, shard: Shard, pass_token: object) -> Iterator[Any]:
        source, start = self._source, functools.partial(iter, self.dataset)
        if cursor.own_state is not None:
            # The stream resumes by itself. What is left of its pass is no recording.
            own_state, cursor.own_state, source.is_live = cursor.own_state, None, True
            source.watch.decoding(self.dataset.load_state_dict, own_state)
            is_live = source.calls is not None
            yield from self._live(opened(start), shard) if is_live else passes.unrecorded(self._cache, source, start)
        elif source.calls is not None:
            if cursor.served:
                self._resume_without_a_recording(cursor)
            cursor.replays, source.is_live = False, True
            yield from itertools.islice(self._live(opened(start), shard), cursor.served, None)
        else:
            current = passes.Pass(self._cache, source, start, shard, pass_token, cursor, self._shuffle)
            try:
                yield from self._cached(current, cursor, shard)
            except GoesLive:
                self._catch_up()
                source.is_live = True
                rest = self._live(current.unread(), shard, current.position)
                yield from itertools.islice(rest, max(cursor.served - current.position, 0), None)

    def _live(self, stream: Iterator[Any], shard: Shard, first: int = 0) -> Iterator[Any]:
        source, calls = self._source, self._source.calls
        assert calls is not None
        source.stamp(None)
        for position in itertools.count(first):
            sample = calls.read((*shard, position), source.decode, stream)
            if sample is END:
                return calls.warn_if_nothing_is_cached()
            yield sample

    def _cached(self, current: passes.Pass, cursor: Cursor, shard: Shard) -> Iterator[Any]:
        if cursor.served and not current.replays:
            self._resume_without_a_recording(cursor)
        cursor.replays = current.replays and cursor.replays is not False
        order = None
        if self._shuffle and cursor.replays:
            order = np.random.default_rng([cursor.seed + shard.worker, cursor.epoch, *shard])
        elif current.replays and not self._shuffle:
            message = (
                f"{type(self.dataset).__name__} is replayed from its cache, in the same order in every epoch. "
                "Pass shuffle=True for a new order each time."
            )
            self._cache.warn("order", CacheWarning, message)
        # The stream's own state says nothing while a recording stands in for it.
        self._source.is_live = not current.replays
        return current.samples(order, cursor.served)

    def _resume_without_a_recording(self, cursor: Cursor) -> None:
        name = type(self.dataset).__name__
        if self._shuffle and cursor.replays:
            message = f"{name} cannot resume, because its recording is gone or stale. Its epoch starts again."
            cursor.served = 0
        else:
            message = (
                f"{name} has no recording to resume from, so its first {cursor.served:,} samples are read and dropped. "
                "That is right only if it repeats its order. Give it state_dict and load_state_dict of its own."
            )
        self._cache.warn("resume", CacheWarning, message)

    def state_dict(self) -> dict[str, Any]:
        """This process's place in its pass, beside whatever the stream's own `state_dict` gives."""
        source = self._source
        own = self.dataset.state_dict() if hasattr(self.dataset, "state_dict") else None
        cursor = source.resumed or source.cursor
        # A check may have read the stream's first samples ahead.
        if source.resumed is None and source.is_live and cursor.served >= CHECKS:
            cursor = dataclasses.replace(cursor, own_state=own)
        return {**(own if isinstance(own, dict) else {}), **cursor.as_state()}

    def load_state_dict(self, state: Any) -> None:
        """Have the next pass go on from there."""
        self._source.resumed = Cursor.from_state(state)

    def __cursor__(self, workers: int) -> Cursor:
        """What a loader's workers have in common in their latest pass."""
        plan = passes.latest_plan(self._cache, self._shard()._replace(workers=max(workers, 1)))
        return Cursor() if plan is None else Cursor(replays=bool(plan.replay), seed=plan.seed, epoch=plan.epoch)

    def __recorded_lengths__(self, workers: int) -> list[int] | None:
        """The number of samples of each of this rank's workers, if they have all been recorded in one pass."""
        shards = self._shard()._replace(workers=max(workers, 1)).siblings()
        endings = [reading.ending_of(self._cache, shard) for shard in shards]
        return [ending.samples for ending in endings if ending] if recordings.common_pass_id(endings) else None

    def __caches__(self) -> list[Cache]:
        return [self._cache]

    def __counts__(self) -> tuple[int, int]:
        return self._cache.counts()

    def _measure(self) -> tuple[int, int, bool]:
        if self._cache.holds_calls:
            contents = self._cache.contents()
            return contents.entries, contents.size, False
        return reading.measure(self._cache, self._shard())


def _starts_over(iterator: Iterator[Any]) -> bool:
    """Whether its `__iter__` does more than return it, as one that resets a position does."""
    code = getattr(type(iterator).__iter__, "__code__", None)
    return code is not None and bool(code.co_names)
