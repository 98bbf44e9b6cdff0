"""Gives a forked child its own offset in files that are open for reading.

A fork shares each open file's offset between parent and children. When two of them seek and read at once, each gets
the other's bytes, with no error.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Iterable
from typing import NamedTuple

from worker_cache._system.finalizers import WeakSet
from worker_cache._system.forks import ForkAware, registry_lock

if sys.platform != "win32":
    import fcntl


class Offset(NamedTuple):
    fd: int
    flags: int
    position: int

    def separate(self) -> bool:
        """In the child, put a new opening of the same file in the descriptor's place. False if that fails."""
        try:
            own = os.open(f"/proc/self/fd/{self.fd}", self.flags & ~os.O_NOFOLLOW & ~os.O_TMPFILE)
        except OSError:
            return False
        os.lseek(own, self.position, os.SEEK_SET)
        os.dup2(own, self.fd, inheritable=os.get_inheritable(self.fd))
        os.close(own)
        return True


def offsets_of(descriptors: Iterable[int], access: int) -> list[Offset]:
    """For the regular files among these that were opened with this access mode. Call it before the fork."""
    found = []
    for fd in descriptors:
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if fd > 2 and flags & os.O_ACCMODE == access and stat.S_ISREG(os.fstat(fd).st_mode):
                found.append(Offset(fd, flags, os.lseek(fd, 0, os.SEEK_CUR)))
    return found


def inodes_of(descriptors: Iterable[int], *, only_pipes: bool = False) -> set[tuple[int, int]]:
    """What is behind these descriptors. Pipes and sockets have no offset: what one process reads, the others lose."""
    found = set()
    for fd in descriptors:
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if fd > 2 and (not only_pipes or stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)):
                found.add((status.st_dev, status.st_ino))
    return found


class SeparateOffsets(ForkAware):
    """While this lives, it acts on every read-only file of the process, including those that native code opened."""

    def __init__(self) -> None:
        self._offsets: list[Offset] = []
        super().__init__()

    def before_fork(self) -> None:
        self._offsets = []
        with contextlib.suppress(OSError):
            self._offsets = offsets_of(map(int, os.listdir("/proc/self/fd")), os.O_RDONLY)

    def after_fork(self) -> None:
        for offset in self._offsets:
            offset.separate()


_active: WeakSet[SeparateOffsets] = WeakSet()


def separate_offsets() -> SeparateOffsets:
    """Keep the result for as long as forked children may read what is open here."""
    with registry_lock:
        guard = next(iter(_active.values()), None) or SeparateOffsets()
        _active.add(guard)
        return guard
