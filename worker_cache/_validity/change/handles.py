"""The open files and pipes that a dataset holds, and what becomes of them in a forked worker."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import socket
import subprocess
from collections.abc import Callable, Iterable
from typing import Any

from worker_cache._reflection import objects, origins
from worker_cache._system import offsets
from worker_cache._system.forks import ForkAware

_MOST_OBJECTS, _MOST_ITEMS = 5000, 64


class Handles(ForkAware):
    def __init__(self, roots: Callable[[], Iterable[Any]]) -> None:
        """`roots` gives the values that decoding reads."""
        self._roots = roots
        self._read_only_files = offsets.separate_offsets()
        self._descriptors: list[int] = []
        self._offsets: list[offsets.Offset] = []
        #: What this process still reads jointly with its parent. None once it has looked and found nothing.
        self._inherited: set[tuple[int, int]] = set()
        super().__init__()

    def before_fork(self) -> None:
        self._descriptors = _descriptors_in(self._roots())
        # A file that is open for writing too may be a shared log, so only the dataset's own get another offset.
        self._offsets = offsets.offsets_of(self._descriptors, os.O_RDWR)

    def after_fork(self) -> None:
        still_shared = [each.fd for each in self._offsets if not each.separate()]
        self._inherited = offsets.inodes_of(self._descriptors, only_pipes=True) | offsets.inodes_of(still_shared)

    def has_pipe(self) -> bool:
        """Whether decoding may read a pipe or a socket that is open in this process."""
        return bool(offsets.inodes_of(_descriptors_in(self._roots()), only_pipes=True))

    def shares_a_pipe(self) -> bool:
        """Whether this process inherited one, and has not put its own in its place, as a `worker_init_fn` can."""
        if self._inherited:
            self._inherited &= offsets.inodes_of(_descriptors_in(self._roots()))
        return bool(self._inherited)


def _descriptors_in(roots: Iterable[Any]) -> list[int]:
    """The descriptors of the readable files, pipes and sockets that are near these objects."""
    found = []
    for value in itertools.islice(objects.reachable(roots, _members), _MOST_OBJECTS):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # it is closed, or has no descriptor
            if issubclass(type(value), socket.socket) or (issubclass(type(value), io.IOBase) and value.readable()):
                found.append(value.fileno())
    return found


def _members(value: Any) -> list[Any]:
    if issubclass(type(value), subprocess.Popen):
        return [getattr(value, "stdout", None)]
    try:
        return [] if origins.is_service(value) else objects.members_of(value, _MOST_ITEMS)
    except (OSError, ValueError):  # a file that cannot say whether it is readable
        return []
