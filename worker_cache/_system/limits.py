"""Limits on open files, and counters of what a process uses."""

from __future__ import annotations

import os
import sys

if sys.platform != "win32":
    import resource


def file_limits(pid: int = 0) -> tuple[int, int]:
    """The soft and hard limit on open files of a process; 0 is this one."""
    return resource.prlimit(pid, resource.RLIMIT_NOFILE)


def raise_file_limit(soft: int) -> None:
    """Raise this process's soft limit toward `soft`, as far as the hard limit allows."""
    current, hard = file_limits()
    if current < min(soft, hard):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, hard), hard))


def open_files(pid: int = 0) -> int:
    folder = f"/proc/{pid or 'self'}/fd"
    # Since Linux 6.2 the folder's size is the count, which spares listing it.
    return os.stat(folder).st_size or len(os.listdir(folder))


def blocks_read() -> int:
    """Blocks that this thread has had to fetch from a disk. It stands still while the page cache serves all reads."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
