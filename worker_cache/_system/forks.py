"""Lets objects that hold locks or handles take part in a fork."""

from __future__ import annotations

import functools
import os
import threading
import weakref

#: Guards this process's tables of open files. It is held across a fork, so a child never sees one half updated.
registry_lock = threading.RLock()

_members: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_paused: list[ForkAware] = []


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
    registry_lock.acquire()
    for member in list(_members):
        member.mutex.acquire()
        _paused.append(member)
        member.before_fork()


def _resume() -> None:
    while _paused:
        _paused.pop().mutex.release()
    registry_lock.release()


def _resume_child() -> None:
    for member in _paused:
        member.after_fork()
    _resume()
