"""Lets objects that hold locks or handles take part in a fork."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from worker_cache._system.finalizers import WeakSet
from worker_cache._system.interrupts import Mutex

#: Guards this process's tables of open files. It is held across a fork, so a child never sees one half updated.
registry_lock = Mutex()

_members: WeakSet[ForkAware] = WeakSet()
_PATIENCE = 0.02


class _Forking(threading.local):
    #: Releases the locks that this thread has taken for a fork. It runs no Python code, so no Ctrl-C can stop it.
    release: Callable[[], object] = int


_forking = _Forking()
_release = functools.partial(operator.methodcaller("release"), _forking)


class ForkAware:
    """Base for objects with per-process state. `mutex` is held across every fork."""

    def __init__(self) -> None:
        self.mutex = Mutex()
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
    os.register_at_fork(before=_pause, after_in_parent=_release, after_in_child=_resume_child)


def _pause() -> None:
    # Another thread may hold one of the locks and wait for a second. So wait only briefly, then give them all back.
    while not _take_all_locks():
        _release()
        time.sleep(_PATIENCE)
    for member in _members.values():
        member.before_fork()


def _take_all_locks() -> bool:
    taken: list[Any] = []
    _forking.release = functools.partial(any, map(operator.methodcaller("release"), taken))

    def take(locks: list[Any]) -> bool:
        count = len(taken)
        # Each lock is taken and noted in one native call, which an interrupt cannot fall into.
        taken.extend(itertools.takewhile(operator.methodcaller("acquire", timeout=_PATIENCE), locks))
        return len(taken) == count + len(locks)

    return take([registry_lock]) and take([member.mutex for member in _members.values()])


def _resume_child() -> None:
    try:
        for member in _members.values():
            member.after_fork()
    finally:
        _release()
