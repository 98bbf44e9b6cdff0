"""Reuses the memory of batches that the trainer has dropped, because fresh pages cost as much as filling them."""

from __future__ import annotations

import collections
import functools

import numpy as np
from numpy.typing import NDArray

from worker_cache._system.finalizers import Finalized

#: The allocator reuses smaller blocks by itself.
_SMALLEST = 1 << 20
_ALIGNMENT = 64


class _Lease(Finalized):
    """The owner of an array's memory, as NumPy sees it. Every view and tensor of that array keeps it alive."""

    def __init__(self, block: NDArray[np.uint8], size: int, idle: collections.deque[NDArray[np.uint8]]) -> None:
        super().__init__(functools.partial(idle.append, block))
        start = block.ctypes.data + -block.ctypes.data % _ALIGNMENT
        self.__array_interface__ = {"data": (start, False), "shape": (size,), "typestr": "|u1", "version": 3}


class BufferPool(Finalized):
    """A block is used again only when nothing refers to it any more. Any thread may take one, or drop one."""

    def __init__(self, most_idle: int) -> None:
        self._idle: collections.deque[NDArray[np.uint8]] = collections.deque(maxlen=most_idle)
        super().__init__(self._idle.clear)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size < _SMALLEST:
            return np.empty(size, np.uint8)
        block = self._idle_block(size + _ALIGNMENT)
        return np.asarray(_Lease(block, size, self._idle))

    def _idle_block(self, size: int) -> NDArray[np.uint8]:
        for _ in range(len(self._idle)):
            try:
                block = self._idle.pop()
            except IndexError:
                break
            # A kept batch should not hold much more than its own size.
            if size <= len(block) < 2 * size:
                return block
            self._idle.appendleft(block)
        return np.empty(size, np.uint8)
