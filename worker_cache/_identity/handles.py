"""The open files and pipes that a dataset holds, and what becomes of them in a forked worker."""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import os
import socket
import subprocess
import types
from collections.abc import Callable, Iterable
from typing import Any

from worker_cache._codec.classes import attributes
from worker_cache._identity import origins, released
from worker_cache._identity.tables import SCALARS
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
    seen: dict[int, object] = {}
    pending = collections.deque(roots)
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.popleft()
        if value is None or issubclass(type(value), SCALARS) or id(value) in seen:
            continue
        seen[id(value)] = value
        # A handle may be closed or have no descriptor, and another thread may be changing a container.
        with contextlib.suppress(OSError, ValueError, RuntimeError, AttributeError):
            if issubclass(type(value), socket.socket) or (issubclass(type(value), io.IOBase) and value.readable()):
                found.append(value.fileno())
            else:
                pending.extend(_members(value))
    return found


def _members(value: Any) -> Iterable[Any]:
    cls = type(value)
    if issubclass(cls, subprocess.Popen):
        return [value.stdout]
    if cls is types.GeneratorType:
        return list(value.gi_frame.f_locals.values())
    if cls is types.MethodType:
        return [value.__self__]
    if cls is types.FunctionType:
        return origins.closure_values(value)
    if issubclass(cls, (dict, list, tuple)):
        items = dict.values(value) if issubclass(cls, dict) else value if cls in (list, tuple) else ()
        return list(itertools.islice(items, _MOST_ITEMS))
    if cls is types.ModuleType or origins.is_service(value):
        return ()
    return [origins.own_dict(value).get("dataset")] if released.is_ours(cls.__module__) else attributes(value).values()
