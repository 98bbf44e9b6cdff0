"""The data files of a concatenation, mapped into memory for as long as nobody writes to them.

A mapping holds no descriptor, and one array spans them all. So many caches are read almost as fast as one.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from worker_cache._codec.arrays import Bytes
from worker_cache._records.disk.folder import Folder
from worker_cache._records.rows import Numbers
from worker_cache._system import files, mappings, processes

#: Up to this many files are asked for their revision in every batch. More are asked this often for every hundred.
_FEW_FILES, _SECONDS_BETWEEN_LOOKS = 16, 0.02
#: Page tables take up to 0.2% of a mapped file in every process. So a worker that has mapped more than this many
#: bytes drops its mappings each time that it has read so many records.
_SMALL_MAPPINGS, _RECORDS_FOR_EACH_MAPPING = 8 << 30, 8192


class MappedFile(NamedTuple):
    path: str
    inode: int
    generation: Hashable
    revision: Hashable
    data: Bytes
    #: Stands for this revision of this cache's file, in every process. It is never 0.
    tag: int
    has_movable_records: bool

    def is_unchanged(self) -> bool:
        return files.revision_at(self.path) == self.revision

    def is_cut(self) -> bool:
        """If so, reading its end would be SIGBUS. The mapping of a deleted or replaced file stays whole."""
        try:
            stat = os.stat(self.path)
        except OSError:
            return False
        return stat.st_ino == self.inode and stat.st_size < len(self.data)


class Span(NamedTuple):
    """The files that were mapped at one time, by the number of their cache."""

    files: Mapping[int, MappedFile]
    #: For each cache, the generation that its reader asked for.
    generations: list[Hashable]
    data: Bytes
    #: For each cache, where its file starts in `data`, and its tag. The tag of a file that is not mapped fits no row.
    starts: Numbers
    tags: Numbers
    has_movable_records: bool


class MappedFiles:
    """Any thread may call it. It takes no lock, because its span is replaced and never edited.

    Threads may be reading different generations of a cache, so each goes on with the files that it was given.
    """

    def __init__(self, count: int) -> None:
        self._span = _span_of({}, [None] * count)
        self._next_look = 0.0
        self._records_read = 0

    def look_again(self) -> None:
        self._next_look = 0.0

    def unmap(self) -> None:
        self._span = _span_of({}, self._span.generations)

    def unchanged(self, generations: list[Hashable], records: int) -> Mapping[int, MappedFile]:
        """The files that are of these generations and have not been written to, before reading so many records."""
        span, now = self._span, time.monotonic()
        mapped = span.files
        self._records_read += records
        if self._records_read > _RECORDS_FOR_EACH_MAPPING:
            self._records_read = 0
            if processes.is_helper() and sum(len(each.data) for each in mapped.values()) > _SMALL_MAPPINGS:
                mapped = {}
        if len(mapped) <= _FEW_FILES or now >= self._next_look or generations != span.generations:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS * max(len(mapped) / 100, 1)
            mapped = {
                cache: each
                for cache, each in mapped.items()
                if each.generation == generations[cache] and each.is_unchanged()
            }
        return span.files if len(mapped) == len(span.files) else mapped

    def keep(self, mapped: Mapping[int, MappedFile], generations: list[Hashable]) -> Span:
        """Keep these files, and no others, for the next batch."""
        span = self._span
        if span.files is not mapped or span.generations != generations:
            span = self._span = _span_of(mapped, generations.copy())
        return span


def were_written_to(mapped: Collection[MappedFile]) -> bool:
    """Whether that has happened since they were mapped. For many files it would take too long to find out."""
    return len(mapped) <= _FEW_FILES and not all(map(MappedFile.is_unchanged, mapped))


def map_data(folder: Folder) -> MappedFile | None:
    """None for a data file that is empty or is being written to. Raises OSError."""
    file = folder.store.data
    stat = file.stat()
    revision = files.revision(stat)
    if revision is None or not stat.st_size:
        return None
    tag = xxh3_64_intdigest(ascii((revision, folder.generation)).encode(), folder.seed) >> 1 | 1
    data = mappings.map_for_reading(file, stat.st_size)
    may_move = folder.store.shortest_fixed_record() > 0
    return MappedFile(folder.store.data_path, stat.st_ino, folder.generation, revision, data, tag, may_move)


def _span_of(mapped: Mapping[int, MappedFile], generations: list[Hashable]) -> Span:
    caches, count = list(mapped), len(generations)
    starts, tags = np.zeros(count, np.int64), np.full(count, -0x5851F42D4C957F2D)
    data, starts[caches] = mappings.span_of([each.data for each in mapped.values()])
    tags[caches] = [each.tag for each in mapped.values()]
    return Span(mapped, generations, data, starts, tags, any(each.has_movable_records for each in mapped.values()))
