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
from worker_cache._system.buffers import BufferPool
from worker_cache._system.mappings import map_shared

Extent = tuple[int, int]

#: torch keeps `prefetch_factor` batches of a worker in flight, so more slots than this are rarely of use.
MOST_SLOTS = 8
_ALIGNMENT = 64
_MOST_IDLE_BUFFERS = 4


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

    def take_or_allocate(self, size: int) -> Bytes:
        """If the slot cannot grow, this is ordinary memory, and the batch travels by value."""
        try:
            return self.take(size)
        except OSError:
            return np.empty(size, np.uint8)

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


class Inbox:
    """What the parent keeps for the workers of one loader, by their process ids, until it is dropped."""

    def __init__(self, workers: Iterable[int]) -> None:
        #: Slots stay mapped, which halves the cost of the copy.
        self.slots: dict[memfiles.Address, Bytes] = {}
        self.memory = BufferPool(_MOST_IDLE_BUFFERS)
        #: The workers from which no batch has come yet.
        self.awaited = set(workers)
        _inboxes.update(dict.fromkeys(self.awaited, self))


_inboxes: weakref.WeakValueDictionary[int, Inbox] = weakref.WeakValueDictionary()


def _note_arrival(worker: int) -> Inbox:
    """A worker of another framework's loader has no inbox, and gets one that lasts for this batch."""
    inbox = _inboxes.get(worker) or Inbox([worker])
    inbox.awaited.discard(worker)
    return inbox


def receive_by_value(worker: int, stream: bytes, buffers: list[bytearray]) -> Any:
    _note_arrival(worker)
    return pickle.loads(stream, buffers=buffers)


def receive(worker: int, address: memfiles.Address, extents: list[Extent]) -> Any:
    """Copy a batch out of a worker's slot, and free the slot. The first extent is the pickle."""
    inbox = _note_arrival(worker)
    memory = inbox.slots.get(address)
    if memory is None or len(memory) < max(map(sum, extents)):
        try:
            file = address.open()
            memory = inbox.slots[address] = map_shared(file, file.size())
        except OSError as error:
            raise LoaderError(f"cannot open a batch of DataLoader worker {worker}: {error}") from error
    parts = [inbox.memory.take(size) for _, size in extents]
    for part, (start, size) in zip(parts, extents, strict=True):
        part[:] = memory[start : start + size]
    memory[0] = 0
    return pickle.loads(parts[0].data, buffers=parts[1:])
