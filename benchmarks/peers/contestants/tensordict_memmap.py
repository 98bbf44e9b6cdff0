"""tensordict's memory-mapped tensors.

A column has one shape, so the audio is stored padded to the longest clip, with the lengths beside it. Strings are a
NonTensorStack, which is loaded into RAM.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import torch
from tensordict import NonTensorStack, TensorDict

from ..augment import Augment
from ..decoded import Decoded
from ..workloads import Batch, Sample
from .base import Contestant

# `tensordict[indices]` copies element by element, so for rows above this size it is quicker to stack views.
_LARGE_ROW_BYTES = 16_384


class Indexed(Contestant):
    """`tensordict[indices]` for small samples; views collated one by one for large or augmented ones."""

    def fill(self, decoded: Decoded, folder: Path) -> None:
        columns = {
            f"field{number}": NonTensorStack(*column) if column.dtype == object else torch.from_numpy(column)
            for number, column in enumerate(decoded.columns())
        }
        TensorDict(columns, batch_size=[len(decoded)]).memmap(str(folder))
        self.names = list(columns)
        self.table = TensorDict.load_memmap(folder)
        # Plain views of the maps: indexing a MemoryMappedTensor costs tens of microseconds a call.
        self.columns = [
            column.as_subclass(torch.Tensor) if isinstance(column, torch.Tensor) else list(column)
            for column in (self.table[name] for name in self.names)
        ]

    def loader(self, workers: int, augment: Augment | None) -> Iterable[Batch]:
        if augment or self.workload.ragged or self.data.decoded.path.stat().st_size > self.count * _LARGE_ROW_BYTES:
            return super().loader(workers, augment)
        return self.batch_loader(self._index, workers, augment)

    def read(self, index: int) -> Sample:
        if self.workload.ragged:
            waves, labels, lengths = self.columns
            return waves[index, : lengths[index]], int(labels[index])
        return self.workload.pack([column[index] for column in self.columns])

    def _index(self, indices: list[int]) -> Batch:
        rows = self.table[torch.tensor(indices)]
        values = (rows[name] for name in self.names)
        return self.workload.pack([value if isinstance(value, torch.Tensor) else list(value) for value in values])


class Selected(Indexed):
    """The same files, gathered with `torch.index_select` in place of tensordict's own indexing: a memcpy per row."""

    def loader(self, workers: int, augment: Augment | None) -> Iterable[Batch]:
        return self.batch_loader(self._select, workers, augment)

    def _select(self, indices: list[int]) -> Batch:
        index = torch.tensor(indices)
        columns = self.columns
        if self.workload.ragged:
            waves, labels, lengths = columns
            columns = [waves[:, : lengths[index].max()], labels, lengths]
        return self.workload.pack(
            [c.index_select(0, index) if isinstance(c, torch.Tensor) else [c[i] for i in indices] for c in columns]
        )
