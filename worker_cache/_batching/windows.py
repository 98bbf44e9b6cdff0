"""Lets a transform take a small part of a large sample at the cost of that part.

The record is mapped copy-on-write, so the transform may do anything with it. Afterwards, whatever its result still
refers to is copied out. A record is checksummed whole once, and all the processes of a run share that knowledge.
"""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from worker_cache._codec import arrays, images
from worker_cache._errors import DamageError
from worker_cache._records.disk import record
from worker_cache._records.disk.record import Record
from worker_cache._records.shared_state import SharedState
from worker_cache._records.stores.protocol import Extent, Key
from worker_cache._reflection import origins
from worker_cache._system import files, limits, mappings
from worker_cache._system.files import File

#: Below this, copying a record costs no more than the page faults of mapping it.
LARGE = 2 << 20
_DEEPEST = 6


class _Place(NamedTuple):
    file: File
    extent: Extent
    key: Key
    seed: int


def _slot(marks: memoryview, key: Key) -> int:
    return (key if isinstance(key, int) else int.from_bytes(key[:8], "little")) % len(marks)


def forget_checks(shared: SharedState, keys: Iterable[Key]) -> None:
    """These records may have come from the disk anew."""
    if shared.facts.marks_at:
        marks = shared.marks()
        for key in keys:
            marks[_slot(marks, key)] = 0


class Windows:
    """The large records of one read."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        #: Each mapping, with its first and its last address.
        self._mappings: list[tuple[weakref.ref[Any], int, int]] = []
        #: The records that were taken as checked, and this thread's count of reads from the disk before that.
        self._trusted: list[_Place] = []
        self._faults = 0

    def __bool__(self) -> bool:
        return bool(self._mappings)

    def open(self, file: File, extent: Extent, key: Key, seed: int) -> Record:
        """Raises DamageError and OSError."""
        stat, marks, place = file.stat(), self._shared.marks(), _Place(file, extent, key, seed)
        if sum(extent) > stat.st_size:
            raise DamageError("a record is cut short")
        revision = files.revision(stat)
        mark = xxh3_64_intdigest(ascii((revision, extent, key)).encode(), seed) | 1
        is_checked = revision is not None and marks[_slot(marks, key)] == mark
        if is_checked:
            self._faults = self._faults if self._trusted else limits.major_faults()
            self._trusted.append(place)
        else:
            self._check(place)
            marks[_slot(marks, key)] = mark
        memory = mappings.map_private(file, *extent)
        self._mappings.append((weakref.ref(memory.base), memory.ctypes.data, memory.ctypes.data + len(memory)))
        return record.parse(memory.view(arrays.Borrowed).data, key, None)

    def _check(self, place: _Place) -> None:
        """Through a mapping of its own, which a transform cannot have edited, and whose pages are not kept."""
        place.file.will_need(*place.extent)
        record.parse(mappings.map_private(place.file, *place.extent).data, place.key, place.seed)

    def were_whole(self) -> bool:
        """Pages that had to be read from the disk are not those that were checked, so then it checks again."""
        try:
            for place in self._trusted if self._trusted and limits.major_faults() > self._faults else ():
                self._check(place)
        except (DamageError, OSError):
            forget_checks(self._shared, [place.key for place in self._trusted])
            return False
        return True

    def copied_out(self, value: Any) -> Any:
        """A copy of an array or a tensor that lies in a mapping. Any other value as it is."""
        if isinstance(value, np.ndarray):
            return value.copy(order="K") if self._holds(value.ctypes.data) else value
        is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
        return value.clone() if is_dense and not value.requires_grad and self._holds(value.data_ptr()) else value

    def _holds(self, address: int) -> bool:
        # The address of a mapping that is gone may have been given to something else.
        return any(first <= address <= last and memory() is not None for memory, first, last in self._mappings)

    def close(self, results: list[Any]) -> None:
        """Call this once nothing but the results can refer to a mapping."""
        if any(memory() is not None for memory, _, _ in self._mappings):
            self._copy_inside(results, _DEEPEST, set())
        # A mapping that is still referred to, from where we cannot see, must no longer follow the file.
        for reference, _, _ in self._mappings:
            if (memory := reference()) is not None:
                memory[:: mmap.PAGESIZE] += 0

    def _copy_inside(self, value: Any, depth: int, seen: set[int]) -> None:
        """For objects of any class, such as a `BatchFeature`, which cannot be rebuilt and so are changed in place."""
        if not depth or id(value) in seen or isinstance(value, (type, ModuleType)):
            return
        seen.add(id(value))
        if images.is_image(value) and value.readonly:
            value.im, value.readonly = value.copy().im, 0
        holder: Any = value if isinstance(value, (dict, list, tuple)) else origins.own_dict(value)
        members: list[tuple[Any, Any]] = list(holder.items() if isinstance(holder, Mapping) else enumerate(holder))
        for key, member in members:
            if isinstance(holder, (dict, list)) and (copy := self.copied_out(member)) is not member:
                holder[key] = copy
            else:
                self._copy_inside(member, depth - 1, seen)
