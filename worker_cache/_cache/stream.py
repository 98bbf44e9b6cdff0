"""Records a stream on one pass and replays it on the next."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from worker_cache._cache import folder as folders
from worker_cache._cache import randomness, recordings
from worker_cache._cache.cache import FAULTS, Cache, pack_sample
from worker_cache._cache.folder import Folder
from worker_cache._cache.keys import named_key
from worker_cache._cache.recordings import Ending, Shard
from worker_cache._cache.run import CHECK_LOCK, name_digest
from worker_cache._cache.source import Source
from worker_cache._cache.stream_plan import END, LIVE, Planner, open_live, trust_flag
from worker_cache._cache.tape import Tape, content_of, open_recording
from worker_cache._cache.trust import state_of
from worker_cache._errors import CacheError, CacheWarning, UncacheableError

_WATCHED_FOR_DRAWS = 16
_READ_AHEAD = 16


class Pass:
    """One worker's part in one pass over a stream. The source's `decode` is `next`."""

    def __init__(self, cache: Cache, source: Source, start: Callable[[], Iterator[Any]], shard: Shard, clue: object):
        """`clue` is the same in all the workers of a pass, and usually differs between passes."""
        self._cache, self._site, self._run, self._tape = cache, cache.site, cache.site.run, Tape(cache)
        self._source, self._start, self._shard = source, start, shard
        self._state = state_of(source, self._site)
        self._files = source.stamp(None)
        self._live: Iterator[Any] | None = None
        self._site.folder()
        # The first worker to arrive decides for all. One that replayed beside one that did not could repeat samples.
        group = shard._replace(worker=0)
        with self._run.locks.holding(CHECK_LOCK, 120 * cache.decoder.patience()):
            number = self._run.get(("pass", group))
            if self._run.get(("clue", group)) != name_digest(clue) or self._run.get(("joined", shard)) == number:
                number = self._run.add(("pass", group))
                planner = Planner(cache, source, start, shard, self._state, self._files)
                self._run.set(("plan", group), planner.plan())
                self._live = planner.live
                self._run.set(("clue", group), name_digest(clue))
            self._run.set(("joined", shard), number)
            self._decision = self._run.get(("plan", group))
        #: Counts this rank's passes in this run.
        self.number = number
        self._take = name_digest((self._run.address.name, group, number))

    @property
    def replays(self) -> bool:
        return self._decision > 0

    def samples(self, order: np.random.Generator | None) -> Iterator[Any]:
        return self._replay(order) if self.replays else self._record()

    def _decoded(self, watch_draws: bool) -> Iterator[Any]:
        live = self._live
        for position in itertools.count():
            watched = watch_draws and position < _WATCHED_FOR_DRAWS
            before = randomness.Snapshot(self._source.watch.generators) if watched else None
            live = live or open_live(self._source, self._start)
            sample = self._cache.decoder.call(self._source, live)
            if before is not None and before.moved():
                self._cache.decoder.warn_random(self._source)
            if sample is END:
                return
            yield sample

    @contextlib.contextmanager
    def _new_recording(self) -> Iterator[Folder | None]:
        """An empty recording that nobody else writes to, if one can be had."""
        home = self._site.folder()
        if home is None or home.locks is None or self._decision == LIVE:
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
                self._run.set(trust_flag(self._take, self._state), 1)

    def _write(self, folder: Folder, key: int | bytes, raw: bytearray) -> bool:
        written = self._cache.write(folder, key, raw, used=lambda: folders.size_of(folder.path.parent))
        if not written and self._run.get(("warned", "full")):
            self._run.set("stream too long", 1)
        return written

    def _replay(self, order: np.random.Generator | None) -> Iterator[Any]:
        take, served = self._decision, collections.Counter[int]()
        folder, done = None, 0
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
                records = self._tape.read(folder, positions[done : done + _READ_AHEAD].tolist(), take)
                samples = [self._tape.sample(each) for each in records if each is not None]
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
                    content_of(each.layout, each.body()) for each in self._tape.read(folder, [position], take) if each
                )
        yield from self._rest(served, done, len(positions))

    def _rest(self, served: collections.Counter[int], done: int, total: int) -> Iterator[Any]:
        """Finish a replay that met damage: record the stream again, and pass on what has not been served."""
        for sample in self._record():
            content = self._tape.describe(sample)[1]
            if served[content]:
                served[content] -= 1
            elif done < total:
                done += 1
                yield sample
