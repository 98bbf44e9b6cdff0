"""Reads a batch of small samples together, where reading them one by one would cost more than their bytes do."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker_cache._cache import record
from worker_cache._cache.cache import FAULTS, Cache
from worker_cache._cache.folder import Folder
from worker_cache._cache.record import FOOTER, Record
from worker_cache._cache.source import Source
from worker_cache._cache.trust import Verdict
from worker_cache._codec import columns, rows
from worker_cache._errors import CacheError, DamageError
from worker_cache._store.protocol import Key

Positions = NDArray[np.int64]

_FEWEST, _LARGEST = 16, 16 << 10


def require_stamps(source: Source, data: NDArray[np.uint8], footers: Positions, indices: Positions) -> None:
    if source.files is not None:
        stamps = np.array(list(map(source.stamp, indices.tolist())), np.uint64)
        if columns.MappedBodies(data, footers).column(record.STAMP_OFFSET, 8).tobytes() != stamps.tobytes():
            raise DamageError("a record is out of date")


def read_alike(
    cache: Cache, source: Source, folder: Folder, indices: Positions
) -> tuple[Record, columns.MappedBodies] | None:
    """The first record and all the bodies, if they are whole, up to date, uncompressed and of one layout."""
    try:
        block = folder.store.read_block(indices)
    except FAULTS as error:
        cache.site.report(error)
        return None
    with contextlib.suppress(DamageError):  # it is reported when the record is read on its own
        if block is not None and (first := record.parse_alike(block, indices, folder.seed)) is not None:
            require_stamps(source, block.data, block.starts + block.lengths - FOOTER.size, indices)
            return first, columns.MappedBodies(block.data, block.starts)
    return None


class BulkReader:
    """For samples that are dropped together: their arrays do not overlap, but share one allocation."""

    def __init__(self) -> None:
        self._failures = 0

    def read(self, cache: Cache, source: Source, keys: Sequence[Key], arguments: Sequence[Any]) -> list[Any]:
        """The same as `cache.read`."""
        # While the cache fills, or for samples of other kinds, try less and less often.
        if len(keys) >= _FEWEST and self._failures & (self._failures - 1) == 0 and set(map(type, keys)) == {int}:
            samples = _together(cache, source, np.array(keys, np.int64))
            if samples is not None:
                self._failures = 0
                cache.site.run.count(len(keys), 0)
                return samples
        self._failures = self._failures + 1 if self._failures < 128 else 65
        return cache.read(source, keys, arguments)


def _together(cache: Cache, source: Source, indices: Positions) -> list[Any] | None:
    access = cache.trust.access(source)
    if access is None or access.verdict != Verdict.SETTLED:
        return None
    key = int(indices[0])
    (one,) = cache.records(source, access.folder, [key], [key])
    with contextlib.suppress(CacheError, LookupError, TypeError, ValueError):  # a malformed layout, or a lost class
        if one is None or one.size >= _LARGEST or one.method or (split := rows.splitter(one.layout)) is None:
            return None
        found = read_alike(cache, source, access.folder, indices)
        return list(split(found[1])) if found is not None and found[0].layout == one.layout else None
    return None
