"""Reads the recordings of a stream."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_64_intdigest

from worker_cache._cache import record, recordings
from worker_cache._cache.cache import FAULTS, Cache
from worker_cache._cache.folder import Folder
from worker_cache._cache.record import Record
from worker_cache._cache.recordings import Ending, Shard
from worker_cache._codec.decode import decode
from worker_cache._codec.encode import encode
from worker_cache._errors import UncacheableError


def content_of(layout: bytes, body: Any) -> int:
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


class Tape:
    """A record counts only if it was written by the pass, or *take*, that is asked for."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._site = cache, cache.site

    def describe(self, sample: Any) -> tuple[bytes, int]:
        """The layout and the `content_of` that a sample would be recorded with."""
        try:
            layout, chunks = encode(sample, allow_pickle=self._site.options.allow_pickle)
        except UncacheableError:
            return b"", 0
        return layout, content_of(layout, b"".join(chunks))

    def stored(self, shard: Shard, position: int, take: int) -> Record | None:
        with contextlib.suppress(*FAULTS):
            return self.read(open_recording(self._cache, shard), [position], take)[0]
        return None

    def all(self, shard: Shard, take: int) -> Iterator[Record]:
        with contextlib.suppress(*FAULTS):
            folder = open_recording(self._cache, shard)
            for position in folder.store.dense_keys().tolist():
                yield from filter(None, self.read(folder, [position], take))

    @staticmethod
    def read(folder: Folder, positions: list[int], take: int) -> list[Record | None]:
        raws = zip(folder.store.read(positions), positions, strict=True)
        found = (None if raw is None else record.parse(raw, position, folder.seed) for raw, position in raws)
        return [each if each is not None and each.writer == take else None for each in found]

    def sample(self, found: Record) -> Any:
        return decode(found.layout, found.body(), allow_pickle=self._site.options.allow_pickle)
