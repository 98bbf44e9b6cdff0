"""Notices when a dataset is changed after it was wrapped, cheaply enough to ask before every read."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from worker_cache._identity.hasher import Hasher
from worker_cache._identity.mentions import Mentions
from worker_cache._identity.snapshot import Snapshot
from worker_cache._system.forks import ForkAware

T = TypeVar("T")


class Change(NamedTuple):
    digest: int
    #: Whether decoding mentions the attribute at all.
    is_read: bool
    #: It may affect only some samples, as a table of labels or a member of a concatenation does.
    is_partial: bool


Changes = dict[str, Change]


def _digest(value: object) -> int:
    return int(Hasher(lambda code: code.__name__, lambda cls: cls.__name__, None).digest(value)[:15], 16)


def _same_objects(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Watch(ForkAware):
    """How `root`, and the globals and class attributes that its code reads, differ from when it was wrapped.

    What decoding itself changes, such as a lazy handle or a counter, is its working state and does not count.
    """

    def __init__(self, root: object, inherited: Changes | None = None, method: object = None) -> None:
        """With `method`, decoding is that function, and not the special methods of `root`."""
        super().__init__()
        self._root: Callable[[], object]
        try:
            self._root = weakref.ref(root)
        except TypeError:
            self._root = lambda: root
        self._method = None if method is None else (root if isinstance(root, type) else type(root), method)
        self._known_mentions: dict[tuple[Any, ...], Mentions] = {}
        self._snapshot = Snapshot(root, self._mentions)
        self._values, self._tables = dict(self._snapshot.values), dict(self._snapshot.tables)
        self._inherited = dict(inherited or {})
        self._changes = dict(self._inherited)
        self._decoding = 0

    def _mentions(self, code: list[Any]) -> Mentions:
        key = tuple(dict.fromkeys(code))
        if key not in self._known_mentions:
            mentions = Mentions(key) if self._method is None else Mentions(key, {"__call__", "forward"}, self._method)
            self._known_mentions = {**dict(list(self._known_mentions.items())[-3:]), key: mentions}
        return self._known_mentions[key]

    def after_fork(self) -> None:
        self._decoding = 0

    @property
    def generators(self) -> list[Any]:
        return self._snapshot.generators

    def changes(self) -> Changes:
        """By attribute path. The same object is returned for as long as nothing changes."""
        if not self._decoding and not self._snapshot.holds():
            with self.mutex:
                if not self._decoding:
                    self._look_again(by_decoding=False)
        return self._changes

    def is_unused(self, path: str) -> bool:
        """Whether a path lies in an attribute of `root` that decoding has no way to."""
        snapshot, top = self._snapshot, path.partition(".")[0]
        is_variable = any(f"{path}.".startswith(f"{label}.") for label in snapshot.variables)
        return bool(top) and not (is_variable or top in snapshot.mentions.names or snapshot.mentions.looks_up_names)

    def decoding(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the user's code."""
        with self.mutex:
            self._decoding += 1
        try:
            return function(*arguments)
        finally:
            with self.mutex:
                if self._decoding <= 1 and not self._snapshot.holds():
                    self._look_again(by_decoding=True)
                self._decoding = max(self._decoding - 1, 0)

    def _look_again(self, *, by_decoding: bool) -> None:
        old, new = self._snapshot, Snapshot(self._root(), self._mentions)
        self._snapshot, changes = new, dict(self._changes)
        for path in old.values.keys() | new.values.keys():
            tables = new.tables.get(path, [])
            if old.values.get(path) == new.values.get(path) and _same_objects(old.tables.get(path, []), tables):
                continue
            change = None if by_decoding else self._change(path)
            if by_decoding:
                self._values[path], self._tables[path] = new.values.get(path, 0), tables
            if change is None:
                changes.pop(path, None)
            else:
                changes[path] = change
        if changes != self._changes:
            self._changes = changes

    def _change(self, path: str) -> Change | None:
        """How one path differs from the start."""
        snapshot, name = self._snapshot, path.rpartition(".")[2]
        is_read = not path or name in snapshot.mentions.names or name.startswith("<") or path in snapshot.variables
        if not is_read and name in snapshot.mentions.counted:
            return None  # a counter or a log
        digest, before, now = snapshot.values.get(path, 0), self._tables.get(path, []), snapshot.tables.get(path, [])
        same = digest == self._values.get(path, 0)
        if is_read and not _same_objects(before, now):
            digest = _digest(now)
            same = same and digest == _digest(before)
        is_partial = bool(before) or path.startswith(snapshot.in_parts)
        return self._inherited.get(path) if same else Change(digest, is_read, is_read and is_partial)
