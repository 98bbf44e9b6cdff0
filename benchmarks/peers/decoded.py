"""The source decoded once into a file, for every cache to fill from. Filling is not timed."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .workloads import Sample, Workload, fields


def to_arrays(sample: Sample) -> list[Any]:
    """The sample's fields with NumPy arrays for tensors, which pickle many times faster."""
    return [value.numpy() if isinstance(value, torch.Tensor) else value for value in fields(sample)]


def to_sample(values: Iterable[Any], workload: Workload) -> Sample:
    """The inverse of `to_arrays`, without a copy."""
    return workload.pack([torch.from_numpy(value) if isinstance(value, np.ndarray) else value for value in values])


@dataclass(frozen=True)
class Decoded:
    """A dataset equal to the source. It keeps nothing mapped or loaded, so it adds nothing to a contestant's memory."""

    path: Path
    offsets: list[int]
    workload: Workload

    @classmethod
    def write(cls, samples: Iterable[Sample], path: Path, workload: Workload) -> Decoded:
        offsets = []
        with path.open("wb") as file:
            for sample in samples:
                offsets.append(file.tell())
                pickle.dump(to_arrays(sample), file, protocol=5)
        return cls(path, offsets, workload)

    def head(self, count: int) -> Decoded:
        return Decoded(self.path, self.offsets[:count], self.workload)

    def arrays(self, index: int) -> list[Any]:
        with self.path.open("rb") as file:
            file.seek(self.offsets[index])
            return pickle.load(file)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> Sample:
        return to_sample(self.arrays(index), self.workload)

    def all_arrays(self) -> Iterator[list[Any]]:
        return map(self.arrays, range(len(self)))

    def columns(self) -> list[np.ndarray]:
        """One array per field. Ragged waves are zero-padded to the longest, with their lengths in a last column."""
        first = self.arrays(0)
        if self.workload.ragged:
            lengths = np.array([len(values[0]) for values in self.all_arrays()])
            first[0] = np.zeros(lengths.max(), first[0].dtype)
        columns = [
            np.zeros((len(self), *np.shape(value)), object if isinstance(value, str) else np.asarray(value).dtype)
            for value in first
        ]
        for row, values in enumerate(self.all_arrays()):
            for column, value in zip(columns, values, strict=True):
                if isinstance(value, np.ndarray):
                    column[row, : len(value)] = value
                else:
                    column[row] = value
        return [*columns, lengths] if self.workload.ragged else columns
