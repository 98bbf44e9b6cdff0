"""What every store offers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from worker_cache._system.files import Buffer, File

#: A dense key is a position in a dataset. A named key is a 16-byte digest of anything else.
Key = int | bytes
#: The dtype for many named keys.
NAMED_KEYS = np.dtype("V16")
#: The offset and the length of a record in its file.
Extent = tuple[int, int]

MAX_DENSE_KEY = 1 << 32
#: Ends the key of a record that is no entry, and holds a list of source files that entries refer to.
LIST_KEY_ENDING = b"\0sources"
#: One `write` call moves just under 2 GiB, and a record must be appended in one.
MAX_RECORD = (1 << 31) - (1 << 16)
#: The lock, in the cache's lock file, under which a store orders those writes that need it.
WRITE_LOCK = 1


class Store(Protocol):
    """Safe to use from many threads and processes, and across a fork.

    A read may return damaged bytes but never crashes. Reads and writes raise OSError when the system refuses,
    and DamageError when the store as a whole was beyond use and has been dropped.
    """

    #: The file that holds the records.
    data: File
    data_path: str

    def read(self, keys: Sequence[Key]) -> list[memoryview | None]:
        """A private, writable copy of each key's newest record, or None."""

    def locate(self, keys: Sequence[Key]) -> list[Extent | None]:
        """Where in `data` each record lies now. That may be None for a record that `read` can give."""

    def shortest_fixed_record(self) -> int:
        """A record of at least this length stays where it is. A shorter one may move at any write."""

    def write(self, key: Key, record: Buffer) -> None:
        """Store `record` in place of any earlier one. An empty record removes the key."""

    def dense_keys(self) -> NDArray[np.int64]:
        """The stored dense keys, in order."""

    def named_keys(self) -> NDArray[np.void]:
        """The named keys of the stored entries, as an array of NAMED_KEYS."""

    def broken_keys(self) -> list[Key]:
        """Keys whose record is known to be lost, as after a truncation. They are not among the stored ones."""

    def size(self) -> int:
        """Bytes on disk."""

    def inode(self) -> int:
        """Tells these files from those that replace them after a clear."""

    def alive(self) -> bool:
        """False once the files were deleted. Open the store again to go on."""

    def close(self) -> None:
        """Let another store open the same folder in this process."""


def halves_of(keys: NDArray[np.void]) -> NDArray[np.int64]:
    """Two numbers for each named key."""
    return np.ascontiguousarray(keys).view(np.int64).reshape(-1, 2)


def without_lists(keys: NDArray[np.void]) -> NDArray[np.void]:
    entries: NDArray[np.void] = keys[halves_of(keys)[:, 1] != int.from_bytes(LIST_KEY_ENDING, "little")]
    return entries


def blank(size: int) -> memoryview:
    """Writable memory that is not cleared first."""
    return np.empty(size, np.uint8).data
