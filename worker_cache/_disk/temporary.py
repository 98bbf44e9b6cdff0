"""Temporary caches: shared by one launch, removed by the last one out, and reclaimed after a kill."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import tempfile
import weakref
from pathlib import Path

from worker_cache._disk import folder
from worker_cache._errors import CacheError
from worker_cache._system import processes
from worker_cache._system.locks import Locks, locked_folder

_LEASE = "lease"
_NAME = re.compile(r"run-[\w.]+-[0-9a-f]{16}")


def home() -> Path:
    """The folder that holds this user's temporary caches."""
    base = os.environ.get("WORKER_CACHE_DIR") or tempfile.gettempdir()
    return Path(base).expanduser().resolve() / f"worker-cache-{os.getuid()}"


def directory(digest: str) -> Path:
    """The `cache_dir` that every process of this launch derives for one thing to cache."""
    return home() / f"run-{processes.launch_name()}-{digest[:16]}"


def make_private(path: Path) -> None:
    """Create a temporary `cache_dir` where no other user can read it or plant files in it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = path.parent.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise CacheError(
            f"{path.parent} is a link or belongs to another user. Set WORKER_CACHE_DIR to your own folder."
        )
    if found.st_mode & 0o077:
        path.parent.chmod(0o700)
    path.mkdir(mode=0o700, exist_ok=True)


class Lease:
    """Keeps a temporary `cache_dir` until it is released, it is collected or the process exits."""

    def __init__(self, path: Path) -> None:
        make_private(path)
        with locked_folder(path.parent):
            for leftover in leftovers(path.parent):
                _remove(leftover)
            make_private(path)
            locks = Locks.at(path / _LEASE)
            locks.enter()
        self.release = weakref.finalize(self, _release, path, locks, os.getpid())


def leftovers(root: Path) -> list[Path]:
    """Temporary caches that no live process holds."""
    with contextlib.suppress(OSError):
        ours = (path for path in root.iterdir() if _NAME.fullmatch(path.name) and not path.is_symlink())
        return [path for path in ours if not _leased(path)]
    return []


def _leased(path: Path) -> bool:
    try:
        return Locks.at(path / _LEASE, create=False).in_use()
    except OSError:
        return False


def _release(path: Path, locks: Locks, owner: int) -> None:
    if os.getpid() == owner:  # a forked child has a copy of the lease, but not its lock
        # Leave before looking, so that of two ranks that exit together at least one sees nobody else.
        locks.leave()
        if not locks.in_use():
            _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError, CacheError):
        for cache in path.iterdir():
            if cache.is_dir() and not cache.is_symlink():
                folder.remove(cache)
        (path / _LEASE).unlink(missing_ok=True)
        path.rmdir()
