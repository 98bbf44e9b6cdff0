"""A claim on a file that ends with its holder, and costs no descriptor."""

from __future__ import annotations

import errno
import mmap
import sys
from pathlib import Path

from worker_cache._system import mappings
from worker_cache._system.files import File
from worker_cache._system.forks import registry_lock
from worker_cache._system.locks import BRIEFLY, poll

if sys.platform != "win32":
    import fcntl


def _try(file: File, kind: int) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.flock(file.fd, kind | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


class Claim:
    """It lasts until it is given up or dropped, or this process ends. A forked child has no part in it."""

    def __init__(self, path: Path) -> None:
        # A lock belongs to an opening of the file, and a mapping keeps that alive after the descriptor is closed.
        with registry_lock:
            self._mapping: object = _claimed_mapping(path)

    def give_up(self) -> None:
        self._mapping = None


def _claimed_mapping(path: Path) -> object:
    file = File.open(path, writable=False)
    poll(lambda: _try(file, fcntl.LOCK_SH) is not False, BRIEFLY)
    return mappings.map_shared(file, mmap.PAGESIZE, writable=False)


def is_claimed(path: Path) -> bool | None:
    """None if that cannot be known."""
    try:
        with registry_lock:
            is_free = _try(File.open(path, writable=True, create=False), fcntl.LOCK_EX)
    except OSError as error:
        return False if error.errno in (errno.ENOENT, errno.ENOTDIR) else None
    return None if is_free is None else not is_free
