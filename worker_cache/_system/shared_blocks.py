"""Small blocks of memory that a process shares with its workers.

They lie in anonymous memory files, so they need no disk and cannot be left behind. A file holds a thousand blocks, so
a block costs no descriptor of its own. Each block has two counters, a few locks, a value of any size and a
large table, which takes memory only where it is used.
"""

from __future__ import annotations

import contextlib
import enum
import mmap
import os
import secrets
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker_cache._system import memfiles
from worker_cache._system.files import File
from worker_cache._system.forks import ForkAware, registry_lock
from worker_cache._system.locks import BRIEFLY, Hold, Locks
from worker_cache._system.mappings import free_range, map_inherited

_PREFIX = "shared-"
_BLOCKS_IN_A_POOL = 1024
_BLOCK_SIZE = 64 << 10

# A block starts with these 64-bit words. The label is 0 once its owner has dropped the block.
_LABEL, _VERSION = 0, 1
#: The value is written to two buffers in turn, so a writer that is killed leaves the last value whole.
#: Each has three words: the value's size, and the offset and capacity of its extent if it has outgrown the block.
_BUFFERS = 2
#: The offset of the table in the file, once it has one.
_TABLE, _TABLE_SIZE = 8, 4 << 30
_COUNTERS, _PROCESSES = 10, 507
_HEADER_SIZE = 8 * (_COUNTERS + 2 * _PROCESSES)
_BUFFER_SIZE = (_BLOCK_SIZE - _HEADER_SIZE) // 2

_EDIT_LOCK, _FIRST_PROCESS_LOCK, _FIRST_BLOCK_LOCK = 1, 16, 1024

_pools: weakref.WeakValueDictionary[str, _Pool] = weakref.WeakValueDictionary()


class Area(enum.IntEnum):
    """Where each part of a block's table starts."""

    CHECKED_RECORDS = 0
    COMPARED_FILES = 3 << 30
    FIGURES = _TABLE_SIZE - (32 << 20)


class BlockAddress(NamedTuple):
    pool: memfiles.Address
    number: int


class _Pool(ForkAware):
    """One memory file. A process opens it only once, because closing any descriptor would drop its locks."""

    def __init__(self, file: File, address: memfiles.Address, owner: int | None) -> None:
        super().__init__()
        self.file, self.address, self.owner = file, address, owner
        self.locks = Locks(file)
        self.blocks_used = 0
        self._place: tuple[int, Hold] | None = None
        _pools[address.name] = self

    @classmethod
    def with_room(cls) -> _Pool:
        for pool in list(_pools.values()):
            if pool.owner == os.getpid() and pool.blocks_used < _BLOCKS_IN_A_POOL:
                return pool
        return cls(*memfiles.create(_PREFIX + secrets.token_hex(8)), owner=os.getpid())

    @classmethod
    def at(cls, address: memfiles.Address) -> _Pool:
        return _pools.get(address.name) or cls(address.open(), address, owner=None)

    def after_fork(self) -> None:
        self._place = None

    def own_counters(self) -> int:
        """The word at which this process counts. Only one live process has it, and a later one adds to its sums."""
        if self._place is None:
            for place in range(_PROCESSES):
                hold = self.locks.keeping(_FIRST_PROCESS_LOCK + place)
                if hold.held:
                    break
            self._place = (_COUNTERS + 2 * place, hold)
        return self._place[0]


class SharedBlock:
    def __init__(self, pool: _Pool, number: int, memory: memoryview) -> None:
        self.address = BlockAddress(pool.address, number)
        self._pool, self._memory = pool, memory
        self._words = memory[:_HEADER_SIZE].cast("q")

    @classmethod
    def create(cls, label: int) -> SharedBlock:
        """A new block. Workers can find it by `label`, which is a positive number."""
        with registry_lock:
            pool = _Pool.with_room()
            number = pool.blocks_used
            pool.blocks_used += 1
        try:
            with pool.locks.holding(_EDIT_LOCK):
                pool.file.extend((number + 1) * _BLOCK_SIZE)
            memory = map_inherited(pool.file, number * _BLOCK_SIZE, _BLOCK_SIZE).data
        except OSError:
            # Under a limit on file sizes, only forked workers share the block. Spawned ones do not find it.
            memory = memoryview(mmap.mmap(-1, _BLOCK_SIZE))
        block = cls(pool, number, memory)
        block._words[_LABEL] = label
        weakref.finalize(block, _retire, block._words, pool.file, os.getpid()).atexit = False
        return block

    @classmethod
    def join(cls, address: BlockAddress) -> SharedBlock | None:
        """The block at `address`, or None if its owner has dropped it or has exited."""
        with registry_lock, contextlib.suppress(OSError):
            pool = _Pool.at(address.pool)
            if _label_of(pool, address.number):
                memory = map_inherited(pool.file, address.number * _BLOCK_SIZE, _BLOCK_SIZE).data
                return cls(pool, address.number, memory)
        return None

    @classmethod
    def find_in_ancestors(cls, label: int) -> SharedBlock | None:
        """The newest block with this label in the nearest process that forked or spawned this one."""
        for address in memfiles.in_ancestors(_PREFIX):
            with registry_lock, contextlib.suppress(OSError):
                pool = _Pool.at(address)
                for number in reversed(range(min(pool.file.size() // _BLOCK_SIZE, _BLOCKS_IN_A_POOL))):
                    if _label_of(pool, number) == label:
                        return cls.join(BlockAddress(address, number))
        return None

    def count(self, first: int, second: int) -> None:
        with self._pool.mutex:
            word = self._pool.own_counters()
            self._words[word] += first
            self._words[word + 1] += second

    def counts(self) -> tuple[int, int]:
        return sum(self._words[_COUNTERS::2]), sum(self._words[_COUNTERS + 1 :: 2])

    def holding(self, patience: float) -> Hold:
        """The block's own lock, for its users to define."""
        return self._pool.locks.holding(_FIRST_BLOCK_LOCK + self.address.number, patience)

    def editing(self) -> Hold:
        """The lock to hold from reading the value to writing a new one."""
        return self._pool.locks.holding(_EDIT_LOCK, BRIEFLY)

    @property
    def version(self) -> int:
        """The number of writes so far."""
        return self._words[_VERSION]

    def read(self) -> tuple[int, bytes]:
        """The version and the value. It takes no lock."""
        while True:
            version = self.version
            word, start = _buffer(version)
            size, offset, _ = self._words[word : word + 3]
            value = self._pool.file.read(offset, size) if offset else bytes(self._memory[start : start + size])
            if version == self.version:
                return version, value

    def _reserve(self, size: int) -> int:
        """The offset of more room, which holds zeros. The caller holds `editing()`."""
        file = self._pool.file
        offset = max(file.size() + -file.size() % _BLOCK_SIZE, _BLOCKS_IN_A_POOL * _BLOCK_SIZE)
        file.extend(offset + size)
        return offset

    def area(self, area: Area, size: int) -> NDArray[np.uint8]:
        """A part of the table, which any process may write to. Failing that, zeros of this process's own."""
        with contextlib.suppress(OSError):  # there is a limit on file sizes
            if not self._words[_TABLE]:
                with self.editing():
                    self._words[_TABLE] = self._words[_TABLE] or self._reserve(_TABLE_SIZE)
            return map_inherited(self._pool.file, self._words[_TABLE] + area, size)
        return np.zeros(size, np.uint8)

    def write(self, value: bytes) -> None:
        """Replace the value. The caller holds `editing()`."""
        file, version = self._pool.file, self.version + 1
        word, start = _buffer(version)
        _, offset, capacity = self._words[word : word + 3]
        if len(value) > max(capacity, _BUFFER_SIZE):
            offset = self._reserve(2 * len(value))
            self._words[word + 1] = offset
            self._words[word + 2] = 2 * len(value)
        if offset:
            file.write(offset, value)
        else:
            self._memory[start : start + len(value)] = value
        self._words[word] = len(value)
        self._words[_VERSION] = version


def _buffer(version: int) -> tuple[int, int]:
    """For the buffer that holds this version: its first word in the header, and its first byte in the block."""
    turn = version % 2
    return _BUFFERS + 3 * turn, _HEADER_SIZE + turn * _BUFFER_SIZE


def _label_of(pool: _Pool, number: int) -> int:
    return int.from_bytes(pool.file.read(number * _BLOCK_SIZE + 8 * _LABEL, 8), "little")


def _retire(words: memoryview, file: File, owner: int) -> None:
    if os.getpid() == owner:
        words[_LABEL] = 0
        if words[_TABLE]:
            with contextlib.suppress(OSError):
                free_range(file, words[_TABLE], _TABLE_SIZE)
