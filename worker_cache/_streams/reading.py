"""Reads the recordings of a stream."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_64_intdigest

from worker_cache._cache.cache import Cache
from worker_cache._codec.deserialize import deserialize
from worker_cache._codec.serialize import serialize
from worker_cache._errors import DamageError, UncacheableError
from worker_cache._records.disk import folder as folders
from worker_cache._records.disk import recordings
from worker_cache._records.disk.folder import Folder
from worker_cache._records.disk.record import Record
from worker_cache._records.disk.recordings import Ending, Shard
from worker_cache._records.fetch import ask_disk_for, read_copies
from worker_cache._records.location import FAULTS
from worker_cache._system import limits


def content_of(layout: bytes, body: Any) -> int:
    return xxh3_64_intdigest(body, xxh3_64_intdigest(layout))


def open_recording(cache: Cache, shard: Shard) -> Folder:
    location = cache.location
    manifest = dataclasses.replace(location.manifest, kind="recording", parts={})
    return location.open(location.path / shard.name, manifest)


def ending_of(cache: Cache, shard: Shard) -> Ending | None:
    try:
        if not (cache.location.path / shard.name).exists():
            return None
        return recordings.read_ending(open_recording(cache, shard).store, cache.location.manifest.seed)
    except FAULTS as error:
        cache.location.report(error)
        return None


def measure(cache: Cache, own: Shard) -> tuple[int, int, bool]:
    """The entries and bytes of all the recordings, and whether the rank of this shard has a whole one."""
    cache.location.folder()
    entries, endings = 0, {}
    for path in folders.recordings_in(cache.path):
        shard = Shard.named(path.name)
        if (shard.rank, shard.ranks) == (own.rank, own.ranks):
            endings[shard] = ending_of(cache, shard)
        try:
            entries += len(open_recording(cache, shard).store.dense_keys())
        except FAULTS as error:
            cache.location.report(error)
    return entries, folders.size_of(cache.path), recordings.any_whole(endings)


class RecordingReader:
    """A record counts only if it was written in the pass that is asked for."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._location = cache, cache.location
        self._is_cold = True

    def describe(self, sample: Any) -> tuple[bytes, int]:
        """The layout and the `content_of` that a sample would be recorded with."""
        try:
            layout, chunks = serialize(sample, allow_pickle=self._location.options.allow_pickle)
        except UncacheableError:
            return b"", 0
        return layout, content_of(layout, b"".join(chunks))

    def stored(self, shard: Shard, position: int, pass_id: int) -> Record | None:
        with contextlib.suppress(*FAULTS):
            return self.read(open_recording(self._cache, shard), [position], pass_id)[0]
        return None

    def all(self, shard: Shard, pass_id: int) -> Iterator[Record]:
        with contextlib.suppress(*FAULTS):
            folder = open_recording(self._cache, shard)
            for position in folder.store.dense_keys().tolist():
                yield from filter(None, self.read(folder, [position], pass_id))

    def read(self, folder: Folder, positions: list[int], pass_id: int) -> list[Record | None]:
        """None for a sample that is missing. Raises DamageError."""
        before = limits.blocks_read()
        if self._is_cold:
            ask_disk_for(folder, positions)
        records: list[Record | None] = []
        for found in read_copies(folder, positions):
            if isinstance(found, DamageError):
                raise found
            records.append(found if found is not None and found.writer == pass_id else None)
        self._is_cold = limits.blocks_read() > before
        return records

    def sample(self, found: Record) -> Any:
        return deserialize(found.layout, found.body(), allow_pickle=self._location.options.allow_pickle)
