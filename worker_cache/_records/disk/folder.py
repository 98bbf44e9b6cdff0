"""One cache on disk: a folder with a manifest, a lock file and a store."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import time
from pathlib import Path

from worker_cache._errors import CacheError, DamageError
from worker_cache._records.disk import manifest as manifests
from worker_cache._records.disk.manifest import Manifest
from worker_cache._records.stores import lmdb_store, mmap_store
from worker_cache._records.stores.protocol import Key, Store
from worker_cache._system import files, leases, processes
from worker_cache._system.finalizers import WeakValues
from worker_cache._system.forks import registry_lock
from worker_cache._system.locks import Locks, locked_folder, may_be_in_use

LOCK_FILE = "lock"
#: Lock numbers. 0 marks the cache as in use, and 1 is the store's.
FIRST_ENTRY_LOCK, BUDGET_LOCK = 2, 3

_CACHE_NAME = re.compile(r"\w*-[0-9a-f]{16}(\.\d+)?")
_RECORDING_NAME = re.compile(r"rank\d+of\d+-worker\d+of\d+")
# Data first, which tells readers to let go. The manifest last, so that a half-deleted cache is still known as ours.
_OUR_FILES = (*reversed(mmap_store.FILES), *lmdb_store.FILES, manifests.DRAFT, LOCK_FILE, manifests.NAME)

_open: WeakValues[tuple[str, bool], Folder] = WeakValues()


class Folder:
    """An open cache. It stands for one generation of the files: after a clear, open the folder again."""

    def __init__(self, path: Path, wanted: Manifest, read_only: bool, checked_inode: int) -> None:
        self.path = path
        self.is_new = False
        #: Damage that was found, and mended if possible, while opening.
        self.damage: str | None = None
        self.manifest = self._settle_manifest(wanted, read_only)
        self.seed = wanted.seed
        self.locks = None if read_only else Locks.at(path / LOCK_FILE)
        self.store = self._open_store(wanted.backend, checked_inode)
        self.generation = (self.manifest.created, self.store.inode())
        if self.locks is not None:
            self.locks.mark_as_in_use()

    @classmethod
    def open(cls, path: Path, wanted: Manifest, *, read_only: bool = False, checked_inode: int = 0) -> Folder:
        """Open the cache at `path`, and create what it lacks. All users in a process share one object."""
        with registry_lock:
            folder = _open.get((str(path), read_only))
            if folder is not None:
                if folder.store.alive():
                    return folder
                folder.store.close()
            folder = cls(path, wanted, True, checked_inode) if read_only else cls._create(path, wanted, checked_inode)
            _open[str(path), read_only] = folder
            return folder

    @classmethod
    def _create(cls, path: Path, wanted: Manifest, checked_inode: int) -> Folder:
        attempts = 100
        while True:
            try:
                path.mkdir(parents=True, exist_ok=True)
                with locked_folder(path):
                    return cls(path, wanted, False, checked_inode)
            except (FileNotFoundError, FileExistsError):  # another process is clearing it
                attempts -= 1
                if not attempts:
                    raise

    def _settle_manifest(self, wanted: Manifest, read_only: bool) -> Manifest:
        try:
            found = manifests.read(self.path)
            if found.identity != wanted.identity:
                raise DamageError("the manifest is that of another cache")
            return found
        except FileNotFoundError:
            self.is_new = True
        except DamageError as error:
            # The records can stay: their checksums are seeded with the identity.
            self.damage = str(error)
        if not read_only:
            wanted = dataclasses.replace(wanted, created=time.time_ns())
            manifests.write(self.path, wanted)
        return wanted

    def _open_store(self, backend: str, checked_inode: int) -> Store:
        if backend == "lmdb":
            return lmdb_store.LmdbStore(self.path, self.locks, checked_inode=checked_inode)
        if self.locks is not None and not (self.path / "data").exists():
            for name in mmap_store.FILES:
                (self.path / name).unlink(missing_ok=True)
        return mmap_store.MmapStore(self.path, self.locks)

    def touch(self) -> None:
        """Note the time of use, which `prune` goes by."""
        if self.locks is not None and not processes.is_helper():
            with contextlib.suppress(OSError):
                os.utime(self.locks.file.fd)


def entry_lock(key: Key) -> int:
    """The number of the lock that is held while a key's sample is decoded."""
    return 16 + key if isinstance(key, int) else (1 << 40) + int.from_bytes(key[8:15], "little")


def _subfolders(parent: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        with os.scandir(parent) as entries:
            return sorted(
                Path(e.path) for e in entries if pattern.fullmatch(e.name) and e.is_dir(follow_symlinks=False)
            )
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_cache(path: Path) -> bool:
    """Whether we wrote this folder: it has our kind of name and our manifest, whole or damaged."""
    if not _CACHE_NAME.fullmatch(path.name):
        return False
    with contextlib.suppress(OSError):
        if b'"tool": "worker-cache"' in files.File.open(path / manifests.NAME, writable=False).read(0, 200):
            return True
    with contextlib.suppress(OSError):
        names = set(os.listdir(path))
        return LOCK_FILE in names and (names >= set(mmap_store.FILES) or "data.mdb" in names)
    return False


def caches_in(root: Path) -> list[Path]:
    """The caches directly inside `root`. Links are not followed."""
    return list(filter(is_cache, _subfolders(root, _CACHE_NAME)))


def recordings_in(path: Path) -> list[Path]:
    return _subfolders(path, _RECORDING_NAME)


def readable_manifests(root: Path) -> dict[Path, Manifest]:
    found = {}
    for path in caches_in(root):
        with contextlib.suppress(OSError, CacheError):
            found[path] = manifests.read(path)
    return found


def size_of(path: Path) -> int:
    """Bytes that a cache takes on disk, with its recordings."""
    size = sum(map(size_of, recordings_in(path)))
    for name in _OUR_FILES:
        with contextlib.suppress(OSError):
            size += files.disk_usage((path / name).lstat())
    return size


def last_used(path: Path) -> float:
    for name in (LOCK_FILE, manifests.NAME, ""):
        with contextlib.suppress(OSError):
            return (path / name).lstat().st_mtime
    return 0.0


def in_use(path: Path) -> bool:
    return may_be_in_use(path / LOCK_FILE) or bool(leases.is_claimed(path / manifests.NAME))


def claim(path: Path) -> leases.Claim | None:
    """Shows that a cache is in use while none of its files is open."""
    try:
        return leases.Claim(path / manifests.NAME)
    except OSError:  # it has been cleared
        return None


def remove(path: Path) -> None:
    """Delete our files, and the folder if that empties it. Open files are unlinked, never cut, so readers are safe."""
    for recording in recordings_in(path):
        remove(recording)
    with contextlib.suppress(FileNotFoundError), locked_folder(path):
        with contextlib.suppress(FileNotFoundError, DamageError):
            manifests.read(path)  # refuses a newer format
        for name in _OUR_FILES:
            if (path / name).is_file() and not (path / name).is_symlink():
                (path / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            path.rmdir()
