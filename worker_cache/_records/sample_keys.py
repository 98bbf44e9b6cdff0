"""The keys that `key=` gives to a dataset's samples."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from worker_cache._records import keys
from worker_cache._records.stores.protocol import NAMED_KEYS, halves_of

#: A length beyond this is taken for that of an endless dataset, whose keys are found as they are needed.
_LONGEST_TABLE = 1 << 28
_KEYS_AT_ONCE = 4096
#: So many pairs of indices with one key are decoded in a run, to see that their samples are the same.
MOST_TWINS = 3
_MOST_REMEMBERED = 1024


class SampleKeys:
    """The keys of all positions are found once, as the dataset is wrapped. Workers inherit that table."""

    # As for `Source`, this keeps code that walks a dataset's attributes out.
    __slots__ = ("_first_indices", "digest", "function", "table", "twins")

    def __init__(
        self, function: Callable[[Any], Any], length: int | None, describe_rows: Callable[[list[int]], list[bytes]]
    ) -> None:
        """`describe_rows` gives a digest of what the dataset's tables have at each of some positions."""
        self.function = function
        #: Pairs of indices that have one key, and whose samples have yet to be compared.
        self.twins: list[tuple[Any, Any]] = []
        self._first_indices: dict[bytes, Any] = {}
        #: It is empty if the indices are not positions.
        self.table: NDArray[np.void] = np.empty(0, NAMED_KEYS)
        if length and length <= _LONGEST_TABLE:
            self._resolve(length)
            self._separate_twins(describe_rows)
        self.digest = xxh3_64_intdigest(self.table.view(np.uint8).data)

    def _resolve(self, length: int) -> None:
        blocks = []
        for start in range(0, length, _KEYS_AT_ONCE):
            try:
                results = list(map(self.function, range(start, min(start + _KEYS_AT_ONCE, length))))
            except Exception:  # if it fails for a real index too, reading that raises it
                return
            blocks.append(_keys_of(results))
        self.table = np.concatenate(blocks)

    def _separate_twins(self, describe_rows: Callable[[list[int]], list[bytes]]) -> None:
        """Only a few pairs can be decoded. So where the rows under one key differ, each row gets its own entry."""
        groups = _positions_by_repeated_key(self.table)
        positions = [position for group in groups for position in group]
        rows = dict(zip(positions, describe_rows(positions), strict=True)) if groups else {}
        doubtful, alike = [], []
        for first, *others in groups:
            unlike = next((each for each in others if rows[each] != rows[first]), None)
            if unlike is None:
                alike.append((first, others[-1]))
                continue
            doubtful.append((first, unlike))
            key = self.of(first)
            self.table[[first, *others]] = keys.named_keys(key + rows[each] for each in (first, *others))
        self.twins = [*doubtful, *alike][:MOST_TWINS]

    def count_distinct(self) -> int:
        return len(np.unique(halves_of(self.table)[:, 0]))

    def of(self, index: Any) -> bytes:
        if type(index) is int and 0 <= index < len(self.table):
            return bytes(self.table[index].tobytes())
        if type(index) is int and len(self.table):
            # Only the dataset knows which sample such an index means, so it holds for this order of the samples alone.
            return keys.named_key(b"\xc1%d %d" % (self.digest, index))
        key = _keys_of([self.function(index)]).tobytes()
        self._note_twins(key, index)
        return key

    def _note_twins(self, key: bytes, index: Any) -> None:
        first = self._first_indices.get(key, index)
        if len(self._first_indices) < _MOST_REMEMBERED:
            self._first_indices[key] = first
        is_wanted = len(self.twins) < MOST_TWINS and all(first is not each for each, _ in self.twins)
        if is_wanted and first is not index and not _are_equal(first, index):
            self.twins.append((first, index))

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {**{name: getattr(self, name) for name in self.__slots__}, "_first_indices": {}}


def _keys_of(results: list[Any]) -> NDArray[np.void]:
    try:
        return keys.named_keys(keys.bytes_of_many(results))
    except TypeError as error:
        raise TypeError(
            f"the result of key= is or holds a {error}, which cannot be part of a key. "
            "Return numbers, strings, paths or tuples of them."
        ) from None


def _are_equal(first: Any, second: Any) -> bool:
    with contextlib.suppress(TypeError):
        return keys.argument_bytes(first) == keys.argument_bytes(second)
    return False


def _positions_by_repeated_key(table: NDArray[np.void]) -> list[list[int]]:
    numbers = halves_of(table)[:, 0]
    ordered = np.sort(numbers)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    groups: dict[bytes, list[int]] = {}
    for position in np.flatnonzero(np.isin(numbers, repeated)).tolist():
        groups.setdefault(table[position].tobytes(), []).append(position)
    return [group for group in groups.values() if len(group) > 1]


def are_among(wanted: NDArray[np.void], stored: NDArray[np.void]) -> NDArray[np.bool_]:
    """It goes by half of each key, so in very rare cases it says so wrongly. Serving a sample never relies on it."""
    return np.isin(halves_of(wanted)[:, 0], halves_of(stored)[:, 0])
