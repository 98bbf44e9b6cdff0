"""Temporary caches: shared by one launch, removed by the last one out, and reclaimed after a kill."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import tempfile
import weakref
from pathlib import Path

from worker_cache._compat.folders import TEMPORARY_SUFFIX, has_lock_as_lease
from worker_cache._errors import CacheError
from worker_cache._records.disk import folder
from worker_cache._system import leases, processes
from worker_cache._system.locks import locked_folder, may_be_in_use

_LEASE = "lease"
_NAME = re.compile(r"run-[\w.]+-[0-9a-f]{16}(\.2)?")
#: The leases of this process, or of the one that forked it.
_held: weakref.WeakSet[Lease] = weakref.WeakSet()


def home() -> Path:
    """The folder that holds this user's temporary caches."""
    base = os.environ.get("WORKER_CACHE_DIR") or tempfile.gettempdir()
    return Path(base).expanduser().resolve() / f"worker-cache-{os.getuid()}"


def directory(digest: str) -> Path:
    """The `cache_dir` that every process of this launch derives for one thing to cache."""
    return home() / f"run-{processes.launch_name()}-{digest[:16]}{TEMPORARY_SUFFIX}"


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
            (path / _LEASE).touch(0o600)
            claim = leases.Claim(path / _LEASE)
        self.name = path.name
        self.release = weakref.finalize(self, _release, path, claim, os.getpid())
        _held.add(self)


def _own_names() -> set[str]:
    return {lease.name for lease in list(_held) if lease.release.alive}


def leftovers(root: Path) -> list[Path]:
    """Temporary caches that no live process holds. Where locks fail, there is no telling, and so there are none."""
    with contextlib.suppress(OSError):
        others = (root / name for name in sorted(set(os.listdir(root)) - _own_names()) if _NAME.fullmatch(name))
        return [path for path in others if not path.is_symlink() and _is_leased(path) is False]
    return []


def _is_leased(path: Path) -> bool | None:
    return may_be_in_use(path / _LEASE) if has_lock_as_lease(path) else leases.is_claimed(path / _LEASE)


def _release(path: Path, claim: leases.Claim, owner: int) -> None:
    if os.getpid() != owner:  # a forked child has a copy of the lease, but not its claim
        return
    # Leave before looking, so that of two ranks that exit together at least one sees nobody else.
    claim.give_up()
    is_leased = _is_leased(path)
    if is_leased is None:
        # Without locks, only the process that began the launch can take itself for the last.
        is_leased = path.name in _own_names() or not processes.began_the_launch()
    if not is_leased:
        _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError, CacheError):
        for cache in path.iterdir():
            if cache.is_dir() and not cache.is_symlink():
                folder.remove(cache)
        (path / _LEASE).unlink(missing_ok=True)
        path.rmdir()
