"""Takes the names of multiprocessing's semaphores out of /dev/shm once nobody needs them."""

import multiprocessing.util
from collections.abc import Iterable
from multiprocessing.synchronize import SemLock


def unlink_semaphores(channels: Iterable[object]) -> None:
    """Unlink the semaphores in these queues and events. Every child must have opened them already.

    Under spawn and forkserver they keep a name until exit, and `kill -9` of a whole job would leave those behind.
    """
    names = {name for channel in channels for name in _names(channel, depth=2)}
    for finalizer in list(getattr(multiprocessing.util, "_finalizer_registry", {}).values()):
        if finalizer._callback is getattr(SemLock, "_cleanup", None) and finalizer._args[0] in names:
            finalizer()


def _names(holder: object, depth: int) -> list[str]:
    if isinstance(holder, SemLock):
        return [vars(holder)["_semlock"].name]
    members = getattr(holder, "__dict__", {}).values() if depth else ()
    return [name for member in members for name in _names(member, depth - 1)]
