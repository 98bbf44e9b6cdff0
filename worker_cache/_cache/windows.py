"""Lets a transform take a small part of a large sample at the cost of that part.

The record is mapped copy-on-write, so the transform may do anything with it. Afterwards, whatever its result still
refers to is copied out.
"""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from worker_cache._codec import arrays, images
from worker_cache._reflection import objects, origins

_DEEPEST = 5


class Windows:
    """The large records of one read."""

    def __init__(self) -> None:
        #: Each mapping, with its first and its last address.
        self._mappings: list[tuple[weakref.ref[Any], int, int]] = []

    def __bool__(self) -> bool:
        return bool(self._mappings)

    def add(self, memory: arrays.Bytes) -> memoryview:
        """Take in the private mapping of a record, and return its bytes."""
        self._mappings.append((weakref.ref(memory.base), memory.ctypes.data, memory.ctypes.data + len(memory)))
        return memory.view(arrays.CopyOnWrite).data

    def copied_out(self, value: Any) -> Any:
        """A copy of an array or a tensor that lies in a mapping. Any other value as it is."""
        if isinstance(value, np.ndarray):
            return value.copy(order="K") if self._holds(value.ctypes.data) else value
        is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
        return value.clone() if is_dense and not value.requires_grad and self._holds(value.data_ptr()) else value

    def _holds(self, address: int) -> bool:
        # The address of a mapping that is gone may have been given to something else.
        return any(first <= address <= last and memory() is not None for memory, first, last in self._mappings)

    def close(self, results: list[Any]) -> None:
        """Call this once nothing but the results can refer to a mapping."""
        if any(memory() is not None for memory, _, _ in self._mappings):
            self._copy_inside(results)
        # A mapping that is still referred to, from where we cannot see, must no longer follow the file.
        for reference, _, _ in self._mappings:
            if (memory := reference()) is not None:
                memory[:: mmap.PAGESIZE] += 0

    def _copy_inside(self, results: list[Any]) -> None:
        """For objects of any class, such as a `BatchFeature`, which cannot be rebuilt and so are changed in place."""
        for value in objects.reachable([results], objects.data_in, deepest=_DEEPEST):
            if images.is_image(value) and (value.readonly or hasattr(value, "fp")):
                value.im, value.readonly = value.copy().im, 0
            holder: Any = value if isinstance(value, (dict, list)) else origins.own_dict(value)
            for key, member in list(holder.items() if isinstance(holder, Mapping) else enumerate(holder)):
                if (copy := self.copied_out(member)) is not member:
                    holder[key] = copy
