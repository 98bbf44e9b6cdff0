"""The mmap store's two indexes, from a key to the offset and length of its record.

Readers take no lock. They use a mapping only once the file has no holes: reading one on a full tmpfs is SIGBUS.
"""

from __future__ import annotations

import array
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker_cache._records.stores.protocol import NAMED_KEYS, Extent, Key
from worker_cache._system.files import File
from worker_cache._system.mappings import map_for_reading

_SLOT = struct.Struct("<QQ")
_NAMED_SLOT = struct.Struct("<16sQQ")
_SLOTS_IN_A_BUCKET = 16
_BUCKET = _SLOTS_IN_A_BUCKET * _NAMED_SLOT.size
_FIRST_LEVEL = 16
_LEVELS = 24
#: Fewer keys than this are quicker to look for one by one.
_FEW_KEYS = 8
_SCAN = 1 << 16


def _scan(
    file: File, slot: np.dtype[Any], data: File, whole: bool
) -> Iterator[tuple[int, NDArray[Any], NDArray[np.bool_]]]:
    """Blocks of slots: the number of the first, the slots, and which of them point inside (or outside) `data`."""
    end, file_size = 0, file.size()
    while end < file_size and (found := file.next_data(end)) is not None:
        start = found - found % slot.itemsize
        end = start + _SCAN
        block = file.read(start, _SCAN)
        slots = np.frombuffer(block, slot, len(block) // slot.itemsize)
        offset, length = slots["offset"], slots["length"]
        size = data.size()  # after the slots, which are published after their records
        inside = (length <= size) & (offset <= size) & (offset + length <= size)
        yield start // slot.itemsize, slots, (length > 0) & (inside == whole)


class DenseTable:
    """Slot i describes key i. An unwritten slot reads as zeros, which means absent."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._mapped: NDArray[np.uint64] = np.empty((0, 2), np.uint64)

    def slots(self, keys: NDArray[np.int64]) -> NDArray[np.uint64] | None:
        """A row of offset and length for each key. None if that is not safe or they are not all in the table."""
        stat, mapped = self.file.stat(), self._mapped
        slots = stat.st_size // 16
        if stat.st_blocks * 512 < stat.st_size or not slots:
            return None
        try:
            if slots > len(mapped):
                mapped = self._mapped = map_for_reading(self.file, slots * 16).view(np.uint64).reshape(-1, 2)
            return mapped[:slots].take(keys, axis=0)
        except (IndexError, OSError, ValueError):
            return None

    def get_many(self, keys: Sequence[Key]) -> list[Extent | None] | None:
        """The same as `get` for each key, in one step where `slots` allows that."""
        try:
            slots = self.slots(np.frombuffer(array.array("q", keys), np.int64))  # type: ignore[type-var]
        except TypeError:  # a named key
            return None
        if slots is None:
            return None
        return [extent if extent[1] else None for extent in zip(*slots.T.tolist(), strict=True)]

    def get(self, key: int) -> Extent | None:
        raw = self.file.read(key * 16, 16)
        if len(raw) < 16:
            return None
        offset, length = _SLOT.unpack(raw)
        return (offset, length) if length else None

    def set(self, key: int, extent: Extent) -> None:
        self.file.write(key * 16, _SLOT.pack(*extent))

    def keys(self, data: File, *, whole: bool = True) -> NDArray[np.int64]:
        slot = np.dtype([("offset", "<u8"), ("length", "<u8")])
        blocks = [first + np.flatnonzero(inside) for first, _, inside in _scan(self.file, slot, data, whole)]
        return np.concatenate([np.empty(0, np.int64), *blocks])


class NamedTable:
    """A hash table that grows without moving a slot, so that readers need no lock and no count in advance.

    Each level has twice the buckets of the one before. A key goes into its bucket on the first level that has room,
    and slots are never freed.
    """

    def __init__(self, file: File) -> None:
        self.file = file
        #: By bucket and slot: the key's two halves, the offset and the length.
        self._mapped: NDArray[np.uint64] = np.empty((0, _SLOTS_IN_A_BUCKET, 4), np.uint64)
        self._whole_buckets = (0, 0), 0

    def levels(self) -> int:
        """How many have been written to."""
        buckets = -(-self.file.size() // _BUCKET)
        return min(((buckets + _FIRST_LEVEL - 1) // _FIRST_LEVEL).bit_length(), _LEVELS)

    def _find(self, key: bytes, levels: int) -> tuple[int, Extent | None] | None:
        """Where the key's slot is, and its extent. The last levels come first, because they hold most keys."""
        number = int.from_bytes(key[:8], "little")
        for level in range(levels - 1, -1, -1):
            start = _start_of_bucket(number, level)
            bucket = self.file.read(start, _BUCKET)
            place = bucket.find(key)
            if place % _NAMED_SLOT.size == 0 and place + _NAMED_SLOT.size <= len(bucket):
                _, offset, length = _NAMED_SLOT.unpack_from(bucket, place)
                return start + place, (offset, length) if length else None
        return None

    def _free_slot(self, key: bytes) -> int:
        number = int.from_bytes(key[:8], "little")
        for level in range(_LEVELS):
            start = _start_of_bucket(number, level)
            bucket = self.file.read(start, _BUCKET).ljust(_BUCKET, b"\0")
            if not any(bucket[-32:-16]):
                used = -(-len(bucket[:-32].rstrip(b"\0")) // _NAMED_SLOT.size)
                return start + used * _NAMED_SLOT.size
        raise OSError("the key table is full")

    def get(self, key: bytes, levels: int) -> Extent | None:
        found = self._find(key, levels)
        return found and found[1]

    def get_many(self, keys: Sequence[bytes]) -> list[Extent | None]:
        """The same as `get` for each key. Those in the part of the file that can be mapped are found all at once."""
        buckets, levels = self._buckets(), self.levels()
        halves = np.frombuffer(b"".join(keys), np.uint64).reshape(-1, 2)
        extents, places = np.zeros((len(keys), 2), np.uint64), np.arange(len(keys))
        for level in range(levels - 1, -1, -1):
            count = _FIRST_LEVEL << level
            if len(places) < _FEW_KEYS or count - _FIRST_LEVEL >= len(buckets):
                continue
            wanted = halves[places]
            # A bucket beyond the mapping is looked for in the last one, where no key of its own can be.
            numbers = np.minimum(wanted[:, 0] % count + (count - _FIRST_LEVEL), len(buckets) - 1)
            slots = buckets[numbers, (buckets[numbers, :, 0] == wanted[:, :1]).argmax(axis=1)]
            is_found = (slots[:, 0] == wanted[:, 0]) & (slots[:, 1] == wanted[:, 1])
            extents[places[is_found]] = slots[is_found, 2:]
            places = places[~is_found]
        found = zip(keys, *extents.T.tolist(), strict=True)
        return [(offset, length) if length else self.get(key, levels) for key, offset, length in found]

    def _buckets(self) -> NDArray[np.uint64]:
        count, mapped = self._count_of_whole_buckets(), self._mapped
        if count > len(mapped):
            words = map_for_reading(self.file, count * _BUCKET).view(np.uint64)
            mapped = self._mapped = words.reshape(count, _SLOTS_IN_A_BUCKET, 4)
        return mapped[:count]

    def _count_of_whole_buckets(self) -> int:
        """On a tmpfs, looking for a hole takes time for each page. So it is done only if the file has grown."""
        status = self.file.stat()
        edition, count = self._whole_buckets
        if edition != (status.st_size, status.st_blocks):
            count = self.file.size_without_holes() // _BUCKET
            self._whole_buckets = (status.st_size, status.st_blocks), count
        return count

    def set(self, key: bytes, extent: Extent) -> None:
        """The caller holds the write lock."""
        found = self._find(key, self.levels())
        self.file.write(self._free_slot(key) if found is None else found[0], _NAMED_SLOT.pack(key, *extent))

    def keys(self, data: File, *, whole: bool = True) -> NDArray[np.void]:
        slot = np.dtype([("key", NAMED_KEYS), ("offset", "<u8"), ("length", "<u8")])
        blocks = [slots["key"][inside] for _, slots, inside in _scan(self.file, slot, data, whole)]
        return np.concatenate([np.empty(0, NAMED_KEYS), *blocks])


def _start_of_bucket(number: int, level: int) -> int:
    buckets = _FIRST_LEVEL << level
    return (buckets - _FIRST_LEVEL + number % buckets) * _BUCKET
