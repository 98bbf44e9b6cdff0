"""Keeps the number of caches that a process has open within its limit on open files."""

from __future__ import annotations

import weakref
from typing import Protocol

from worker_cache._system import limits
from worker_cache._system.forks import registry_lock

#: Caches are closed once the process uses this share of its limit. The rest is left to the program and its workers.
_SHARE = 0.6
#: So many stay open whatever else the process holds.
_FEWEST = 4


class Holder(Protocol):
    def save_descriptors(self) -> None:
        """Drop the folder. Its files close once no thread is reading it, and the next read opens it again."""


#: By `id`, in the order of their opening.
_holders: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()


def make_room() -> None:
    if len(_holders) > _FEWEST:
        close_down_to(int(_SHARE * limits.file_limits()[0]))


def make_room_for(holder: Holder) -> None:
    make_room()
    with registry_lock:
        _holders.pop(id(holder), None)
        _holders[id(holder)] = holder


def close_down_to(descriptors: int) -> None:
    """Under a shuffle over many shards, the one that was opened first is as good a choice as any."""
    while len(_holders) > _FEWEST and limits.open_files() > descriptors:
        with registry_lock:
            oldest = _holders.pop(next(iter(_holders), 0), None)
        if oldest is not None:
            oldest.save_descriptors()
