"""Files by descriptor."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import time
from collections.abc import Hashable
from pathlib import Path
from stat import S_ISFIFO

from worker_cache._system.finalizers import Finalized
from worker_cache._system.lazy import lazy

Buffer = bytes | bytearray | memoryview

SHORTEST_TICK_NS = 2 * 10**7


class File(Finalized):
    """An open file that closes with its last reference, so no thread can use a number that was handed out again."""

    def __init__(self, fd: int) -> None:
        super().__init__(functools.partial(os.close, fd))
        self.fd = fd

    @classmethod
    def open(cls, path: Path | str, *, writable: bool, create: bool = True) -> File:
        """Open `path`. A writable file is created, under the umask, and is never reached through a link."""
        if not writable:
            return cls(os.open(path, os.O_RDONLY))
        return cls(os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0), 0o666))

    def reopen(self, flags: int) -> File:
        """The same file with a position of its own, even if its name is gone."""
        return File(os.open(f"/proc/self/fd/{self.fd}", flags))

    def stat(self) -> os.stat_result:
        return os.fstat(self.fd)

    def is_at(self, path: str) -> bool:
        """False once the file has been deleted or replaced.

        The count of links would not tell on NFS, which renames a file that is deleted while open.
        """
        try:
            there = os.stat(path)
            return (there.st_ino, there.st_dev) == self._inode
        except OSError:
            return False

    @lazy
    def _inode(self) -> tuple[int, int]:
        stat = self.stat()
        return stat.st_ino, stat.st_dev

    def next_data(self, offset: int) -> int | None:
        """The first offset from here on that is not in a hole. None if there is none."""
        try:
            return os.lseek(self.fd, offset, os.SEEK_DATA)
        except OSError as error:
            return None if error.errno == errno.ENXIO else offset

    def size_without_holes(self) -> int:
        """How much of its start can be read through a mapping, even on a full tmpfs."""
        try:
            return os.lseek(self.fd, 0, os.SEEK_HOLE)
        except OSError:  # it is empty
            return 0

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.fd, size, offset)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return os.preadv(self.fd, [buffer], offset)

    def write(self, offset: int, data: Buffer) -> None:
        _require_whole(os.pwrite(self.fd, data, offset), data)

    def append(self, data: Buffer) -> int:
        """Add `data` to a file opened with O_APPEND, and return where it went. The kernel orders the writers."""
        _require_whole(os.write(self.fd, data), data)
        return os.lseek(self.fd, 0, os.SEEK_CUR) - len(data)

    def allocate(self, size: int) -> None:
        """Back the first `size` bytes now. Touching a hole through a mapping on a full disk is SIGBUS."""
        os.posix_fallocate(self.fd, 0, size)

    def extend(self, size: int) -> None:
        """Make the file at least `size` bytes long, with a hole. The caller keeps others from growing it meanwhile."""
        if self.size() < size:
            os.ftruncate(self.fd, size)

    def will_need(self, offset: int, size: int) -> None:
        """Start reading a range into the page cache without waiting for it."""
        # One request is cut to the device's read-ahead window, which is 128 kB by default.
        for start in range(offset, offset + size, 1 << 17):
            os.posix_fadvise(self.fd, start, min(1 << 17, offset + size - start), os.POSIX_FADV_WILLNEED)

    def no_read_ahead(self) -> None:
        os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_RANDOM)


def _require_whole(written: int, data: Buffer) -> None:
    if written != len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def keep_pipes_from_programs() -> None:
    """Keep the programs that this process starts from inheriting its pipes, other than the standard streams."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if fd > 2 and S_ISFIFO(os.fstat(fd).st_mode):
                os.set_inheritable(fd, False)


def open_but_deleted() -> set[bytes]:
    """The paths at which this process has only files open that are no longer there."""
    targets = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            targets.add(os.fsencode(os.readlink(f"/proc/self/fd/{fd}")))
    return {each.removesuffix(b" (deleted)") for each in targets} - targets


def tick_ns(time_ns: int) -> int:
    """How long the file system that has given this time may go on giving it."""
    has_whole_seconds = time_ns % 10**9 == 0
    return 2 * 10**9 if has_whole_seconds else SHORTEST_TICK_NS


def revision(stat: os.stat_result) -> Hashable:
    """A value that any later write to the file changes. None just after a write: the next could get the same time."""
    tick = tick_ns(stat.st_ctime_ns)
    return (stat.st_ino, stat.st_size, stat.st_ctime_ns) if abs(time.time_ns() - stat.st_ctime_ns) > tick else None


def revision_at(path: str) -> Hashable:
    try:
        return revision(os.stat(path))
    except OSError:
        return None


def disk_usage(stat: os.stat_result) -> int:
    """Bytes that a file takes: holes cost nothing."""
    return min(stat.st_size, stat.st_blocks * 512)


def replace_contents(path: Path, draft: Path, data: bytes) -> None:
    """Write `data` to `draft` and rename it, so that a reader of `path` sees all of it or none."""
    draft.unlink(missing_ok=True)
    try:
        File.open(draft, writable=True).write(0, data)
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
