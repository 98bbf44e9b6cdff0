"""Remembers the records that have passed their checksum, for all the processes of a run.

Any process may write a row at any time, with no lock. A row's last word makes a weighted sum of the row come out as
the tag of its file plus its key. So a row that is half written, that belongs to another key, or that dates from before
the last write to its file, reads as unknown.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from worker_cache._records.rows import Numbers
from worker_cache._records.shared_state import SharedState

_WEIGHTS = np.array([0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB, 0x2545F4914F6CDD1D, 1], np.int64)
#: Beyond the most, samples share rows, and are checksummed again when another has taken their row.
_FEWEST_ROWS, _MOST_ROWS = 1 << 16, 1 << 26


class CheckedRecords:
    """A record is named by the number of its cache and a number for its key. Rows take memory once they are used.

    A row has the record's offset and length, a digest of its layout, a digest of its bytes if it may move while it
    is read or else 0, and the last word.
    """

    def __init__(self, shared: SharedState, lengths: list[int]) -> None:
        self._first_rows = np.cumsum([0, *lengths])
        size = min(max(1 << int(self._first_rows[-1]).bit_length(), _FEWEST_ROWS), _MOST_ROWS)
        self._mask = size - 1
        self._table: Numbers = shared.table(size * _WEIGHTS.nbytes).view(np.int64).reshape(size, len(_WEIGHTS))

    def _slots(self, caches: Numbers | int, keys: Numbers) -> Numbers:
        slots: Numbers = (keys + self._first_rows[caches]) & self._mask
        return slots

    def look_up(self, caches: Numbers | int, keys: Numbers, tags: Numbers) -> tuple[Numbers, NDArray[np.bool_]]:
        """A row for each record, and whether the row is true. `tags` has one for the data file of each cache."""
        rows = self._table.take(self._slots(caches, keys), axis=0)
        return rows, rows.dot(_WEIGHTS) == keys + tags[caches]

    def add(self, cache: int, keys: Numbers, tag: int, columns: list[tuple[int, int, int, int]]) -> None:
        rows = np.empty((len(keys), len(_WEIGHTS)), np.int64)
        rows[:, :-1] = np.array(columns, np.uint64).view(np.int64)
        rows[:, -1] = keys + tag - rows[:, :-1].dot(_WEIGHTS[:-1])
        self._table[self._slots(cache, keys)] = rows

    def forget(self, caches: Numbers | int, keys: Numbers) -> None:
        self._table[self._slots(caches, keys)] = 0
