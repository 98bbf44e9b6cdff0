"""One pass over a stream: it replays a recording, or reads the stream and records it."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from worker_cache._cache.cache import Cache
from worker_cache._errors import CacheError, CacheWarning, GoesLive, StaleCacheWarning, UncacheableError
from worker_cache._records.disk import folder as folders
from worker_cache._records.disk import recordings, source_files
from worker_cache._records.disk.folder import Folder
from worker_cache._records.disk.recordings import Ending, Shard
from worker_cache._records.disk.source_files import SourceFile
from worker_cache._records.keys import named_key
from worker_cache._records.location import FAULTS
from worker_cache._records.shared_state import PassPlan
from worker_cache._streams.cursor import Cursor
from worker_cache._streams.planning import Planner, note_agreement
from worker_cache._streams.reading import RecordingReader, content_of, open_recording
from worker_cache._streams.watched import END, WatchedStream, opened
from worker_cache._validity.files import listening
from worker_cache._validity.files.noting import Noting
from worker_cache._validity.files.opened import ChangedInUse
from worker_cache._validity.guard import SHARED_PIPE
from worker_cache._validity.source import Source

_READ_AHEAD = 16


def latest_plan(cache: Cache, shard: Shard) -> PassPlan | None:
    """That of the rank and worker count which this shard belongs to."""
    return cache.shared.facts.plans.get(shard._replace(worker=0))


def unrecorded(cache: Cache, source: Source, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """The stream's own samples, counted as misses."""
    live = opened(start)
    while (sample := cache.decoder.call(source, live)) is not END:
        cache.shared.count(0, 1)
        yield sample


class Pass:
    """One worker's part in one pass over a stream. The source's `decode` is `next`."""

    def __init__(
        self,
        cache: Cache,
        source: Source,
        start: Callable[[], Iterator[Any]],
        shard: Shard,
        pass_token: object,
        cursor: Cursor,
        shuffles: bool,
    ):
        """`pass_token` is the same in all the workers of a pass, and usually differs between passes."""
        self._cache, self._location, self._shared, self._reader = (
            cache,
            cache.location,
            cache.shared,
            RecordingReader(cache),
        )
        self._source, self._shard = source, shard
        self._new_stream = functools.partial(WatchedStream, cache, source, start, shuffles=shuffles)
        source.watch.begin_epoch()
        self._state = source.watch.state()
        self._files = source.stamp(None)
        self._stream: WatchedStream | None = None
        #: How many samples it has taken from the stream, if it does not replay.
        self.position = 0
        self._location.folder()
        self.plan = self._join(pass_token, cursor)
        unique = (self._shared.address, shard._replace(worker=0), self.plan.number)
        self._pass_id = xxh3_64_intdigest(ascii(unique).encode()) | 1

    def _join(self, pass_token: object, cursor: Cursor) -> PassPlan:
        """The first worker to arrive decides for all. If only some replayed, samples could be repeated."""
        group, worker = self._shard._replace(worker=0), self._shard.worker
        with self._shared.checking(120 * self._cache.decoder.patience()):
            plan = self._shared.facts.plans.get(group)
            if plan is None or not plan.awaits(worker, pass_token):
                stream = self._new_stream()
                planner = Planner(self._cache, self._source, stream, self._shard, self._state, self._files)
                number = 1 if plan is None else plan.number + 1
                plan = PassPlan(number, pass_token, *planner.plan(), frozenset(), cursor.seed, cursor.epoch)
                self._stream = stream if stream.put_back else None
            with self._shared.editing() as facts:
                facts.plans[group] = plan._replace(joined=plan.joined | {worker})
        return plan

    @property
    def replays(self) -> bool:
        return self.plan.replay != 0

    def samples(self, order: np.random.Generator | None, skipped: int) -> Iterator[Any]:
        """A replay does not read the samples that are `skipped`."""
        if self.replays:
            yield from self._replay(order, skipped)
            return
        with contextlib.closing(self._record()) as samples:
            yield from itertools.islice(samples, skipped, None)

    def _decoded(self) -> Iterator[Any]:
        """It ends early if the stream turns out to be random."""
        stream = self._stream = self._stream or self._new_stream()
        while not self._cache.is_random(self._source):
            sample = self._cache.decoder.call(self._source, stream)
            if self._cache.is_random(self._source):
                stream.put_back.appendleft(sample)
            elif sample is END:
                stream.confirm_seeding()
                return
            else:
                yield sample

    def unread(self) -> Iterator[Any]:
        """After the stream has turned out to be random, the rest of its samples, and then END."""
        return self._stream or self._new_stream()

    @contextlib.contextmanager
    def _new_recording(self) -> Iterator[Folder | None]:
        """An empty recording that nobody else writes to, if one can be had."""
        home, shares_a_pipe = self._location.folder(), self._source.watch.handles.shares_a_pipe()
        if shares_a_pipe:
            consequence = "Workers record nothing, and their samples may be wrong."
            self._shared.warn("pipe", CacheWarning, SHARED_PIPE.format(name=self._source.name, consequence=consequence))
        may_record = self.plan.may_record and not shares_a_pipe and not self._cache.is_random(self._source)
        if home is None or home.locks is None or not may_record:
            yield None
            return
        with home.locks.keeping(folders.entry_lock(named_key(self._shard.name.encode()))) as held:
            folder = None
            try:
                if held:
                    folders.remove(home.path / self._shard.name)
                    folder = open_recording(self._cache, self._shard)
            except FAULTS as error:
                self._location.report(error)
            yield folder

    def _record(self) -> Generator[Any, None, None]:
        read_ahead = Noting(self._source.watch.files)
        with self._new_recording() as folder, listening.to_helpers(read_ahead):
            count = 0
            sources: dict[SourceFile, None] = {}
            for sample in self._decoded():
                folder = self._note_files(folder, sources)
                try:
                    raw, entry = self._cache.filler.pack(count, sample, None if folder is None else self._pass_id)
                except UncacheableError as error:
                    self._shared.warn("uncacheable", CacheWarning, f"sample {count} of the stream: {error}")
                    folder = None
                else:
                    sample = entry.sample
                    folder = folder if folder is not None and self._write(folder, count, raw) else None
                self.position = count = count + 1
                self._shared.count(0, 1)
                yield sample
            if self._cache.is_random(self._source):
                with contextlib.suppress(*FAULTS):
                    if folder is not None:
                        folders.remove(folder.path)
                raise GoesLive
            folder = self._note_files(folder, sources, read_ahead)
            ending = Ending(self._pass_id, count, self._state.changes, self._files, source_files.pack(sources))
            mark = recordings.end_mark(self._location.manifest.seed, ending)
            is_recorded = folder is not None and self._write(folder, recordings.END, mark)
            # A stream that writes to itself, as one that counts its own epochs, may yield other samples next time.
            if is_recorded and not self._source.watch.has_written:
                note_agreement(self._shared, self._pass_id, self._state)

    def _note_files(
        self, folder: Folder | None, sources: dict[SourceFile, None], last: Noting | None = None
    ) -> Folder | None:
        """Add the files that the stream has read lately. Returns the folder to go on recording into, if any.

        At the end of the pass, `last` adds what threads have read ahead, and what the stream has kept.
        """
        assert self._stream is not None
        notings, self._stream.files = self._stream.files, []
        try:
            for each in notings if folder is not None else ():
                sources.update(dict.fromkeys(each.own_sources()))
            if folder is not None and last is not None:
                sources.update(dict.fromkeys(itertools.chain(*last.sources())))
        except ChangedInUse as change:
            self._shared.warn("changed in use", StaleCacheWarning, change.message(self._source.name))
            return None
        return folder

    def _write(self, folder: Folder, key: int | bytes, raw: bytearray) -> bool:
        state = self._source.watch.state()
        if state.changes != self._state.changes:
            message = (
                f"{self._source.name} reads {state.names or 'state'}, which changed during a pass, "
                "so that pass is not recorded."
            )
            self._shared.warn("changed", StaleCacheWarning, message)
            return False
        written = self._cache.filler.write(folder, key, raw, used=lambda: folders.size_of(folder.path.parent))
        if not written and "full" in self._shared.facts.warned:
            with self._shared.editing() as facts:
                facts.stream_too_long = True
        return written

    def _replay(self, order: np.random.Generator | None, done: int) -> Iterator[Any]:
        pass_id, served = self.plan.replay, collections.Counter[int]()
        folder = None
        try:
            folder = open_recording(self._cache, self._shard)
            ending = recordings.read_ending(folder.store, folder.seed)
        except FAULTS as error:
            self._location.report(error)
            ending = None
        if folder is None or ending is None or ending.pass_id != pass_id:
            yield from itertools.islice(self._record(), done, None)
            return
        positions = np.arange(ending.samples) if order is None else order.permutation(ending.samples)
        while done < len(positions):
            try:
                records = self._reader.read(folder, positions[done : done + _READ_AHEAD].tolist(), pass_id)
                samples = [self._reader.sample(each) for each in records if each is not None]
                if len(samples) < len(records):
                    raise CacheError("a recording has lost samples")
            except (*FAULTS, CacheError) as error:
                self._location.report(error)
                break
            for sample in samples:
                self._shared.count(1, 0)
                yield sample
            done += len(samples)
        else:
            return
        for position in positions[:done].tolist():
            with contextlib.suppress(*FAULTS):
                served.update(
                    content_of(each.layout, each.body())
                    for each in self._reader.read(folder, [position], pass_id)
                    if each
                )
        yield from self._rest(served, done, len(positions))

    def _rest(self, served: collections.Counter[int], done: int, total: int) -> Iterator[Any]:
        """Finish a replay that met damage: record the stream again, and pass on what has not been served."""
        for sample in self._record():
            content = self._reader.describe(sample)[1]
            if served[content]:
                served[content] -= 1
            elif done < total:
                done += 1
                yield sample
