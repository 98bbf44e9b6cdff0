"""Decides when each table is checked for edits in place, so that the checks take about 2% of the time.

The cheapest tables are checked on every read. The next are checked at each epoch and for each sample that is stored.
The rest are checked whole at an epoch when there is time in hand, and otherwise a part at a time, in turns.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable, Sequence

from worker_cache._identity.tables import Part, Table

#: What the first two groups may cost, in seconds.
_EACH_READ, _EACH_EPOCH = 1e-5, 1e-3
#: A counter in shared memory is checked on every read, whatever else is.
_SHARED_COUNTER = 4e-6

_SHARE_OF_TIME = 0.02
#: Time in hand, in seconds: at the start, at most, and what the turns leave for the start of an epoch.
_FIRST_CREDIT, _MOST_CREDIT, _RESERVE = 0.3, 2.0, 0.2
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


class Patrol:
    """Checks the slower tables. One that has changed gets `is_stale`, and `has_news` is set."""

    def __init__(self, length: int | None) -> None:
        self._keys_known = min(length or _MOST_KEYS, _MOST_KEYS)
        self._tables: list[Table] = []
        self._small: list[Table] = []
        self._parts: list[tuple[Table, Part]] = []
        self._next_part = 0
        self._credit, self._credited_at = _FIRST_CREDIT, time.monotonic()
        #: A flag for each key that has been read in this epoch. None until the first read of an epoch.
        self._seen: bytearray | None = None
        self.has_news = False
        #: Whether every table has been checked since this epoch began.
        self.is_complete = True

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
        else:
            self._take_turns()
        for place in places if seen is not None else ():
            seen[place] = 1  # type: ignore[index]

    def begin_epoch(self) -> None:
        if not self._tables:
            return
        self._seen = None
        if len(self._small) == len(self._tables) or sum(each.seconds for each in self._tables) <= self._in_hand():
            self.check_all()
        else:
            self.is_complete = False
            self.check_small()
            self._take_turns()

    def check_small(self) -> None:
        for table in self._small:
            self.has_news |= not table.check()

    def check_all(self) -> None:
        start = time.monotonic()
        for table in self._tables:
            self.has_news |= not table.check()
        self._credit = max(self._credit - (time.monotonic() - start), -_MOST_CREDIT)
        self.is_complete = True

    def _in_hand(self) -> float:
        now = time.monotonic()
        self._credit = min(self._credit + _SHARE_OF_TIME * (now - self._credited_at), _MOST_CREDIT)
        self._credited_at = now
        return self._credit

    def _take_turns(self) -> None:
        parts = self._parts
        for _ in parts:
            if self._in_hand() <= _RESERVE:
                return
            self._next_part = (self._next_part + 1) % len(parts)
            table, part = parts[self._next_part]
            self.has_news |= not table.check([part])
            self._credit -= time.monotonic() - self._credited_at
