"""An append-only data file and its indexes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from worker_cache._records.stores.indexes import DenseTable, NamedTable
from worker_cache._records.stores.protocol import MAX_RECORD, WRITE_LOCK, Extent, Key, blank, without_lists
from worker_cache._system.files import Buffer, File, disk_usage
from worker_cache._system.forks import ForkAware
from worker_cache._system.locks import Locks
from worker_cache._system.mappings import map_for_reading

FILES = ("index", "keys", "data")

#: For a batch of small records a system call each would cost more than the copy, so those come from the map.
_BATCH, _SMALL = 16, 16 << 10
_SMALL_ALONE = 1 << 20
#: A larger file is read with system calls, because each record would cost a page fault, which is more.
_MAPPED_FILE = 1 << 30


class MmapStore(ForkAware):
    """Records never move or change once written, so an offset stays good for as long as the file is open."""

    def __init__(self, folder: Path, locks: Locks | None) -> None:
        """Without `locks` the store is read-only."""
        super().__init__()
        index, keys, self.data = (File.open(folder / name, writable=locks is not None) for name in FILES)
        self._dense, self._named = DenseTable(index), NamedTable(keys)
        self._locks, self.data_path = locks, str(folder / "data")
        self._appender: File | None = None
        self._closed = False
        self._mapped: NDArray[np.uint8] = np.empty(0, np.uint8)
        self.data.no_read_ahead()

    def after_fork(self) -> None:
        # The position after an append says where the record went, and a fork shares positions.
        self._appender = None

    def locate(self, keys: Sequence[Key]) -> list[Extent | None]:
        found = self._dense.get_many(keys) if len(keys) >= _BATCH else None
        if found:
            return found
        if len(keys) >= _BATCH and int not in map(type, keys):
            return self._named.get_many(cast("Sequence[bytes]", keys))
        levels = self._named.levels() if bytes in map(type, keys) else 0
        return [self._dense.get(key) if isinstance(key, int) else self._named.get(key, levels) for key in keys]

    def shortest_fixed_record(self) -> int:
        return 0

    def read(self, keys: Sequence[Key]) -> list[memoryview | None]:
        # One small record is read without asking for the file's size, which would double its cost.
        if len(keys) == 1 and type(key := keys[0]) is int:
            extent = self._dense.get(key)
            if extent is None or (extent[1] < _SMALL_ALONE and extent[0] < 1 << 62):
                return [extent and self._read(*extent)]
        extents = self.locate(keys)
        size = self.data.size()
        # An extent outside the file becomes an empty record, which fails its checksum as any other damage does.
        extents = [(0, 0) if e and (e[0] + e[1] > size or e[1] > MAX_RECORD) else e for e in extents]
        if len(keys) >= _BATCH and extents[0] and extents[0][1] < _SMALL and size <= _MAPPED_FILE:
            data = self._mapping(size).data
            return [e and memoryview(bytearray(data[e[0] : e[0] + e[1]])) for e in extents]
        return [extent and self._read(*extent) for extent in extents]

    def _read(self, offset: int, length: int) -> memoryview:
        record = blank(length)
        count = self.data.read_into(offset, record)
        return record if count == length else record[:count]

    def _mapping(self, size: int) -> NDArray[np.uint8]:
        """The data file, read-only. `size` must be fresh for every batch, because the file may have been cut."""
        mapped = self._mapped
        if size > len(mapped):
            mapped = self._mapped = map_for_reading(self.data, size)
        return mapped[:size]

    def write(self, key: Key, record: Buffer) -> None:
        if self._locks is None:
            raise PermissionError("the store is read-only")
        with self.mutex:
            self._appender = self._appender or self.data.reopen(os.O_WRONLY | os.O_APPEND)
            extent = (self._appender.append(record), len(record)) if len(record) else (0, 0)
        if not len(record):
            os.utime(self.data.fd)  # a new revision, so that no reader goes on serving the record
        # Publish the slot last: a reader that sees it must find the whole record behind it.
        if isinstance(key, int):
            self._dense.set(key, extent)
            return
        with self._locks.holding(WRITE_LOCK) as held:
            if not held:
                raise TimeoutError("another process is stalled while writing")
            self._named.set(key, extent)

    def dense_keys(self) -> NDArray[np.int64]:
        return self._dense.keys(self.data)

    def named_keys(self) -> NDArray[np.void]:
        return without_lists(self._named.keys(self.data))

    def broken_keys(self) -> list[Key]:
        dense, named = self._dense.keys(self.data, whole=False), self._named.keys(self.data, whole=False)
        return [*dense.tolist(), *named.tolist()]

    def size(self) -> int:
        return sum(disk_usage(file.stat()) for file in (self.data, self._dense.file, self._named.file))

    def inode(self) -> int:
        return self.data.stat().st_ino

    def alive(self) -> bool:
        return not self._closed and self.data.is_at(self.data_path)

    def close(self) -> None:
        self._closed = True
        self._mapped = np.empty(0, np.uint8)
