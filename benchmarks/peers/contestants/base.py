"""What every contestant provides, and the loader arguments that they all get."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from ..augment import Augment
from ..decoded import Decoded
from ..workloads import Batch, Sample, Workload


@dataclass(frozen=True)
class Data:
    workload: Workload
    source: Any
    decoded: Decoded


class Contestant:
    """Fills its cache when it is made. Most need only `fill` and `read`."""

    def __init__(self, data: Data, folder: Path) -> None:
        self.data = data
        self.workload = data.workload
        self.count = len(data.decoded)
        self.fill(data.decoded, folder)

    def fill(self, decoded: Decoded, folder: Path) -> None:
        raise NotImplementedError

    def read(self, index: int) -> Sample:
        raise NotImplementedError

    def loader(self, workers: int, augment: Augment | None) -> Iterable[Batch]:
        return DataLoader(_Samples(self.read, self.count, augment), **self.arguments(workers, augment))

    def batch_loader(
        self, read_batch: Callable[[list[int]], Batch], workers: int, augment: Augment | None
    ) -> Iterable[Batch]:
        """torch's loader over a function that reads and collates a whole batch."""
        arguments = self.arguments(workers, augment) | {"collate_fn": _unchanged}
        return DataLoader(_Batches(read_batch, self.count), **arguments)

    def arguments(self, workers: int, augment: Augment | None) -> dict[str, Any]:
        return {
            "batch_size": self.workload.batch_size,
            "shuffle": True,
            "collate_fn": self.workload.collate,
            "num_workers": workers,
            # Without a transform everyone is shown at their best. The augmented scenario keeps torch's default.
            "persistent_workers": workers > 0 and augment is None,
        }


@dataclass
class _Samples:
    read: Callable[[int], Sample]
    count: int
    augment: Augment | None

    def __len__(self) -> int:
        return self.count

    def __getitems__(self, indices: list[int]) -> list[Sample]:
        # `map` keeps this adapter from costing a peer a Python call per sample.
        samples = map(self.read, indices)
        return list(map(self.augment, samples) if self.augment else samples)


@dataclass
class _Batches:
    read_batch: Callable[[list[int]], Batch]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitems__(self, indices: list[int]) -> Batch:
        return self.read_batch(indices)


def _unchanged(batch: Batch) -> Batch:
    return batch
