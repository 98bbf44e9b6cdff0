"""Keeps the number of caches that a process has open within its limit on open files."""

from __future__ import annotations

import weakref
from typing import Protocol

from worker_cache._system import limits
from worker_cache._system.forks import registry_lock

#: An open cache takes up to five descriptors. The other three are left to the program.
_DESCRIPTORS_FOR_EACH, _SPARE, _FEWEST = 8, 32, 4


class Holder(Protocol):
    def let_go(self) -> None:
        """Drop the folder. Its files close once no thread is reading it, and the next read opens it again."""


#: By `id`, in the order of their opening.
_holders: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()


def make_room_for(holder: Holder) -> None:
    most = max((limits.file_limits()[0] - _SPARE) // _DESCRIPTORS_FOR_EACH, _FEWEST)
    with registry_lock:
        _holders.pop(id(holder), None)
        # Under a shuffle over many shards, the oldest is as good a choice as any.
        oldest = [_holders.pop(key, None) for key in list(_holders)[: max(len(_holders) + 1 - most, 0)]]
        _holders[id(holder)] = holder
    for each in oldest:
        if each is not None:
            each.let_go()
