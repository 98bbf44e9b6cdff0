"""One file that decoding has opened, or tried to."""

from __future__ import annotations

import os
import time

from worker_cache._records.disk import source_files
from worker_cache._records.disk.source_files import SourceFile

#: A file that many samples depend on is asked no more often than this whether it is still the same.
_SECONDS_BETWEEN_LOOKS = 1.0


class ChangedInUse(Exception):
    """A sample may come from a file's old content or from its new one. The argument is the path."""

    def message(self, reader: str) -> str:
        return (
            f"{os.fsdecode(self.args[0])} was changed after {reader} had opened it, so what may come from it is served "
            "but not stored. If the dataset keeps that file open or loaded, make the dataset anew."
        )


class Opened:
    """Make it before the file is read."""

    def __init__(self, path: bytes, *, may_be_written: bool = False) -> None:
        self.path, self._may_be_written = path, may_be_written
        self.status = source_files.status_of(path)
        self._described: SourceFile | None = None
        self._next_look = 0.0

    def source(self) -> SourceFile | None:
        """None for a file that has turned out to be decoding's own. Raises ChangedInUse."""
        if time.monotonic() >= self._next_look:
            self._described = self._describe()
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return self._described

    def _describe(self) -> SourceFile | None:
        if self.status is None:
            return None if os.path.exists(self.path) else SourceFile(self.path, source_files.ABSENT)
        try:
            described = self._described or source_files.described(self.path, self.status)
        except (FileNotFoundError, PermissionError):
            return None
        except OSError:
            raise ChangedInUse(self.path) from None
        # Afterwards, so that the digest is known to be of what was decoded.
        now = source_files.status_of(self.path)
        if now is None or _edition(now) == _edition(self.status):
            return described
        if self._may_be_written:
            return None
        raise ChangedInUse(self.path)


def _edition(status: os.stat_result) -> tuple[int, int, int]:
    """A new link or new permissions do not change it."""
    return status.st_ino, status.st_size, status.st_mtime_ns
