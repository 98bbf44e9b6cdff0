"""The collate functions that put a worker's batches into its arena."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import gc
import os
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import get_worker_info

from worker_cache._codec import pickling, stacking
from worker_cache._codec.arrays import Allocate
from worker_cache._errors import LoaderError
from worker_cache._system import processes
from worker_cache._system.allocator import keep_freed_memory
from worker_cache._transport import arena, inbox, sharing

#: Below this many bytes, the queue's pipe is the faster way.
_SMALL = 16 << 10


class Parcel:
    """What a worker puts on its queue. Unpickling it in the parent gives the batch."""

    def __init__(self, receive: Callable[..., Any], *arguments: Any) -> None:
        self._recipe = (receive, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def send(make: Callable[[Allocate], Any]) -> Parcel:
    """Have a batch made in a free slot of this worker, as far as `make` asks for its memory, and pack it."""
    slot = prepare_worker(os.getpid()).free_slot()
    return _pack(make(None if slot is None else slot.take_or_allocate), slot)


def unwrapped(collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The user's own function."""
    return collate_fn.__wrapped__ if isinstance(collate_fn, ArenaCollate) else collate_fn


class Sender:
    """A worker's collate function. It runs the user's, and returns the batch as a parcel."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate_fn = unwrapped(collate_fn)

    def __call__(self, samples: Any) -> Parcel:
        if type(samples) is Parcel:  # the batch maker has collated and packed them
            return samples
        return send(functools.partial(stacking.collate, self._collate_fn, samples))


class ArenaCollate:
    """What our loader shows as its `collate_fn`. It equals the user's function, and does what that does.

    Frameworks that replace our loader with one of their own keep its `collate_fn`. In the workers of such a loader
    this acts as a `Sender`, so they keep the arena too.
    """

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self.__wrapped__ = collate_fn

    @classmethod
    def around(cls, collate_fn: Callable[[Any], Any]) -> ArenaCollate:
        return collate_fn if isinstance(collate_fn, cls) else cls(collate_fn)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__wrapped__":
            vars(self)[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if isinstance(other, ArenaCollate) else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __call__(self, samples: Any) -> Any:
        # Only the function that a worker was started with has its result sent. Other callers want the batch itself.
        if get_worker_info() is not None and processes.was_started_with(self):
            return Sender(self)(samples)
        return self.__wrapped__(samples)


@functools.cache
def prepare_worker(pid: int) -> arena.Arena:
    """Set up the worker with this process id, once."""
    sharing.disable_guard()
    keep_freed_memory()
    gc.freeze()  # a collection would visit, and so copy, every object inherited from the parent
    stacking.install()
    return arena.Arena()


def _pack(batch: Any, slot: arena.Slot | None) -> Parcel:
    # Pickle here and not in the queue's feeder thread, where an error would be printed and the loader would hang.
    try:
        reducers = {**copyreg.dispatch_table, **ForkingPickler._extra_reducers}  # type: ignore[attr-defined]
        stream, buffers = pickling.dumps(batch, reducers=reducers)
    except Exception as error:
        raise LoaderError(
            f"a batch cannot be sent from its worker, because pickling it failed: {error}. "
            "Keep handles, generators, lambdas and local classes out of samples and batches, or use num_workers=0."
        ) from error
    parts = [stream, *buffers]
    if slot is not None and sum(map(len, parts)) >= _SMALL:
        with contextlib.suppress(OSError):
            extents = [slot.place(part) for part in parts]
            slot.seal()
            return Parcel(inbox.receive, os.getpid(), slot.address, extents)
    return Parcel(inbox.receive_by_value, os.getpid(), bytes(stream), list(map(bytearray, buffers)))
