"""Builders for `Fetcher.fetch`: they make a batch's samples, or the collated batch, a field at a time."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.utils.data import default_collate

from worker_cache._cache.fetch import Alike
from worker_cache._codec import columns, rows
from worker_cache._codec.compare import difference
from worker_cache._codec.deserialize import deserialize
from worker_cache._errors import CacheError

_MOST_LAYOUTS = 256


def split_into_samples(records: Alike) -> list[Any] | None:
    """For samples that are dropped together: their arrays do not overlap, but share one allocation."""
    with contextlib.suppress(CacheError, LookupError, TypeError, ValueError):  # a malformed layout, or a lost class
        split = rows.splitter(records.layout)
        return None if split is None else list(split(records.bodies))
    return None


class Gather:
    """Makes the batch that `default_collate` would, without making its samples. Several threads may call it."""

    def __init__(self, *, as_worker: bool) -> None:
        self._as_worker = as_worker
        self._collators: dict[bytes, columns.Collator | None] = {}

    def __call__(self, records: Alike) -> Any:
        try:
            collate = self._collators[records.layout]
        except KeyError:
            if len(self._collators) >= _MOST_LAYOUTS:
                self._collators.clear()
            collate = self._collators[records.layout] = self._proven_collator(records)
        return None if collate is None else collate(records.bodies)

    def _proven_collator(self, records: Alike) -> columns.Collator | None:
        """Compare our collation with the real one once, because torch has rules of its own and users can add more."""
        body = memoryview(bytearray(records.example))
        try:
            collate = columns.collator(records.layout, as_worker=self._as_worker)
            if collate is None:
                return None
            expected = default_collate([deserialize(records.layout, body)] * 2)
            return collate if difference(collate(columns.SeparateBodies([body] * 2)), expected) is None else None
        except Exception:  # the samples will be collated one by one, which raises the error where torch would
            return None
