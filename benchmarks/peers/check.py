"""Compares a contestant's epoch with the source, by a digest of each sample."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import xxhash

from .workloads import Batch, Workload, fields


class WrongOutputError(Exception):
    pass


def digests(batch: Batch, workload: Workload) -> list[int]:
    """A digest of the names, types, shapes and values of each sample, whichever samples share its batch."""
    columns = [value.numpy() if isinstance(value, torch.Tensor) else _strings(value) for value in fields(batch)]
    if workload.ragged:
        waves, _, lengths = columns
        if waves.shape[1] != lengths.max() or any(wave[n:].any() for wave, n in zip(waves, lengths, strict=True)):
            raise WrongOutputError("the waves are not zero-padded to the longest in their batch")
        columns[0] = [wave[:n] for wave, n in zip(waves, lengths, strict=True)]
    names = repr(list(batch) if isinstance(batch, dict) else None).encode()
    result = []
    for row in zip(*columns, strict=True):
        digest = xxhash.xxh3_64(names)
        for value in row:
            digest.update(f"{value.dtype.str}{value.shape}".encode())
            digest.update(value.tobytes())
        result.append(digest.intdigest())
    return result


def _strings(column: Sequence[str]) -> list[np.str_]:
    if not all(isinstance(value, str) for value in column):
        raise WrongOutputError("a field of the batch is neither a tensor nor strings")
    return [np.str_(value) for value in column]


def check_epoch(batches: Iterable[Batch], expected: list[int], workload: Workload) -> None:
    """Raise unless the epoch holds each of the source's samples once, shuffled, in full batches."""
    seen: list[int] = []
    short = 0
    for batch in batches:
        found = digests(batch, workload)
        short += len(found) != workload.batch_size
        seen += found
    if sorted(seen) != sorted(expected):
        missing = len(set(expected) - set(seen))
        raise WrongOutputError(f"got {len(seen)} samples for {len(expected)}, with {missing} missing or changed")
    if seen == expected:
        raise WrongOutputError("the epoch is not shuffled")
    # A loader that gives each worker a share of the data may end every share with a short batch.
    if short * 2 > len(expected) // workload.batch_size + 2:
        raise WrongOutputError(f"{short} batches do not hold {workload.batch_size} samples")
