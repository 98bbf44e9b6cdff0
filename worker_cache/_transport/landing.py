"""Moves each large tensor into its row of the batch as soon as its sample is made.

It is still in the processor's cache then, and its memory serves the next sample. Stacking at the end would write the
whole batch to main memory and read it back.
"""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch

from worker_cache._codec import arrays
from worker_cache._transport.arena import Slot

_LARGE = 32 << 10


def _fields(sample: Any) -> list[Any]:
    if type(sample) is dict:
        return list(sample.values())
    return list(sample) if type(sample) in (tuple, list) else []


def _is_large(field: Any) -> bool:
    return arrays.is_plain(field) and field.nbytes >= _LARGE and not field.requires_grad


def _references(box: list[Any], place: int) -> tuple[int, int, int]:
    """How many hold the sample in `box`, one of its tensors, and that tensor's storage."""
    tensor = _fields(box[0])[place]
    storage = tensor.untyped_storage()
    # Memory that NumPy can see is not resizable, and its users cannot be counted.
    users = torch._C._storage_Use_Count(storage._cdata) if storage.resizable() else 0
    return sys.getrefcount(box[0]), sys.getrefcount(tensor), users


class Landing(list[Any]):
    """The samples of one batch. Only what nobody else holds is moved: the rest could change before the stacking."""

    def __init__(self, slot: Slot, length: int) -> None:
        super().__init__()
        self.slot, self._length = slot, length
        self._columns: dict[int, tuple[torch.Tensor, tuple[torch.Tensor, ...]]] = {}

    def collect(self, samples: Iterator[Any]) -> Landing:
        box = [next(samples)]
        with contextlib.suppress(OSError):
            for place in [place for place, field in enumerate(_fields(box[0])) if _is_large(field)]:
                self._open_column(place, _fields(box[0])[place])
        if not self._columns:
            self.extend([*box, *samples])
            return self
        unshared = _references([(torch.empty(1, device="cpu"),)], 0)
        self.append(self._land(box, 0, unshared))
        for row in range(1, self._length):
            box[0] = next(samples)
            self.append(self._land(box, row, unshared))
        return self

    def _open_column(self, place: int, first: torch.Tensor) -> None:
        room = self.slot.take(self._length * first.nbytes)
        batch = arrays.tensor_maker(first.dtype, (self._length, *first.shape), None)(room)
        self._columns[place] = (batch, batch.unbind())

    def _land(self, box: list[Any], row: int, unshared: tuple[int, int, int]) -> Any:
        places = [place for place in self._columns if self._fits(box, place) and _references(box, place) == unshared]
        sample = box[0]
        if not places:
            return sample
        fields = _fields(sample)
        for place in places:
            fields[place] = self._columns[place][1][row].copy_(fields[place])
        return dict(zip(sample, fields, strict=True)) if type(sample) is dict else type(sample)(fields)

    def _fits(self, box: list[Any], place: int) -> bool:
        like = self._columns[place][1][0]
        return any(
            _is_large(x) and (x.shape, x.dtype) == (like.shape, like.dtype) for x in _fields(box[0])[place : place + 1]
        )

    def stacked(self, tensors: Any) -> torch.Tensor | None:
        """The batch of these tensors, if they are all in it already."""
        for batch, rows in self._columns.values():
            if all(map(operator.is_, tensors, rows)):
                return batch
        return None
