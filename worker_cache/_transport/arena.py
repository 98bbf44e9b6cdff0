"""A few reusable slots of shared memory that a worker owns, and makes its batches in."""

from __future__ import annotations

import secrets

import numpy as np

from worker_cache._codec.arrays import Bytes
from worker_cache._system import memfiles
from worker_cache._system.mappings import map_shared

Extent = tuple[int, int]

#: torch keeps `prefetch_factor` batches of a worker in flight, and the loop a few more. More slots are rarely of use.
MOST_SLOTS = 8
_ALIGNMENT = 64
#: The states of a slot. One is given up when the trainer keeps its memory for good.
FREE, BUSY, GIVEN_UP = range(3)


class Slot:
    """Byte 0 is its state: the worker sets BUSY when it sends a batch, and the parent answers with another."""

    def __init__(self) -> None:
        self._file, self.address = memfiles.create(f"batch-{secrets.token_hex(8)}")
        self._memory: Bytes = np.empty(0, np.uint8)
        self._grow(_ALIGNMENT)
        self._used = _ALIGNMENT
        self._handed_out: dict[tuple[int, int], int] = {}

    @property
    def state(self) -> int:
        return int(self._memory[0])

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
        self._memory[0] = BUSY


class Arena:
    def __init__(self) -> None:
        self._slots: list[Slot] = []
        self._usable = memfiles.reachable_from_parent()

    def free_slot(self) -> Slot | None:
        """An empty slot, or None if the batch has to travel by value. This never waits."""
        self._slots = [slot for slot in self._slots if slot.state != GIVEN_UP]
        slot = next((slot for slot in self._slots if slot.state == FREE), None)
        if slot is None and self._usable and len(self._slots) < MOST_SLOTS:
            try:
                self._slots.append(slot := Slot())
            except OSError:
                return None
        if slot is not None:
            slot.reset()
        return slot
