"""One epoch, for its time or for its memory."""

from __future__ import annotations

import contextlib
import mmap
import time
from collections.abc import Iterable

import numpy as np
import psutil
import torch

from .workloads import Batch, fields

_MEMORY_SAMPLES = 4


def materialise(batch: Batch) -> None:
    """Read a byte of every page, so that a lazy view or an untouched shared mapping pays what a trainer would."""
    for value in fields(batch):
        if isinstance(value, torch.Tensor):
            value.numpy().ravel().view(np.uint8)[:: mmap.PAGESIZE].tobytes()


def epoch_seconds(batches: Iterable[Batch]) -> float:
    start = time.perf_counter()
    for batch in batches:
        materialise(batch)
    return time.perf_counter() - start


def epoch_pss(batches: Iterable[Batch], count: int) -> int:
    """The peak PSS in bytes of this process and its descendants, sampled through an epoch of `count` batches."""
    peak = 0
    for number, batch in enumerate(batches, 1):
        materialise(batch)
        if number % max(1, count // _MEMORY_SAMPLES) == 0:
            peak = max(peak, _tree_pss())
    return peak


def _tree_pss() -> int:
    total = 0
    root = psutil.Process()
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total
