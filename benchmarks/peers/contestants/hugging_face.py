"""Hugging Face datasets: a mapped Arrow file, read a batch at a time in the "arrow" format.

Arrays are binary columns. Arrow joins a batch's rows in one copy and torch wraps that buffer, which is several times
faster than the "numpy" and "torch" formats.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch

from ..augment import Augment
from ..decoded import Decoded
from ..workloads import Batch
from .base import Contestant

datasets.disable_progress_bars()
# Arrow marks its buffers read-only, and nothing here writes to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


class HuggingFace(Contestant):
    def fill(self, decoded: Decoded, folder: Path) -> None:
        self.first = decoded.arrays(0)
        columns = {
            str(number): [value.tobytes() if isinstance(value, np.ndarray) else value for value in column]
            for number, column in enumerate(zip(*decoded.all_arrays(), strict=True))
        }
        datasets.Dataset.from_dict(columns).save_to_disk(folder)
        self.dataset = datasets.load_from_disk(folder).with_format("arrow")
        # The table that was just written must not count as this contestant's memory.
        pa.default_memory_pool().release_unused()

    def loader(self, workers: int, augment: Augment | None) -> Iterable[Batch]:
        if augment or self.workload.ragged:
            return self.batch_loader(partial(self._collate_rows, augment), workers, augment)
        return self.batch_loader(self._join_columns, workers, augment)

    def _join_columns(self, indices: list[int]) -> Batch:
        return self.workload.pack(map(_joined, self.dataset[indices].columns, self.first))

    def _collate_rows(self, augment: Augment | None, indices: list[int]) -> Batch:
        samples = zip(*map(_rows, self.dataset[indices].columns, self.first), strict=True)
        return self.workload.collate(list(map(augment, samples) if augment else samples))


def _joined(column: pa.ChunkedArray, like: Any) -> torch.Tensor | list[str]:
    array = column.combine_chunks()
    if isinstance(like, str):
        return array.to_pylist()
    if isinstance(like, np.ndarray):
        values = np.frombuffer(array.buffers()[2], like.dtype, count=len(array) * like.size)
        return torch.from_numpy(values.reshape(-1, *like.shape))
    return torch.from_numpy(array.to_numpy())


def _rows(column: pa.ChunkedArray, like: Any) -> list[Any]:
    """Each row's value, with arrays as views of the mapped file."""
    if not isinstance(like, np.ndarray):
        return column.to_pylist()
    shape = (-1, *like.shape[1:])
    return [torch.from_numpy(np.frombuffer(chunk[0].as_buffer(), like.dtype).reshape(shape)) for chunk in column.chunks]
