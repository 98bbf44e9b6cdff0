"""Reads a whole batch from a trusted cache, already collated, without making its samples one by one."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from worker_cache._cache import record
from worker_cache._cache.bulk import Positions, read_alike, require_stamps
from worker_cache._cache.cache import Cache
from worker_cache._cache.folder import Folder
from worker_cache._cache.record import FOOTER, Record
from worker_cache._cache.source import Source
from worker_cache._codec import columns
from worker_cache._codec.compare import difference
from worker_cache._codec.decode import decode
from worker_cache._errors import CacheError, DamageError
from worker_cache._store.mmap_store import MmapStore
from worker_cache._store.protocol import Key
from worker_cache._system import limits

_MOST_LAYOUTS = 256


class _Checked:
    """Where the records are that this process has checksummed. They all have one layout and no compression."""

    def __init__(self, length: int) -> None:
        #: For each index, the offsets of its body and its footer. The second is 0 until it has been checked.
        self.extents = np.zeros((length, 2), np.int64)
        self.first: Record | None = None
        self.usable = True
        #: Whether reads are reaching the disk.
        self.cold = True
        self.batches = 0


_checked: weakref.WeakKeyDictionary[Folder, _Checked] = weakref.WeakKeyDictionary()


class Gather:
    """Safe to call from several threads."""

    def __init__(self, cache: Cache, source: Source, *, as_worker: bool) -> None:
        self._cache, self._source, self._as_worker = cache, source, as_worker
        self._collators: dict[bytes, columns.Collator | None] = {}
        self._alike = True

    def _table(self, folder: Folder) -> _Checked:
        # Kept for as long as the folder is open, and shared by all loaders over it.
        return _checked.get(folder) or _checked.setdefault(folder, _Checked(self._cache.site.manifest.length or 0))

    def dense(self, folder: Folder, indices: Positions) -> Any:
        """The batch, or None unless every sample is stored, whole, up to date and of one layout."""
        store = folder.store
        if isinstance(store, MmapStore) and (table := self._table(folder)).usable:
            table.batches += 1
            before = limits.blocks_read() if table.cold or table.batches % 4 == 0 else None
            try:
                batch = self._from_map(store, table, indices, folder.seed)
            except (CacheError, OSError, IndexError, ValueError):  # the last two: outside a file that was cut
                table.extents[indices, 1] = 0
                batch = None
            if before is not None:
                table.cold = limits.blocks_read() > before
            if batch is not None:
                return batch
        elif not isinstance(store, MmapStore) and self._alike:
            found = read_alike(self._cache, self._source, folder, indices)
            if found is not None:
                collate = self._collator(found[0])
                return collate and collate(found[1])
        keys = indices.tolist()
        batch = self.any(folder, keys, keys)
        self._alike = batch is None  # a batch that only `any` can read is compressed
        return batch

    def any(self, folder: Folder, keys: Sequence[Key], arguments: Sequence[Any]) -> Any:
        """The same for any keys and store, at the price of one more copy."""
        records = self._cache.records(self._source, folder, keys, arguments)
        first = records[0]
        whole = [each for each in records if each is not None and first is not None and each.layout == first.layout]
        collate = self._collator(whole[0]) if len(whole) == len(records) else None
        return collate and collate(columns.SeparateBodies([each.body() for each in whole]))

    def _from_map(self, store: MmapStore, table: _Checked, indices: Positions, seed: int) -> Any:
        extents = table.extents.take(indices, axis=0)
        starts, footers = extents[:, 0], extents[:, 1]
        if table.cold:
            known = extents[footers > 0].tolist()
            store.will_need((start, footer + FOOTER.size - start) for start, footer in known)
        if not footers.all():
            if not self._check(store, table, indices[footers == 0], seed):
                return None
            extents = table.extents.take(indices, axis=0)
            starts, footers = extents[:, 0], extents[:, 1]
        data = store.mapped()
        collate = None if table.first is None else self._collator(table.first)
        batch = collate(columns.MappedBodies(data, starts)) if collate else None
        # A file that was cut may have grown again since. If a footer is still in its place, so is all before it.
        if columns.MappedBodies(data, footers).column(0, 8).tobytes() != indices.tobytes():
            raise DamageError("a record has moved")
        require_stamps(self._source, data, footers, indices)
        return batch

    @staticmethod
    def _check(store: MmapStore, table: _Checked, indices: Positions, seed: int) -> bool:
        """Checksum the records of these indices, and note where they are."""
        block = store.mapped_block(indices)
        if block is None:
            return False
        if table.cold:
            store.will_need(store.locate(indices.tolist()))
        found = record.parse_alike(block, indices, seed)
        if found is not None and table.first is None:
            table.first = found._replace(stored=memoryview(bytes(found.stored)))
        if found is None or table.first is None or found.layout != table.first.layout:
            table.usable = False
            return False
        # The footer last: another thread takes it for the sign that the start is there.
        table.extents[indices, 0] = block.starts
        table.extents[indices, 1] = block.starts + block.lengths - FOOTER.size
        return True

    def _collator(self, example: Record) -> columns.Collator | None:
        if example.layout in self._collators:
            return self._collators[example.layout]
        collate = columns.collator(example.layout, as_worker=self._as_worker)
        if collate is not None:
            # Hold it against the real thing once: torch has rules of its own, and users can add to them.
            body = memoryview(bytearray(example.body()))
            try:
                expected = default_collate([decode(example.layout, body)] * 2)
                if difference(collate(columns.SeparateBodies([body] * 2)), expected) is not None:
                    collate = None
            except Exception:
                collate = None
        if len(self._collators) >= _MOST_LAYOUTS:
            self._collators.clear()
        self._collators[example.layout] = collate
        return collate
