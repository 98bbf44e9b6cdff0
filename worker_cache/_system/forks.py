"""Lets objects that hold locks or handles take part in a fork."""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from typing import Any

#: Guards this process's tables of open files. It is held across a fork, so a child never sees one half updated.
registry_lock = threading.RLock()

_members: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_PATIENCE = 0.02


class _Forking(threading.local):
    """What a thread holds while it forks."""

    def __init__(self) -> None:
        self.locks: list[Any] = []
        self.members: list[ForkAware] = []


_forking = _Forking()


class ForkAware:
    """Base for objects with per-process state. `mutex` is held across every fork."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        with registry_lock:
            _install_hooks()
            _members.add(self)

    def before_fork(self) -> None:
        """Runs in the parent, with `mutex` held."""

    def after_fork(self) -> None:
        """Runs in the child."""


@functools.cache
def _install_hooks() -> None:
    # On first use, because importing the package must change nothing.
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume_child)


def _pause() -> None:
    # Another thread may hold one of the locks and wait for a second. So wait only briefly, then give them all back.
    while not _take_all_locks():
        time.sleep(_PATIENCE)
    for member in _forking.members:
        member.before_fork()


def _take_all_locks() -> bool:
    registry_lock.acquire()
    _forking.locks, _forking.members = [registry_lock], list(_members)
    for member in _forking.members:
        if not member.mutex.acquire(timeout=_PATIENCE):
            _resume()
            return False
        _forking.locks.append(member.mutex)
    return True


def _resume() -> None:
    _forking.members = []
    while _forking.locks:
        _forking.locks.pop().release()


def _resume_child() -> None:
    for member in _forking.members:
        member.after_fork()
    _resume()
