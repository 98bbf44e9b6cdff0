"""Keeps glibc's allocator from giving each batch's memory back to the kernel."""

import ctypes
import functools
import os

import numpy as np

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Let a worker reuse one batch's memory for the next.

    By default glibc hands it back to the kernel, and faulting it in again costs more than most transforms do.
    """
    tuned = any(name in os.environ for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"))
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None and not tuned:
        mallopt(_TRIM_THRESHOLD, 512 << 20)
        # Older releases of glibc refuse the second of these.
        for size in (32 << 20, 256 << 20):
            mallopt(_MMAP_THRESHOLD, size)


@functools.cache
def expect_large_blocks() -> None:
    """The mild form, for the user's own process: it changes no setting.

    glibc keeps up to twice the largest block that it has seen freed, to a limit of 64 MiB, so show it one.
    """
    np.empty(31 << 20, np.uint8)
