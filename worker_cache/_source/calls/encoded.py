"""What a reader decodes: a file on disk, or bytes in memory."""

from __future__ import annotations

import io
import os
import stat
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from worker_cache._records.disk import source_files

_HEAD_SIZE = 32


class Declined(Exception):
    """This call is left to the library."""


class Encoded(NamedTuple):
    """The constructors raise Declined for whatever cannot be told apart exactly."""

    #: The file's real path, or a digest of the bytes.
    name: str | bytes
    #: The first bytes, which show the format.
    head: bytes
    size: int
    #: A digest of the file's size and times, and when it last changed. Both are 0 for bytes in memory.
    stamp: int = 0
    changed_ns: int = 0

    @classmethod
    def at(cls, path: Any) -> Encoded:
        if not isinstance(path, (str, os.PathLike)):
            raise Declined
        try:
            # Merely opening a pipe would have an effect.
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise Declined
            descriptor = os.open(path, os.O_RDONLY)
        except (OSError, ValueError):
            raise Declined from None
        try:
            return cls._of_descriptor(descriptor)
        finally:
            os.close(descriptor)

    @classmethod
    def in_stream(cls, stream: Any) -> Encoded:
        """All that an open file holds, wherever its position is."""
        raw = stream.raw if type(stream) is io.BufferedReader else stream
        if type(raw) is io.BytesIO and not raw.closed:
            return cls.of_bytes(raw.getvalue())
        if type(raw) is io.FileIO and not raw.closed:
            return cls._of_descriptor(raw.fileno())
        raise Declined

    @classmethod
    def of_bytes(cls, data: bytes | memoryview) -> Encoded:
        return cls(xxh3_128_digest(data), bytes(data[:_HEAD_SIZE]), len(data))

    @classmethod
    def _of_descriptor(cls, descriptor: int) -> Encoded:
        try:
            found = os.fstat(descriptor)
            if not stat.S_ISREG(found.st_mode) or not found.st_nlink:
                raise Declined
            name, head = os.readlink(f"/proc/self/fd/{descriptor}"), os.pread(descriptor, _HEAD_SIZE, 0)
        except OSError:
            raise Declined from None
        return cls(name, head, found.st_size, source_files.stamp_of(found), found.st_ctime_ns)

    @property
    def is_in_memory(self) -> bool:
        return not self.stamp
