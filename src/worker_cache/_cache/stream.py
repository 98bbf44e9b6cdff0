"""Records a stream on one pass and replays it on the next."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from worker_cache._cache import folder as folders
from worker_cache._cache import randomness, record, recordings
from worker_cache._cache.cache import FAULTS, Cache, pack_sample
from worker_cache._cache.decoder import CHECK_BUDGET, DRAWS
from worker_cache._cache.folder import Folder
from worker_cache._cache.keys import named_key
from worker_cache._cache.record import Record
from worker_cache._cache.recordings import Ending, Shard
from worker_cache._cache.run import CHECK_LOCK
from worker_cache._cache.source import Source
from worker_cache._cache.trust import State, state_of
from worker_cache._codec.compare import difference
from worker_cache._codec.decode import decode
from worker_cache._codec.encode import encode
from worker_cache._errors import CacheError, CacheWarning, FrozenRandomnessWarning, StaleCacheWarning, UncacheableError

_CHECKS = 2
_WATCHED_FOR_DRAWS = 16
_READ_AHEAD = 16
_RECORD, _LIVE = -1, -2
_END: Any = object()


def _digest(value: object) -> int:
    return xxh3_64_intdigest(ascii(value).encode()) >> 1 | 1


def _content(layout: bytes, body: Any) -> int:
    return xxh3_64_intdigest(body, xxh3_64_intdigest(layout))


def open_recording(cache: Cache, shard: Shard) -> Folder:
    site = cache.site
    manifest = dataclasses.replace(site.manifest, kind="recording", parts={})
    return site.open(site.path / shard.name, manifest)


def ending_of(cache: Cache, shard: Shard) -> Ending | None:
    try:
        if not (cache.site.path / shard.name).exists():
            return None
        return recordings.read_ending(open_recording(cache, shard).store, cache.site.manifest.seed)
    except FAULTS as error:
        cache.site.report(error)
        return None


class Pass:
    """One worker's part in one pass over a stream. The source's `decode` is `next`."""

    def __init__(self, cache: Cache, source: Source, start: Callable[[], Iterator[Any]], shard: Shard, clue: object):
        """`clue` is the same in all the workers of a pass, and usually differs between passes."""
        self._cache, self._site, self._run = cache, cache.site, cache.site.run
        self._source, self._start, self._shard = source, start, shard
        self._state = state_of(source, self._site)
        self._files = source.stamp(None)
        self._live: Iterator[Any] | None = None
        self._site.folder()
        # The first worker to arrive decides for all. One that replayed beside one that did not could repeat samples.
        group = shard._replace(worker=0)
        with self._run.locks.holding(CHECK_LOCK, 120 * cache.decoder.patience()):
            number = self._run.get(("pass", group))
            if self._run.get(("clue", group)) != _digest(clue) or self._run.get(("joined", shard)) == number:
                number = self._run.add(("pass", group))
                self._run.set(("plan", group), self._plan())
                self._run.set(("clue", group), _digest(clue))
            self._run.set(("joined", shard), number)
            self._decision = self._run.get(("plan", group))
        #: Counts this rank's passes in this run.
        self.number = number
        self._take = _digest((self._run.address.name, group, number))

    @property
    def replays(self) -> bool:
        return self._decision > 0

    def samples(self, order: np.random.Generator | None) -> Iterator[Any]:
        return self._replay(order) if self.replays else self._record()

    def _plan(self) -> int:
        """The take to replay, or _RECORD or _LIVE."""
        endings = [ending_of(self._cache, shard) for shard in self._shard.siblings()]
        take, state, options = recordings.common_take(endings), self._state, self._site.options
        if not take or endings[0] is None:
            return _LIVE if self._run.get("stream too long") else _RECORD
        if self._source.files is not None and endings[0].files != self._files:
            self._run.warn(
                "source", StaleCacheWarning, f"A source file of {self._source.name} has changed. It is recorded again."
            )
            return _RECORD
        if endings[0].state != state.read and not self._may_only_reorder():
            self._warn_stale("stale", f"reads {state.names or 'state'}, which has changed, so it is recorded again")
            return _RECORD
        trusted = self._run.get(self._trust(take, state)) or self._run.get(("reorders", take, state.names))
        if trusted or not (options.spot_check or state.read):
            return take
        if self._run.get("spent") + _CHECKS > CHECK_BUDGET:
            if not (options.spot_check and state.read):
                return take if state.read or state.unread else _RECORD
            self._warn_stale("changed", f"keeps changing ({state.names}), and its checks are used up, so it runs live")
            return _LIVE
        if self._agrees(take):
            self._run.set(self._trust(take, state), 1)
            return take
        cause = f" after a change to {state.names}" if state.names else ""
        self._warn_stale("stale", f"yields other samples than were recorded{cause}, so it is recorded again")
        return _RECORD

    def _may_only_reorder(self) -> bool:
        """Whether a few samples may vouch for the change. They cannot show that a stream got longer or was filtered.

        So only the epoch may have changed, and only on a single rank: one of several may be dealt other samples.
        """
        changed = [path for path, change in self._source.watch.changes().items() if change.is_read]
        return self._shard.ranks == 1 and bool(changed) and all("epoch" in path.lower() for path in changed)

    def _warn_stale(self, topic: str, what: str) -> None:
        cure = "If it is meant to differ between epochs, put @cached on its slow step instead."
        self._run.warn(topic, StaleCacheWarning, f"{self._source.name} {what} (at {self._site.path}). {cure}")

    @staticmethod
    def _trust(take: int, state: State) -> object:
        return ("trusted", take, state[:2])

    def _agrees(self, take: int) -> bool:
        """Whether the first samples of the live stream are in the recording, in any place."""
        before = randomness.Snapshot(self._source.watch.generators)
        live = self._open()
        seen, agrees = [], True
        for position in range(_CHECKS):
            fresh = self._cache.decoder.for_check(self._source, live)
            if fresh.sample is _END:
                agrees = self._stored(self._shard, position, take) is None or before.moved()
                break
            seen.append(fresh.sample)
            agrees = fresh.layout is not None and self._is_recorded(fresh.sample, position, take, before.moved())
            if not agrees:
                break
        if agrees:
            before.restore()
        else:
            self._live = itertools.chain(seen, live)  # the stream may not be able to start over
        return agrees

    def _is_recorded(self, sample: Any, position: int, take: int, drew: bool) -> bool:
        stored = self._stored(self._shard, position, take)
        with contextlib.suppress(CacheError):
            if stored is not None and difference(self._sample(stored), sample) is None:
                return True
        layout, content = self._describe(sample)
        if drew:
            self._warn_random()
        for found in itertools.chain.from_iterable(self._all(shard, take) for shard in self._shard.siblings()):
            # Of a random stream only the shapes can be compared.
            if found.layout == layout and (drew or _content(layout, found.body()) == content):
                if self._state.read and not drew:
                    self._run.set(("reorders", take, self._state.names), 1)
                return True
        return False

    def _describe(self, sample: Any) -> tuple[bytes, int]:
        try:
            layout, chunks = encode(sample, allow_pickle=self._site.options.allow_pickle)
        except UncacheableError:
            return b"", 0
        return layout, _content(layout, b"".join(chunks))

    def _stored(self, shard: Shard, position: int, take: int) -> Record | None:
        with contextlib.suppress(*FAULTS):
            return self._read(open_recording(self._cache, shard), [position], take)[0]
        return None

    def _all(self, shard: Shard, take: int) -> Iterator[Record]:
        with contextlib.suppress(*FAULTS):
            folder = open_recording(self._cache, shard)
            for position in folder.store.dense_keys().tolist():
                yield from filter(None, self._read(folder, [position], take))

    @staticmethod
    def _read(folder: Folder, positions: list[int], take: int) -> list[Record | None]:
        raws = zip(folder.store.read(positions), positions, strict=True)
        found = (None if raw is None else record.parse(raw, position, folder.seed) for raw, position in raws)
        return [each if each is not None and each.writer == take else None for each in found]

    def _sample(self, found: Record) -> Any:
        return decode(found.layout, found.body(), allow_pickle=self._site.options.allow_pickle)

    def _open(self) -> Iterator[Any]:
        return itertools.chain(self._source.watch.decoding(self._start), [_END])

    def _warn_random(self) -> None:
        message = randomness.FROZEN.format(name=self._source.name, evidence=DRAWS, cure=self._source.cure)
        self._run.warn("random", FrozenRandomnessWarning, message)

    def _decoded(self, watch_draws: bool) -> Iterator[Any]:
        live = self._live
        for position in itertools.count():
            watched = watch_draws and position < _WATCHED_FOR_DRAWS
            before = randomness.Snapshot(self._source.watch.generators) if watched else None
            live = live or self._open()
            sample = self._cache.decoder.call(self._source, live)
            if before is not None and before.moved():
                self._warn_random()
            if sample is _END:
                return
            yield sample

    @contextlib.contextmanager
    def _new_recording(self) -> Iterator[Folder | None]:
        """An empty recording that nobody else writes to, if one can be had."""
        home = self._site.folder()
        if home is None or home.locks is None or self._decision == _LIVE:
            yield None
            return
        with home.locks.holding(folders.entry_lock(named_key(self._shard.name.encode())), 0) as held:
            folder = None
            try:
                if held:
                    folders.remove(home.path / self._shard.name)
                    folder = open_recording(self._cache, self._shard)
            except FAULTS as error:
                self._site.report(error)
            yield folder

    def _record(self) -> Iterator[Any]:
        with self._new_recording() as folder:
            count = 0
            for sample in self._decoded(watch_draws=folder is not None):
                try:
                    raw, sample = pack_sample(self._site, count, sample, writer=self._take, compress=folder is not None)
                except UncacheableError as error:
                    self._run.warn("uncacheable", CacheWarning, f"sample {count} of the stream: {error}")
                    folder = None
                else:
                    folder = folder if folder is not None and self._write(folder, count, raw) else None
                count += 1
                self._run.count(0, 1)
                yield sample
            mark = recordings.end_mark(
                self._site.manifest.seed, Ending(self._take, count, self._state.read, self._files)
            )
            if folder is not None and self._write(folder, recordings.END, mark):
                self._run.set(self._trust(self._take, self._state), 1)

    def _write(self, folder: Folder, key: int | bytes, raw: bytearray) -> bool:
        written = self._cache.write(folder, key, raw, used=lambda: folders.size_of(folder.path.parent))
        if not written and self._run.get(("warned", "full")):
            self._run.set("stream too long", 1)
        return written

    def _replay(self, order: np.random.Generator | None) -> Iterator[Any]:
        take, served = self._decision, collections.Counter[int]()
        folder, positions, done = None, np.empty(0, np.int64), 0
        try:
            folder = open_recording(self._cache, self._shard)
            ending = recordings.read_ending(folder.store, folder.seed)
        except FAULTS as error:
            self._site.report(error)
            ending = None
        if folder is None or ending is None or ending.take != take:
            yield from self._record()
            return
        positions = np.arange(ending.samples) if order is None else order.permutation(ending.samples)
        while done < len(positions):
            try:
                records = self._read(folder, positions[done : done + _READ_AHEAD].tolist(), take)
                samples = [self._sample(each) for each in records if each is not None]
                if len(samples) < len(records):
                    raise CacheError("a recording has lost samples")
            except (*FAULTS, CacheError) as error:
                self._site.report(error)
                break
            for sample in samples:
                self._run.count(1, 0)
                yield sample
            done += len(samples)
        else:
            return
        for position in positions[:done].tolist():
            with contextlib.suppress(*FAULTS):
                served.update(
                    _content(each.layout, each.body()) for each in self._read(folder, [position], take) if each
                )
        yield from self._rest(served, done, len(positions))

    def _rest(self, served: collections.Counter[int], done: int, total: int) -> Iterator[Any]:
        """Finish a replay that met damage: record the stream again, and pass on what has not been served."""
        for sample in self._record():
            content = self._describe(sample)[1]
            if served[content]:
                served[content] -= 1
            elif done < total:
                done += 1
                yield sample
