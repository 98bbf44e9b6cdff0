"""The collate function that our loader gives torch. In a worker it returns a parcel that unpickles as the batch."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils import collate as torch_collate

from worker_cache._codec import arrays, pickling
from worker_cache._errors import LoaderError
from worker_cache._system.allocator import keep_freed_memory
from worker_cache._transport import arena, sharing
from worker_cache._transport.landing import Landing

#: Below this many bytes, the queue's pipe is the faster way.
_SMALL = 16 << 10
_CALLERS = ("fetch", "_worker_loop")


class Parcel:
    def __init__(self, *recipe: Any) -> None:
        self._recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe[0], self._recipe[1:]


class ArenaCollate:
    """Wraps a `collate_fn`. Frameworks that rebuild a loader keep its `collate_fn`, and so keep the arena."""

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
        # Only the fetcher of torch's worker loop hands the result straight to the queue. Others want the batch itself.
        if get_worker_info() is None or (sys._getframe(1).f_code.co_name, sys._getframe(2).f_code.co_name) != _CALLERS:
            return self.__wrapped__(samples)
        landing = samples if isinstance(samples, Landing) else None
        slot = prepare_worker(os.getpid()).free_slot() if landing is None else landing.slot
        if self.__wrapped__ is default_collate and _stacks_as_usual():
            # Straight into the slot. Other collate functions may keep what they stack, so theirs is copied.
            stack = functools.partial(_stack, slot=slot, landing=landing)
            rules: Any = {**torch_collate.default_collate_fn_map, torch.Tensor: stack}
            return _pack(
                torch_collate.collate(samples if landing is None else list(samples), collate_fn_map=rules), slot
            )
        return _pack(self.__wrapped__(samples), slot)


@functools.cache
def prepare_worker(pid: int) -> arena.Arena:
    """Set up the worker with this process id, once."""
    sharing.stand_down()
    keep_freed_memory()
    gc.freeze()  # a collection would visit, and so copy, every object inherited from the parent
    # In a worker, torch's own rule stacks into a new segment of /dev/shm.
    if inspect.unwrap(torch_collate.default_collate_fn_map[torch.Tensor]) is torch_collate.collate_tensor_fn:
        torch_collate.default_collate_fn_map[torch.Tensor] = _stack
    return arena.Arena()


def _stacks_as_usual() -> bool:
    return torch_collate.default_collate_fn_map[torch.Tensor] is _stack


def land(samples: Iterator[Any], length: int) -> list[Any]:
    """A worker's samples as a list, for the default collation and nothing else."""
    slot = prepare_worker(os.getpid()).free_slot() if length and _stacks_as_usual() else None
    return list(samples) if slot is None else Landing(slot, length).collect(samples)


def _stack(
    batch: Any, *, collate_fn_map: Any = None, slot: arena.Slot | None = None, landing: Landing | None = None
) -> Any:
    if landing is not None and (stacked := landing.stacked(batch)) is not None:
        return stacked
    first = batch[0]
    if first.is_nested or first.layout is not torch.strided or first.is_quantized:
        return torch_collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    shape = (len(batch), *first.shape)
    size = len(batch) * first.numel() * first.element_size()
    out = None
    if slot is not None and size >= _SMALL and arrays.is_plain(first):
        with contextlib.suppress(OSError):
            out = arrays.tensor_maker(first.dtype, shape, None)(slot.take(size))
    return torch.stack(batch, 0, out=first.new_empty(shape) if out is None else out)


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
            return Parcel(arena.receive, slot.address, extents)
    return Parcel(arena.receive_by_value, bytes(stream), list(map(bytearray, buffers)))
