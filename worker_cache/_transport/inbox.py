"""The trainer's side of the arena: it takes batches out of the workers' slots.

Copying a batch of images out would cost a third as much as making it. So a few large batches at a time stay in their
slots, which are freed when the loop drops them. All others are copied, so the loop may keep any number.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np

from worker_cache._codec.arrays import Bytes
from worker_cache._errors import LoaderError
from worker_cache._system import mappings, memfiles
from worker_cache._system.buffers import BufferPool
from worker_cache._system.files import File
from worker_cache._system.finalizers import Finalized, WeakSet, WeakValues
from worker_cache._system.forks import ForkAware
from worker_cache._transport.arena import FREE, GIVEN_UP, Extent

#: So many batches at a time may stay in their slots, over all the loaders of this process.
MOST_KEPT_SLOTS = 4
#: A smaller field is always copied, so that a label which the loop keeps does not hold the images.
_LARGE_FIELD = 1 << 20
_MOST_IDLE_BUFFERS = 4


class _KeptSlot(Finalized):
    """Owns the memory of a batch that stays in its slot. Every tensor of that batch keeps it alive."""

    def __init__(self, file: File, memory: Bytes) -> None:
        super().__init__(functools.partial(memory.__setitem__, 0, FREE))
        self.__array_interface__ = memory.__array_interface__
        self._file: File | None = file
        self.memory = memory

    def make_private(self) -> None:
        """Turn it into ordinary memory, with no copy. Its worker never writes to the slot again."""
        if self._file is not None:
            self.finalize = int  # there is nothing left to do
            self.memory[0] = GIVEN_UP
            mappings.make_private(self._file, self.memory)
            self._file = None


class _KeptSlots(ForkAware):
    def __init__(self) -> None:
        self._slots: WeakSet[_KeptSlot] = WeakSet()
        super().__init__()

    def keep(self, address: memfiles.Address, memory: Bytes) -> Bytes | None:
        """The slot's memory, which stays busy while anything refers to it. None if the batch has to be copied."""
        with self.mutex, contextlib.suppress(OSError):  # the worker has ended, or there is no descriptor to spare
            if len(self._slots.values()) < MOST_KEPT_SLOTS:
                self._slots.add(slot := _KeptSlot(address.open(), memory))
                return np.asarray(slot)
        return None

    def make_private(self, memories: Iterable[Bytes] | None = None) -> None:
        """Those that have these mappings, or all."""
        with self.mutex:
            ids = None if memories is None else set(map(id, memories))
            for slot in self._slots.values():
                if ids is None or id(slot.memory) in ids:
                    slot.make_private()

    def before_fork(self) -> None:
        # Otherwise parent and child would see each other's edits, and the child would see the worker's next batch.
        self.make_private()


_kept_slots = functools.cache(_KeptSlots)


class Inbox:
    """What the parent keeps for the workers of one loader, by their process ids, until it is dropped."""

    def __init__(self, workers: Iterable[int]) -> None:
        #: The workers from which no batch has come yet.
        self.awaited = set(workers)
        #: Slots stay mapped, because mapping one costs as much as copying it.
        self._slots: dict[memfiles.Address, Bytes] = {}
        self._buffers = BufferPool(_MOST_IDLE_BUFFERS)
        for worker in self.awaited:
            _inboxes[worker] = self

    def close(self) -> None:
        """The workers have ended, so the batches that the loop still has need no descriptor any more."""
        _kept_slots().make_private(list(self._slots.values()))

    def take(self, address: memfiles.Address, extents: list[Extent]) -> list[Bytes]:
        """The bytes at each extent of a slot. Raises OSError."""
        memory = self._mapping(address, max(map(sum, extents)))
        has_large_field = any(size >= _LARGE_FIELD for _, size in extents[1:])
        kept = _kept_slots().keep(address, memory) if has_large_field else None
        parts = [
            self._copy(memory[start : start + size])
            if kept is None or size < _LARGE_FIELD
            else kept[start : start + size]
            for start, size in extents
        ]
        if kept is None:
            memory[0] = FREE
        return parts

    def _mapping(self, address: memfiles.Address, size: int) -> Bytes:
        memory = self._slots.get(address)
        if memory is None or len(memory) < size:
            self._slots = {each: held for each, held in self._slots.items() if held[0] != GIVEN_UP}
            file = address.open()
            memory = self._slots[address] = mappings.map_shared(file, file.size())
        return memory

    def _copy(self, part: Bytes) -> Bytes:
        copy = self._buffers.take(len(part))
        copy[:] = part
        return copy


_inboxes: WeakValues[int, Inbox] = WeakValues()


def _note_arrival(worker: int) -> Inbox:
    """A worker of another framework's loader has no inbox, and gets one that lasts for this batch."""
    inbox = _inboxes.get(worker) or Inbox([worker])
    inbox.awaited.discard(worker)
    return inbox


def receive_by_value(worker: int, stream: bytes, buffers: list[bytearray]) -> Any:
    _note_arrival(worker)
    return pickle.loads(stream, buffers=buffers)


def receive(worker: int, address: memfiles.Address, extents: list[Extent]) -> Any:
    """The batch in a worker's slot. The first extent is the pickle."""
    try:
        stream, *buffers = _note_arrival(worker).take(address, extents)
    except OSError as error:
        raise LoaderError(f"cannot open a batch of DataLoader worker {worker}: {error}") from error
    return pickle.loads(stream.data, buffers=buffers)
