"""Decides when each table is checked for edits in place, so that the checks take little of the time.

The cheapest tables are checked on every read. The next are checked at each epoch and for each sample that is stored.
The rest are checked whole when an epoch is known to begin. Where that is only a guess, as under torch's loader, they
get a budget of 2% of the time, and beyond it are checked a part at a time, in turns.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable, Sequence

from worker_cache._validity.change.tables import Part, Table

#: What the first two groups may cost, in seconds.
_EACH_READ, _EACH_EPOCH = 1e-5, 1e-3
#: A counter in shared memory is checked on every read, whatever else is.
_SHARED_COUNTER = 4e-6

_SHARE_OF_TIME = 0.02
#: The checks draw on a budget of seconds, which grows by that share of the time. It has a first and a largest value.
_FIRST_BUDGET, _LARGEST_BUDGET = 0.3, 2.0
#: Checks in the middle of an epoch leave this much of the budget for the start of the next.
_RESERVE = 0.2
_MOST_KEYS = 1 << 20


def split_off_quick(tables: Iterable[Table]) -> tuple[list[Table], list[Table]]:
    """Those to check on every read, and the others, cheapest first."""
    quick: list[Table] = []
    slow: list[Table] = []
    total = 0.0
    for table in sorted((each for each in tables if each.parts), key=lambda each: each.seconds):
        total += table.seconds
        is_quick = total <= _EACH_READ or (table.is_shared and table.seconds <= _SHARED_COUNTER)
        (quick if is_quick else slow).append(table)
    return quick, slow


class TableSchedule:
    """Checks the slower tables. One that has changed gets `is_stale`, and `found_a_change` is set."""

    def __init__(self, length: int | None) -> None:
        self._keys_known = min(length or _MOST_KEYS, _MOST_KEYS)
        self._tables: list[Table] = []
        self._small: list[Table] = []
        self._parts: list[tuple[Table, Part]] = []
        self._next_part = 0
        self._budget, self._budget_updated_at = _FIRST_BUDGET, time.monotonic()
        #: A flag for each key that has been read in this epoch. None until the first read of an epoch.
        self._seen: bytearray | None = None
        self.found_a_change = False
        #: Whether every table has been checked since this epoch began.
        self.is_complete = True
        #: Whether the loader has just had every table checked, so that the read which follows need take no turns.
        self._is_fresh = False

    def assign(self, tables: Sequence[Table]) -> None:
        """`tables` come cheapest first."""
        total = 0.0
        self._small = [table for table in tables if (total := total + table.seconds) <= _EACH_EPOCH]
        self._parts = [(table, part) for table in tables for part in table.parts]
        self._tables = list(tables)

    def note_read(self, keys: Iterable[Hashable]) -> None:
        """torch's loader does not say when an epoch begins, but a key that is read again shows that one has."""
        if not self._tables:
            return
        places = [hash(key) % self._keys_known for key in keys]
        seen = self._seen
        if places and (seen is None or any(map(seen.__getitem__, places))):
            self.begin_epoch()
            seen = self._seen = bytearray(self._keys_known)
        elif not self._is_fresh:
            self._take_turns()
        self._is_fresh &= not places
        for place in places if seen is not None else ():
            seen[place] = 1  # type: ignore[index]

    def begin_epoch(self, *, whatever_it_costs: bool = False) -> None:
        if not self._tables:
            return
        self._seen = None
        are_all_small = len(self._small) == len(self._tables)
        if whatever_it_costs or are_all_small or sum(each.seconds for each in self._tables) <= self._budget_now():
            self.check_all()
            self._is_fresh = True
        else:
            self.is_complete = False
            self.check_small()
            self._take_turns()

    def check_small(self) -> None:
        for table in self._small:
            self.found_a_change |= not table.check()

    def check_all(self) -> None:
        start = time.monotonic()
        for table in self._tables:
            self.found_a_change |= not table.check()
        self._budget = max(self._budget - (time.monotonic() - start), -_LARGEST_BUDGET)
        self.is_complete = True

    def _budget_now(self) -> float:
        now = time.monotonic()
        self._budget = min(self._budget + _SHARE_OF_TIME * (now - self._budget_updated_at), _LARGEST_BUDGET)
        self._budget_updated_at = now
        return self._budget

    def _take_turns(self) -> None:
        parts = self._parts
        for _ in parts:
            if self._budget_now() <= _RESERVE:
                return
            self._next_part = (self._next_part + 1) % len(parts)
            table, part = parts[self._next_part]
            self.found_a_change |= not table.check([part])
            self._budget -= time.monotonic() - self._budget_updated_at
