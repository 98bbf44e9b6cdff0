"""A few reusable slots of shared memory that a worker owns, and the parent copies batches out of.

What the loop keeps is a plain copy, so the parent holds no descriptor for it, and at most one mapping for each slot.
"""

from __future__ import annotations

import pickle
import secrets
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from worker_cache._codec.arrays import Bytes
from worker_cache._errors import LoaderError
from worker_cache._system import memfiles
from worker_cache._system.mappings import map_shared

Extent = tuple[int, int]

#: torch keeps `prefetch_factor` batches of a worker in flight, so more slots than this are rarely of use.
MOST_SLOTS = 8
_ALIGNMENT = 64


class Slot:
    """Byte 0 is the busy flag: the worker sets it when it sends, and the parent clears it when it has copied."""

    def __init__(self) -> None:
        self._file, self.address = memfiles.create(f"batch-{secrets.token_hex(8)}")
        self._memory: Bytes = np.empty(0, np.uint8)
        self._grow(_ALIGNMENT)
        self._used = _ALIGNMENT
        self._handed_out: dict[tuple[int, int], int] = {}

    @property
    def busy(self) -> bool:
        return bool(self._memory[0])

    def _grow(self, size: int) -> None:
        # Views of the old mapping stay good: it shows the same file.
        self._file.allocate(size)
        self._memory = map_shared(self._file, size)

    def reset(self) -> None:
        self._used = _ALIGNMENT
        self._handed_out.clear()

    def take(self, size: int) -> Bytes:
        """Room for `size` bytes of the batch that is being made."""
        start = self._used
        if start + size > len(self._memory):
            # With room to spare, so that ragged batches and batches of many fields seldom have to map it again.
            self._grow(start + size + min((start + size) // 4, max(start // 4, 1 << 20)) + 4096)
        self._used = start + size + -size % _ALIGNMENT
        room = self._memory[start : start + size]
        self._handed_out[room.ctypes.data, size] = start
        return room

    def place(self, data: memoryview) -> Extent:
        """Where `data` is in the slot. It is copied there unless it was made there."""
        array = np.frombuffer(data, np.uint8)
        start = self._handed_out.get((array.ctypes.data, len(array)))
        if start is None:
            start = self._used
            self.take(len(array))[:] = array
        return start, len(array)

    def seal(self) -> None:
        self._memory[0] = 1


class Arena:
    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._usable = memfiles.reachable_from_parent()

    def free_slot(self) -> Slot | None:
        """An empty slot, or None if the batch has to travel by value. This never waits."""
        slot = next((slot for slot in self._slots if not slot.busy), None)
        if slot is None and self._usable and len(self._slots) < MOST_SLOTS:
            try:
                self._slots.append(slot := Slot())
            except OSError:
                return None
        if slot is not None:
            slot.reset()
        return slot


def receive_by_value(stream: bytes, buffers: list[bytearray]) -> Any:
    return pickle.loads(stream, buffers=buffers)


class Inbox:
    """Keeps the slots of some workers mapped, which halves the cost of the copy, until it is dropped."""

    def __init__(self, workers: Iterable[int]) -> None:
        self.slots: dict[memfiles.Address, Bytes] = {}
        _inboxes.update(dict.fromkeys(workers, self))


_inboxes: weakref.WeakValueDictionary[int, Inbox] = weakref.WeakValueDictionary()


def receive(address: memfiles.Address, extents: list[Extent]) -> Any:
    """Copy a batch out of a worker's slot, and free the slot. The first extent is the pickle."""
    inbox = _inboxes.get(address.pid)
    slots = {} if inbox is None else inbox.slots
    memory = slots.get(address)
    if memory is None or len(memory) < max(map(sum, extents)):
        try:
            file = address.open()
            memory = slots[address] = map_shared(file, file.size())
        except OSError as error:
            raise LoaderError(f"cannot open a batch of DataLoader worker {address.pid}: {error}") from error
    parts = [memory[start : start + size].copy() for start, size in extents]
    memory[0] = 0
    return pickle.loads(parts[0].data, buffers=parts[1:])
