"""Shared, writable mappings that hold no descriptor. Python's own `mmap` keeps one open for each."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker_cache._system.files import File


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype, libc.mmap.argtypes = ctypes.c_long, (address, size, number, number, number, ctypes.c_long)
    libc.munmap.argtypes, libc.madvise.argtypes = (address, size), (address, size, number)
    return libc


class _Mapping:
    def __init__(self, file: File, size: int) -> None:
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fd, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        _libc().madvise(address, size, mmap.MADV_DONTFORK)
        weakref.finalize(self, _unmap, address, size, os.getpid()).atexit = False
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}


def _unmap(address: int, size: int, owner: int) -> None:
    if os.getpid() == owner:
        _libc().munmap(address, size)


def map_shared(file: File, size: int) -> NDArray[np.uint8]:
    """The file's bytes, until the last view is dropped. A forked child does not get them, and must not touch them."""
    return np.asarray(_Mapping(file, size))
