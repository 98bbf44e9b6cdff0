"""Mappings that hold no descriptor. Python's own `mmap` keeps one open for each."""

from __future__ import annotations

import functools
import mmap
import types

import numpy as np
from numpy.typing import NDArray

from worker_cache._system import libc
from worker_cache._system.files import File
from worker_cache._system.finalizers import Finalized
from worker_cache._system.forks import ForkAware

_PUNCH_HOLE, _MAP_FIXED = 3, 0x10


class _Mapping(Finalized):
    """Owns mapped memory, which NumPy keeps alive for as long as an array views it."""

    def __init__(self, address: int, size: int, *, read_only: bool = False) -> None:
        super().__init__(functools.partial(libc.function("munmap"), address, size))
        self.__array_interface__ = {"data": (address, read_only), "shape": (size,), "typestr": "|u1"}


class _UninheritedMapping(_Mapping, ForkAware):
    def __init__(self, address: int, size: int) -> None:
        _Mapping.__init__(self, address, size)
        ForkAware.__init__(self)

    def after_fork(self) -> None:
        self.finalize = int  # the child may put something else at this address


def map_shared(file: File, size: int, *, writable: bool = True) -> NDArray[np.uint8]:
    """The file's bytes, until the last view is dropped. A forked child does not get them, and must not touch them."""
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address = libc.call("mmap", None, size, access, mmap.MAP_SHARED | mmap.MAP_POPULATE, file.fd, 0)
    mapping = _UninheritedMapping(address, size)
    libc.call("madvise", address, size, mmap.MADV_DONTFORK)
    return np.asarray(mapping)


def make_private(file: File, memory: NDArray[np.uint8]) -> None:
    """Put a copy-on-write mapping of the same file in the place of one from `map_shared`, in one step."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    libc.call("mmap", memory.ctypes.data, len(memory), access, flags, file.fd, 0)


def map_inherited(file: File, offset: int, size: int) -> NDArray[np.uint8]:
    """A range of the file that forked children share too. A page takes memory only once it is touched."""
    address = libc.call("mmap", None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file.fd, offset)
    return np.asarray(_Mapping(address, size))


def map_for_reading(file: File, size: int) -> NDArray[np.uint8]:
    address = libc.call("mmap", None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fd, 0)
    mapping = _Mapping(address, size, read_only=True)
    # Otherwise each fault on a cold file also reads its neighbours, which a shuffled epoch does not want.
    libc.call("madvise", address, size, mmap.MADV_RANDOM)
    return np.asarray(mapping)


def map_private(file: File, offset: int, size: int) -> NDArray[np.uint8]:
    """A range of the file that can be written to. A page is copied when it is, and the file stays as it was."""
    skipped = offset % mmap.PAGESIZE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.call("mmap", None, skipped + size, access, mmap.MAP_PRIVATE, file.fd, offset - skipped)
    return np.asarray(_Mapping(address, skipped + size))[skipped:]


def free_range(file: File, offset: int, size: int) -> None:
    """Give the memory of a range of a memory file back. It then reads as zeros."""
    libc.call("fallocate", file.fd, _PUNCH_HOLE, offset, size)


def span_of(parts: list[NDArray[np.uint8]]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """A read-only array that spans these parts and keeps them alive, and where each starts. Never read its gaps."""
    if not parts:
        return np.empty(0, np.uint8), np.empty(0, np.int64)
    addresses = [part.ctypes.data for part in parts]
    start = min(addresses)
    size = max(address + len(part) for address, part in zip(addresses, parts, strict=True)) - start
    interface = {"data": (start, True), "shape": (size,), "typestr": "|u1"}
    span = np.asarray(types.SimpleNamespace(__array_interface__=interface, parts=parts))
    return span, np.array(addresses, np.int64) - start
