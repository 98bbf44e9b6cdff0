"""Anonymous shared memory. It has no name in /dev/shm, does not count against it, and dies with its last user."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from worker_cache._system import libc, processes
from worker_cache._system.files import File

_CLOSE_ON_EXEC = 1


class Address(NamedTuple):
    """Where another process of the same user can open a memory file, for as long as its owner keeps it open."""

    pid: int
    fd: int
    name: str

    def open(self) -> File:
        link = f"/proc/{self.pid}/fd/{self.fd}"
        # Process and descriptor numbers are reused, so the name must match before we open anything.
        if os.readlink(link) != f"/memfd:worker-cache-{self.name} (deleted)":
            raise FileNotFoundError(link)
        return File(os.open(link, os.O_RDWR))


def create(name: str) -> tuple[File, Address]:
    # conda-forge builds Python without `os.memfd_create`.
    file = File(libc.call("memfd_create", f"worker-cache-{name}".encode(), _CLOSE_ON_EXEC))
    return file, Address(processes.own_pid(), file.fd, name)


def in_ancestors(prefix: str) -> Iterator[Address]:
    """The memory files whose names start with `prefix` in the processes that started this one, nearest first."""
    marker = "/memfd:worker-cache-"
    for pid in list(processes.lineage())[1:]:
        with contextlib.suppress(OSError):
            for fd in sorted(map(int, os.listdir(f"/proc/{pid}/fd")), reverse=True):
                with contextlib.suppress(OSError):
                    target = os.readlink(f"/proc/{pid}/fd/{fd}")
                    if target.startswith(marker + prefix):
                        yield Address(pid, fd, target.removeprefix(marker).removesuffix(" (deleted)"))


def reachable_from_parent() -> bool:
    """Whether the parent can open our memory files. The permission is mutual, so try it the other way round."""
    with contextlib.suppress(OSError, IndexError):
        folder = f"/proc/{list(processes.lineage())[1]}/fd"
        return bool(os.readlink(f"{folder}/{os.listdir(folder)[0]}"))
    return False
