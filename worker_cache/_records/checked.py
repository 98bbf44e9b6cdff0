"""Remembers the records that have passed their checksum, for all the processes of a run.

Any process may write a row at any time, with no lock. A row's last word makes a weighted sum of the row come out as
the tag of its file plus its key. So a row that is half written, that belongs to another key, or that dates from before
the last write to its file, reads as unknown.
"""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker_cache._records.rows import Numbers, Rows
from worker_cache._records.shared_state import SharedState
from worker_cache._records.stores.protocol import NAMED_KEYS, Key, halves_of
from worker_cache._system.shared_blocks import Area

_WEIGHTS = np.array([0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB, 0x2545F4914F6CDD1D, 1], np.int64)
#: Beyond the most, samples share rows, and are checksummed again when another has taken their row.
_FEWEST_ROWS, _MOST_ROWS = 1 << 16, 1 << 26


class Names(NamedTuple):
    """What the records of a batch go by."""

    caches: Numbers | int
    #: A number for each key. Two named keys may share one.
    keys: Numbers
    #: These choose the rows. They are the samples' positions in their datasets if they can be, which never collide.
    positions: Numbers

    @classmethod
    def of(cls, rows: Rows) -> Names:
        numbers = _numbers(rows.keys)
        return cls(rows.caches, numbers, rows.arguments if isinstance(rows.arguments, np.ndarray) else numbers)

    def at(self, places: list[int]) -> Names:
        caches = self.caches if isinstance(self.caches, int) else self.caches[places]
        return Names(caches, self.keys[places], self.positions[places])


def _numbers(keys: Sequence[Key] | NDArray[Any]) -> Numbers:
    if isinstance(keys, np.ndarray):
        return halves_of(keys)[:, 0] if keys.dtype == NAMED_KEYS else keys
    try:
        return np.frombuffer(array.array("q", keys), np.int64)  # type: ignore[type-var]
    except TypeError:
        numbers = [key if isinstance(key, int) else int.from_bytes(key[:8], "little", signed=True) for key in keys]
        return np.array(numbers, np.int64)


class CheckedRecords:
    """Rows take memory once they are used.

    A row has the record's offset and length, a digest of its layout, a digest of its bytes if it may move while it
    is read or else 0, and the last word.
    """

    def __init__(self, shared: SharedState, lengths: list[int]) -> None:
        self._first_rows = np.cumsum([0, *lengths])
        size = min(max(1 << int(self._first_rows[-1]).bit_length(), _FEWEST_ROWS), _MOST_ROWS)
        self._mask = size - 1
        memory = shared.area(Area.CHECKED_RECORDS, size * _WEIGHTS.nbytes)
        self._table: Numbers = memory.view(np.int64).reshape(size, len(_WEIGHTS))

    def _slots(self, names: Names) -> Numbers:
        slots: Numbers = (names.positions + self._first_rows[names.caches]) & self._mask
        return slots

    def look_up(self, names: Names, tags: Numbers) -> tuple[Numbers, NDArray[np.bool_]]:
        """A row for each record, and whether the row is true. `tags` has one for the data file of each cache."""
        rows = self._table.take(self._slots(names), axis=0)
        return rows, rows.dot(_WEIGHTS) == names.keys + tags[names.caches]

    def add(self, names: Names, tags: Numbers, columns: list[tuple[int, int, int, int]]) -> None:
        rows = np.empty((len(columns), len(_WEIGHTS)), np.int64)
        rows[:, :-1] = np.array(columns, np.uint64).view(np.int64)
        rows[:, -1] = names.keys + tags[names.caches] - rows[:, :-1].dot(_WEIGHTS[:-1])
        self._table[self._slots(names)] = rows

    def forget(self, names: Names) -> None:
        self._table[self._slots(names)] = 0
