"""Locks between processes that die with their holder and are never waited for without a bound."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from worker_cache._system import processes
from worker_cache._system.files import File
from worker_cache._system.finalizers import WeakValues
from worker_cache._system.forks import ForkAware, registry_lock

if sys.platform != "win32":
    import fcntl

#: How long to wait for a lock that is only ever held for a few system calls.
BRIEFLY = 5.0

_FLOCK = struct.Struct("hhqqi4x")
_BUSY = (errno.EACCES, errno.EAGAIN)
_IN_USE = 0
_open: WeakValues[tuple[int, int], Locks] = WeakValues()


class Hold:
    """The outcome of asking for a lock. Entering it gives whether the lock was had, and leaving releases it."""

    def __init__(self, locks: Locks, number: int) -> None:
        self._locks, self._number = locks, number
        self.held = False

    def __enter__(self) -> bool:
        return self.held

    def __exit__(self, *_: object) -> None:
        self._locks.release(self._number, self)


class _Holder(NamedTuple):
    #: Releases the lock if its hold is dropped first.
    finalizer: weakref.finalize[Any, Hold]
    #: None if the lock is meant to be kept while its thread does other work.
    thread: int | None


class Locks(ForkAware):
    """Numbered locks on the bytes of one file. They exclude threads too, and a forked child holds none of them.

    Number 0 is kept for marking the file as in use.

    Ctrl-C can strike between taking a lock and entering the `with` block, or just before leaving it. Such a lock is
    released when its `Hold` is dropped, and until then the same thread can take it again.
    """

    def __init__(self, file: File) -> None:
        super().__init__()
        self.file = file
        self._held: dict[int, _Holder] = {}
        self._is_marked = False

    @classmethod
    def at(cls, path: Path, *, create: bool = True) -> Locks:
        # Closing any descriptor of a file drops all of the process's locks on it, so there must be only one.
        with registry_lock:
            with contextlib.suppress(FileNotFoundError):
                stat = path.lstat()
                if (locks := _open.get((stat.st_dev, stat.st_ino))) is not None:
                    return locks
            locks = cls(File.open(path, writable=True, create=create))
            stat = locks.file.stat()
            _open[stat.st_dev, stat.st_ino] = locks
            return locks

    def after_fork(self) -> None:
        self._held.clear()

    def _try(self, kind: int, number: int) -> bool:
        try:
            fcntl.lockf(self.file.fd, kind if kind == fcntl.LOCK_UN else kind | fcntl.LOCK_NB, 1, number)
        except OSError as error:
            # A file system without locks costs duplicate decodes, which is better than no cache.
            return error.errno not in _BUSY
        return True

    def holding(self, number: int, patience: float = BRIEFLY) -> Hold:
        """Wait up to `patience` seconds for a lock, and not at all for a holder that is stopped."""
        hold, thread = Hold(self, number), threading.get_ident()
        poll(lambda: self._take(number, hold, thread), patience, lambda: self._holder_stopped(number))
        return hold

    def keeping(self, number: int) -> Hold:
        """Try once for a lock that is kept for long, and that excludes this thread's other work too."""
        hold = Hold(self, number)
        self._take(number, hold, None)
        return hold

    def _take(self, number: int, hold: Hold, thread: int | None) -> bool:
        with self.mutex:
            holder = self._held.get(number)
            if holder is not None and (thread is None or holder.thread != thread):
                return False
            # Noted before it is taken, so that it is released wherever an interrupt falls.
            finalizer = weakref.finalize(hold, self.release, number, None)
            finalizer.atexit = False
            self._held[number] = _Holder(finalizer, thread)
            hold.held = self._try(fcntl.LOCK_EX, number)
            if not hold.held:
                self._held.pop(number).finalizer.detach()
            return hold.held

    def release(self, number: int, hold: Hold | None) -> None:
        """Release the lock if `hold` has it. None stands for a hold that has been dropped."""
        with self.mutex:
            holder = self._held.get(number)
            if holder is not None and (holder.finalizer.peek() or [None])[0] is hold:
                self._try(fcntl.LOCK_UN, number)
                self._held.pop(number).finalizer.detach()

    def _holder_stopped(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            pid = _holding_process(self.file, number)
            return pid is not None and processes.is_stopped(pid)
        return False

    def mark_as_in_use(self) -> None:
        """The mark lasts until this object is dropped, or this process ends."""
        self._is_marked = True
        self._try(fcntl.LOCK_SH, _IN_USE)

    def in_use(self) -> bool:
        """Raises OSError where the file system has no locks."""
        return self._is_marked or _holding_process(self.file, _IN_USE) is not None


def _holding_process(file: File, number: int) -> int | None:
    answer = fcntl.fcntl(file.fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, number, 1, 0))
    kind, *_, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else int(pid)


def may_be_in_use(path: Path) -> bool:
    """Whether a process has marked this lock file as in use. Where that cannot be known, it may have."""
    try:
        try:
            return Locks.at(path, create=False).in_use()
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            # We cannot write to it, and so hold no lock that closing it again would drop.
            return _holding_process(File.open(path, writable=False), _IN_USE) is not None
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def poll(attempt: Callable[[], bool], patience: float, hopeless: Callable[[], bool] = bool) -> bool:
    deadline = time.monotonic() + patience
    pause = 5e-5
    while not attempt():
        if time.monotonic() >= deadline or (pause > 1e-3 and hopeless()):
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 5e-3)
    return True


@contextlib.contextmanager
def locked_folder(path: Path) -> Iterator[None]:
    """Keep others from creating or deleting files in `path` for a moment. It needs no file, so no free space."""
    folder = File.open(path, writable=False)

    def attempt() -> bool:
        try:
            fcntl.flock(folder.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _BUSY
        return True

    # After the wait, go ahead without it: checksums keep the samples right.
    poll(attempt, BRIEFLY)
    try:
        if not os.path.samestat(folder.stat(), path.stat()):
            raise FileNotFoundError(errno.ENOENT, "replaced while waiting for it", str(path))
        yield
    finally:
        # Closing is not enough: a child forked meanwhile would keep the lock alive.
        with contextlib.suppress(OSError):
            fcntl.flock(folder.fd, fcntl.LOCK_UN)
