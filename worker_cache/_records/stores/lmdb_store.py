"""The same records in an LMDB environment."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import itertools
import math
import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import lmdb
import numpy as np
from numpy.typing import NDArray

from worker_cache._errors import DamageError
from worker_cache._records.stores import lmdb_pages
from worker_cache._records.stores.protocol import NAMED_KEYS, WRITE_LOCK, Extent, Key, blank, without_lists
from worker_cache._system import space
from worker_cache._system.files import Buffer, File, disk_usage
from worker_cache._system.finalizers import WeakValues
from worker_cache._system.forks import ForkAware
from worker_cache._system.locks import Locks

FILES = ("data.mdb", "lock.mdb", "draft.mdb")

_CONNECT_LOCK = 4
_READERS = 510
_LOCK_FILE_SIZE = 128 + 64 * _READERS
_SMALLEST_MAP = 1 << 30
_FIRST_REVISION = b"\xff" * 4
# py-lmdb 3 bundles a second engine, whose files older releases cannot open.
_ENGINE: dict[str, Any] = {"lib_version": 0} if int(lmdb.__version__.split(".")[0]) >= 3 else {}
_CORRUPT = (lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.InvalidError, lmdb.VersionMismatchError, lmdb.PanicError)
_EQUAL_PROCESS_IDS = (
    "a process in another container has this one's process id, and LMDB tells its readers apart by that. "
    'Use backend="mmap", or let the containers share their process ids, as with --pid=host'
)

#: It is made only once, because NumPy drops a Ctrl-C that strikes while it does so.
_STORED_KEY = np.dtype([("key", ">u8", 2), ("revision", ">u4")])

T = TypeVar("T")

#: py-lmdb allows a process one handle on a folder, which a writable and a read-only store have to take in turns.
_connected: WeakValues[str, LmdbStore] = WeakValues()


def _prefix(key: Key) -> bytes:
    # Big-endian, so that positions sort in order and before every digest.
    return key.to_bytes(16, "big") if isinstance(key, int) else key


def _newest(cursor: Any, prefix: bytes) -> Buffer:
    """A view of a key's record that is good until the transaction ends. Empty if there is none."""
    return cursor.value() if cursor.set_range(prefix) and cursor.key()[:16] == prefix else b""


def _extent_of(value: Buffer, page_size: int) -> Extent | None:
    """A value begins in a page of LMDB's mapping, and that page begins with its number."""
    has_own_pages = len(value) > page_size // 2
    # Only the host's pages are aligned in memory, so a larger page cannot be found from a value in its middle.
    if not value or not (has_own_pages or page_size <= mmap.PAGESIZE):
        return None
    address = np.frombuffer(value, np.uint8).ctypes.data
    place = address % min(page_size, mmap.PAGESIZE)
    return ctypes.c_uint64.from_address(address - place).value * page_size + place, len(value)


def footprint(size: int) -> float:
    """About how many bytes of the file a record of `size` bytes takes."""
    page = min(mmap.PAGESIZE, max(lmdb_pages.PAGE_SIZES))
    node, room = size + 10 + lmdb_pages.KEY_SIZE, page - 16
    if 2 * node > room:
        return math.ceil((size + 16) / page) * page + 48
    return page / max(0.8 * (room // node) - 0.3, 1)  # pages are split before they are full


class LmdbStore(ForkAware):
    """An LMDB key is our key and a revision that counts down, so the newest record sorts first.

    Nothing is overwritten: freeing a value trusts the header of its first page, and checking every one of those
    would mean reading the whole file.
    """

    def __init__(
        self, folder: Path, locks: Locks | None, *, checked_inode: int = 0, beside_writers: bool = False
    ) -> None:
        """Without `locks` the store is read-only. A file with `checked_inode` has had its tree checked in this run."""
        super().__init__()
        self._folder, self._locks = folder, locks
        self.data_path = str(folder / "data.mdb")
        self._env: Any = None
        #: Known from the first transaction on.
        self._page_size = max(lmdb_pages.PAGE_SIZES)
        self._closed = False
        if locks is not None and not (folder / "data.mdb").exists():
            self._create()
        self.data = File.open(folder / "data.mdb", writable=False)
        self._seen = self.data.stat()
        self._locking = locks is not None or beside_writers
        self._structure_checked = checked_inode == self.inode()

    def _create(self) -> None:
        # Under another name first, so that a half-made file is never taken for a damaged one.
        draft = self._folder / "draft.mdb"
        for leftover in (draft, self._folder / "lock.mdb"):
            leftover.unlink(missing_ok=True)
        try:
            lmdb.open(str(draft), subdir=False, lock=False, sync=False, mode=0o666, **_ENGINE).close()
        except lmdb.Error as error:
            raise OSError(errno.ENOSPC, str(error)) from error
        draft.replace(self._folder / "data.mdb")

    def before_fork(self) -> None:
        # A child may neither use nor close an inherited handle. Both sides reopen when they next need one.
        self._disconnect()

    def _disconnect(self) -> None:
        if self._env is not None:
            self._env.close()
            self._env = None

    def _connect(self) -> None:
        if self._closed or not self.alive():
            raise FileNotFoundError(errno.ENOENT, "the store was cleared")
        other = _connected.get(self.data_path)
        if other is not None and other.mutex.acquire(timeout=1):
            other._disconnect()
            other.mutex.release()
        _connected[self.data_path] = self
        self._page_size = _retried(lambda: lmdb_pages.read_meta(self.data)).page_size
        if self._locks is not None:
            # LMDB maps this file and leaves it sparse.
            File.open(self._folder / "lock.mdb", writable=True).allocate(_LOCK_FILE_SIZE)
        self._env = lmdb.open(
            str(self._folder),
            map_size=max(_SMALLEST_MAP, 2 * self._seen.st_size),
            readonly=self._locks is None,
            lock=self._locking,
            create=False,
            sync=False,
            metasync=False,
            mode=0o666,
            max_readers=_READERS,
            # A spare transaction keeps its reader slot, so that later reads take none of LMDB's locks.
            max_spare_txns=1,
            readahead=self._seen.st_size < space.memory_space()[1] // 2,
            **_ENGINE,
        )
        if not self.alive():
            raise FileNotFoundError(errno.ENOENT, "the store was cleared")
        if self._locks is not None:
            self._env.reader_check()
        with self._env.begin():
            pass  # this takes the reader slot

    def _check_structure(self) -> None:
        # A reader keeps the pages of its own and all later transactions from being reused.
        with self._env.begin():
            lmdb_pages.check_trees(self.data, _retried(lambda: lmdb_pages.read_meta(self.data)))

    def _transact(self, action: Callable[[Any], T], *, write: bool = False) -> T:
        with self.mutex:
            try:
                self._notice_changes()
                return self._retrying(action, write)
            except (DamageError, *_CORRUPT) as error:
                self._drop()
                raise DamageError(str(error)) from error
            except (lmdb.Error, OSError) as error:
                self._disconnect()
                if isinstance(error, OSError):
                    raise
                if not self.alive():
                    raise FileNotFoundError(errno.ENOENT, "the store was cleared") from error
                if os.strerror(errno.EAGAIN) in str(error):
                    raise OSError(errno.EAGAIN, _EQUAL_PROCESS_IDS) from error
                # A short write on a full disk is reported as a plain error.
                raise OSError(errno.ENOSPC if write else errno.EIO, str(error)) from error

    def _notice_changes(self) -> None:
        before, self._seen = self._seen, self.data.stat()
        if self._env is not None and self._is_cut_short():
            raise DamageError("the LMDB file has been cut short")
        if not self._locking and self._seen.st_mtime_ns != before.st_mtime_ns:
            # Someone is writing after all, and will reuse the pages of a reader that it cannot see.
            self._disconnect()
            self._locking = os.access(self._folder / "lock.mdb", os.W_OK)
            if not self._locking:
                raise BlockingIOError("another process is writing to this read-only cache")

    def _is_cut_short(self) -> bool:
        """The file may have grown since this process last saw it, so only its meta pages can tell."""
        size, meta_size = self._seen.st_size, 2 * self._page_size
        needed = meta_size if size < meta_size else (self._env.info()["last_pgno"] + 1) * self._page_size
        # A writer may have just added pages.
        return bool(size < needed and self.data.size() < needed)

    def _retrying(self, action: Callable[[Any], T], write: bool) -> T:
        for attempts_left in reversed(range(32)):
            try:
                if self._env is None:
                    with self._unless_stalled(_CONNECT_LOCK):
                        self._connect()
                if not self._structure_checked:
                    _retried(self._check_structure)
                    self._structure_checked = True
                with self._env.begin(write=write, buffers=True) as transaction:
                    return action(transaction.cursor())
            except (lmdb.MapFullError, lmdb.MapResizedError):
                self._env.set_mapsize(2 * max(self._env.info()["map_size"], self.data.size()))
            except lmdb.ReadersFullError:
                self._env.reader_check()
                time.sleep(0.01)
            except lmdb.Error as error:
                # A store that was dropped to save descriptors may still be closing its handle on another thread.
                if "already open" not in str(error) or not attempts_left:
                    raise
                time.sleep(0.02)
        raise TimeoutError("LMDB has no free reader slot")

    def _drop(self) -> None:
        """Delete a damaged file, so that the next to open the store starts afresh."""
        self.close()
        if self._locks is not None and self.data.is_at(self.data_path):
            with contextlib.suppress(OSError):
                (self._folder / "data.mdb").unlink()

    def read(self, keys: Sequence[Key]) -> list[memoryview | None]:
        def copy(cursor: Any, prefix: bytes) -> memoryview | None:
            if not (value := _newest(cursor, prefix)):
                return None
            record = blank(len(value))
            record[:] = value
            return record

        return self._transact(lambda cursor: [copy(cursor, _prefix(key)) for key in keys])

    def locate(self, keys: Sequence[Key]) -> list[Extent | None]:
        def extents(cursor: Any) -> list[Extent | None]:
            values = (_newest(cursor, _prefix(key)) for key in keys)
            return [_extent_of(value, self._page_size) for value in values]

        return self._transact(extents)

    def shortest_fixed_record(self) -> int:
        """A shorter one lies in a page of the tree, and each write moves such pages."""
        return self._page_size // 2 + 1

    def write(self, key: Key, record: Buffer) -> None:
        if self._locks is None:
            raise PermissionError("the store is read-only")
        prefix = _prefix(key)

        def put(cursor: Any) -> None:
            revision = _FIRST_REVISION
            if cursor.set_range(prefix) and cursor.key()[:16] == prefix:
                revision = (max(int.from_bytes(cursor.key()[16:], "big"), 1) - 1).to_bytes(4, "big")
            elif not len(record):
                return
            cursor.put(prefix + revision, record)

        with self._unless_stalled(WRITE_LOCK):
            self._transact(put, write=True)

    @contextlib.contextmanager
    def _unless_stalled(self, lock: int) -> Iterator[None]:
        """LMDB's own locks wait for ever on a stopped process. So we take one of ours first, which does not."""
        with contextlib.nullcontext(True) if self._locks is None else self._locks.holding(lock) as held:
            if not held:
                raise TimeoutError("another process is stalled while using it")
            yield

    def _keys(self) -> NDArray[np.uint64]:
        """Every stored key, as two big-endian halves."""

        def scan(cursor: Any) -> NDArray[np.uint64]:
            raw, keys = bytearray(), cursor.iternext(values=False)
            while some := b"".join(itertools.islice(keys, 256)):
                raw += some
            rows = np.frombuffer(raw, _STORED_KEY)
            keep = np.ones(len(rows), bool)
            keep[1:] = (rows["key"][1:] != rows["key"][:-1]).any(axis=1)
            for row in np.flatnonzero(keep & (rows["revision"] != 2**32 - 1)):
                keep[row] = bool(cursor.get(rows[row : row + 1].tobytes()))
            return rows["key"][keep]

        return self._transact(scan)

    def dense_keys(self) -> NDArray[np.int64]:
        keys = self._keys()
        return np.asarray(keys[keys[:, 0] == 0, 1], np.int64)

    def named_keys(self) -> NDArray[np.void]:
        keys = self._keys()
        return without_lists(np.frombuffer(keys[keys[:, 0] != 0].tobytes(), NAMED_KEYS))

    def broken_keys(self) -> list[Key]:
        return []

    def size(self) -> int:
        return disk_usage(self.data.stat()) + _LOCK_FILE_SIZE

    def inode(self) -> int:
        return self.data.stat().st_ino

    def alive(self) -> bool:
        return not self._closed and self.data.is_at(self.data_path)

    def close(self) -> None:
        with self.mutex:
            self._closed = True
            self._disconnect()


def _retried(check: Callable[[], T]) -> T:
    """Run a check again before believing it: a meta page can be caught while a writer is changing it."""
    for _ in range(3):
        with contextlib.suppress(DamageError):
            return check()
        time.sleep(0.002)
    return check()
