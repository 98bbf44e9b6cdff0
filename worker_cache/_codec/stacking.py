"""Has torch's default collation stack tensors into memory that it is given."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate

from worker_cache._codec import arrays
from worker_cache._codec.arrays import Allocate
from worker_cache._torch import loaders

#: A smaller field is quicker to stack into memory of its own.
_SMALL = 16 << 10

_allocate: contextvars.ContextVar[Allocate] = contextvars.ContextVar("allocate", default=None)


def install() -> None:
    """For a worker, where torch's own rule stacks into a new segment of /dev/shm."""
    loaders.replace_stacking(lambda original: functools.partial(_stack, original))


def collate(collate_fn: Callable[[Any], Any], samples: Any, allocate: Allocate) -> Any:
    """Only the default collation gets the memory, which will be used again. The user's code may keep what it stacks."""
    token = _allocate.set(allocate if collate_fn is default_collate else None)
    try:
        return collate_fn(samples)
    finally:
        _allocate.reset(token)


def _stack(torchs_rule: loaders.Rule, batch: Any, **options: Any) -> Any:
    first = batch[0]
    if first.is_nested or first.layout is not torch.strided or first.is_quantized:
        return torchs_rule(batch, **options)
    shape = (len(batch), *first.shape)
    size = len(batch) * first.numel() * first.element_size()
    allocate, out = _allocate.get(), None
    if allocate is not None and size >= _SMALL and arrays.is_plain(first):
        out = arrays.tensor_maker(first.dtype, shape, None)(allocate(size))
    return torch.stack(batch, 0, out=first.new_empty(shape) if out is None else out)
