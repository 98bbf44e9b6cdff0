"""The files that an entry was decoded from, as they were then, and whether they still are."""

from __future__ import annotations

import functools
import os
import stat
import struct
import time
from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from worker_cache._errors import DamageError
from worker_cache._system import files

#: Of a larger file only some pieces are hashed, spread from its start to its end.
LARGEST_HASHED = 64 << 20
_PIECES, _PIECE_SIZE, _READ_SIZE = 16, 64 << 10, 1 << 20
#: In place of a size: there was no such file, or the path is the key of a further list.
ABSENT, LIST = -1, -2
#: size, stamp, digest, length of the path
_HEAD = struct.Struct("<qQQH")
_START_OF_A_LIST = LIST.to_bytes(8, "little", signed=True)


class SourceFile(NamedTuple):
    #: As the dataset spelt it, so a relative path follows the working directory, as the dataset's own reads do.
    path: bytes
    size: int
    #: The file's `stamp_of`, or 0 if it was so new that another write could have left its times as they were.
    stamp: int = 0
    digest: int = 0

    def packed(self) -> bytes:
        return _HEAD.pack(self.size, self.stamp, self.digest, len(self.path)) + self.path

    def has_changed(self) -> bool:
        return has_changed(self.packed())

    def is_gone(self) -> bool:
        return self.size != ABSENT and not os.access(self.path, os.R_OK)


def pack(sources: Iterable[SourceFile]) -> bytes:
    return b"".join(map(SourceFile.packed, sources))


def split(packed: bytes) -> list[bytes]:
    """Each file of a list, still packed. Raises DamageError."""
    items, start = [], 0
    while start + _HEAD.size < len(packed):
        end = start + _HEAD.size + _HEAD.unpack_from(packed, start)[-1]
        items.append(packed[start:end])
        start = end
    if start != len(packed):
        raise DamageError("a list of source files is malformed")
    return items


def unpacked(item: bytes) -> SourceFile:
    return SourceFile(item[_HEAD.size :], *_HEAD.unpack_from(item)[:-1])


def is_one_file(packed: bytes) -> bool:
    if len(packed) <= _HEAD.size:
        return False
    size, _, _, length = _HEAD.unpack_from(packed)
    return bool(size != LIST and _HEAD.size + length == len(packed))


def is_list(item: bytes) -> bool:
    return item.startswith(_START_OF_A_LIST)


def has_changed(item: bytes) -> bool:
    """A file that is gone has not. If only its times differ, its content decides."""
    size, stamp, digest, _ = _HEAD.unpack_from(item)
    path = item[_HEAD.size :]
    status = status_of(path)
    if status is None or stamp_of(status) == stamp:
        return False
    try:
        return bool(status.st_size != size or described(path, status).digest != digest)
    except (FileNotFoundError, PermissionError):
        return False
    except OSError:
        return True


def status_of(path: bytes) -> os.stat_result | None:
    """None unless there is a regular file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def stamp_of(status: os.stat_result) -> int:
    """It is never 0. The time of the last change of any kind is the one that a program cannot set back."""
    return xxh3_64_intdigest(b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)) | 1


def described(path: bytes, status: os.stat_result) -> SourceFile:
    """This reads the file, unless it has done so lately. Raises OSError."""
    if abs(time.time_ns() - status.st_ctime_ns) <= files.tick_ns(status.st_ctime_ns):
        return SourceFile(path, status.st_size, 0, _digest(path, status.st_size))
    return _with_stamp(path, status.st_size, stamp_of(status), status.st_ino)


@functools.lru_cache(maxsize=1024)
def _with_stamp(path: bytes, size: int, stamp: int, inode: int) -> SourceFile:
    return SourceFile(path, size, stamp, _digest(path, size))


def _digest(path: bytes, size: int) -> int:
    if size <= LARGEST_HASHED:
        pieces = [(start, min(_READ_SIZE, size - start)) for start in range(0, size, _READ_SIZE)]
    else:
        pieces = [((size - _PIECE_SIZE) * piece // (_PIECES - 1), _PIECE_SIZE) for piece in range(_PIECES)]
    digest, descriptor = xxh3_64(), os.open(path, os.O_RDONLY)
    try:
        for start, length in pieces:
            digest.update(os.pread(descriptor, length, start))
    finally:
        os.close(descriptor)
    return digest.intdigest()
