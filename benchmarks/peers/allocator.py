"""Puts glibc's allocator in the same state for every contestant.

By default it gives a freed batch back to the kernel or keeps it, depending on what the process allocated before.
Faulting those pages in again can halve the rate on large batches, the NumPy limit's included, so it would rank by luck.
"""

from __future__ import annotations

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def settle() -> None:
    """Give back what filling left over, so that it is not counted as memory, and keep freed batches from now on."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
