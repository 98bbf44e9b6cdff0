"""Takes the names of multiprocessing's semaphores out of /dev/shm once nobody needs them."""

import multiprocessing.util
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Event, SemLock


def unlink_semaphores(owner: object) -> None:
    """Unlink the semaphores in the queues and events that `owner` holds. Every child must have opened them already.

    Under spawn and forkserver they keep a name until exit, and `kill -9` of a whole job would leave those behind.
    """
    groups = (member if type(member) is list else [member] for member in vars(owner).values())
    holders = [each for group in groups if group and isinstance(group[0], (Queue, Event)) for each in group]
    names = {name for holder in holders for name in _names(holder, depth=2)}
    for finalizer in list(getattr(multiprocessing.util, "_finalizer_registry", {}).values()):
        if finalizer._callback is getattr(SemLock, "_cleanup", None) and finalizer._args[0] in names:
            finalizer()


def _names(holder: object, depth: int) -> list[str]:
    if isinstance(holder, SemLock):
        return [vars(holder)["_semlock"].name]
    members = getattr(holder, "__dict__", {}).values() if depth else ()
    return [name for member in members for name in _names(member, depth - 1)]
