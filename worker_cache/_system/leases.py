"""A claim on a file that ends with its holder, and costs no descriptor."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from worker_cache._system import libc
from worker_cache._system.forks import registry_lock
from worker_cache._system.locks import BRIEFLY, poll

if sys.platform != "win32":
    import fcntl


def _try(fd: int, kind: int) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


class Claim:
    """It lasts until `give_up`, or the end of this process. A forked child has no part in it."""

    def __init__(self, path: Path) -> None:
        # A lock belongs to an opening of the file, and a mapping keeps that alive after the descriptor is closed.
        with registry_lock, _opened(path, create=True) as fd:
            poll(lambda: _try(fd, fcntl.LOCK_SH) is not False, BRIEFLY)
            self._address = libc.call("mmap", None, mmap.PAGESIZE, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
            libc.call("madvise", self._address, mmap.PAGESIZE, mmap.MADV_DONTFORK)

    def give_up(self) -> None:
        """Call this once, in the process that made the claim."""
        libc.call("munmap", self._address, mmap.PAGESIZE)


@contextlib.contextmanager
def _opened(path: Path, *, create: bool) -> Iterator[int]:
    # Not a `File`, which is no longer closed once the interpreter has begun to exit.
    fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0), 0o600)
    try:
        yield fd
    finally:
        os.close(fd)


def is_claimed(path: Path) -> bool | None:
    """None if that cannot be known."""
    try:
        with registry_lock, _opened(path, create=False) as fd:
            is_free = _try(fd, fcntl.LOCK_EX)
    except OSError as error:
        return False if error.errno in (errno.ENOENT, errno.ENOTDIR) else None
    return None if is_free is None else not is_free
