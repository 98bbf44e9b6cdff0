"""What is measured: the data, its batch size and its collation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from . import sources

Sample = Any  # A flat tuple or dict of tensors, ints and strings.
Batch = Any


def fields(sample: Sample | Batch) -> list[Any]:
    return list(sample.values() if isinstance(sample, dict) else sample)


def pad_collate(samples: Sequence[Sample]) -> Batch:
    """(wave, label) samples as (zero-padded waves, labels, lengths)."""
    waves, labels = zip(*samples, strict=True)
    return pad_sequence(list(waves), batch_first=True), torch.tensor(labels), torch.tensor([len(w) for w in waves])


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    make_source: Callable[[Path, int], Any]
    count: int
    # The slowest contestants read only this many samples, or they would take most of the run.
    slow_count: int
    batch_size: int
    augmented: bool = False
    ragged: bool = False
    keys: tuple[str, ...] | None = None

    @property
    def collate(self) -> Callable[[Any], Batch]:
        return pad_collate if self.ragged else default_collate

    def pack(self, values: Iterable[Any]) -> Sample | Batch:
        """The inverse of `fields`."""
        return dict(zip(self.keys, values, strict=True)) if self.keys else tuple(values)

    def scaled(self, scale: float) -> Workload:
        """The same workload with `scale` times the samples, in whole batches."""

        def resize(count: int) -> int:
            return max(2, round(count * scale / self.batch_size)) * self.batch_size

        return replace(self, count=resize(self.count), slow_count=resize(self.slow_count))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "large",
            "JPEG photographs, 224 px",
            partial(sources.photographs, size=224),
            count=2048,
            slow_count=512,
            batch_size=64,
            augmented=True,
        ),
        Workload(
            "small",
            "Small images, 32 px",
            partial(sources.photographs, size=32),
            count=16384,
            slow_count=2048,
            batch_size=256,
            augmented=True,
        ),
        Workload(
            "audio", "Ragged audio, padded", sources.clips, count=1024, slow_count=512, batch_size=32, ragged=True
        ),
        Workload(
            "dicts",
            "Dicts with strings",
            sources.documents,
            count=8192,
            slow_count=1024,
            batch_size=128,
            keys=("id", "text", "tokens", "label"),
        ),
    )
}
