"""The floor and the ceiling: no cache at all, and arrays already in RAM."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from ..augment import Augment
from ..decoded import Decoded
from ..workloads import Batch
from .base import Contestant


class Uncached(Contestant):
    """Decodes the source's files, which are in the page cache."""

    def fill(self, decoded: Decoded, folder: Path) -> None:
        self.read = self.data.source.__getitem__


class Limit(Contestant):
    """One fancy index per field and batch, with no loader or sampler. The audio is padded beforehand."""

    def fill(self, decoded: Decoded, folder: Path) -> None:
        self.columns = decoded.columns()
        self.rng = np.random.default_rng(0)

    def loader(self, workers: int, augment: Augment | None) -> Iterable[Batch]:
        return self

    def __iter__(self) -> Iterator[Batch]:
        for indices in self.rng.permutation(self.count).reshape(-1, self.workload.batch_size):
            if self.workload.ragged:
                waves, labels, lengths = self.columns
                values = [waves[indices, : lengths[indices].max()], labels[indices], lengths[indices]]
            else:
                values = [column[indices] for column in self.columns]
            yield self.workload.pack([v.tolist() if v.dtype == object else torch.from_numpy(v) for v in values])
