"""The names that some code can get to, following installed code too."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping
from typing import Any

from worker_cache._cache.identity import bytecode, origins

ENTRY_POINTS = frozenset({"__getitem__", "__iter__", "__next__", "__call__", "__getattr__", "forward"})


class Reach:
    """Starts from the given functions, and from the `entry_points` of the given classes."""

    def __init__(self, code: Iterable[Any], entry_points: Iterable[str] = ENTRY_POINTS) -> None:
        self.names = set(entry_points)
        self.written: set[str] = set()
        self.counted: set[str] = set()
        #: The user's globals and class attributes that are read and hold data: a label, a namespace and a name.
        self.variables: list[tuple[str, Mapping[str, Any], str]] = []
        self._holders: dict[Any, None] = {}
        self._seen: dict[int, object] = {}
        self._pending = list(code)
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for holder in list(self._holders):
                for name in sorted(self.names & vars(holder).keys()):
                    self._member(holder.__name__, vars(holder), name, self._is_users(holder))

    @staticmethod
    def _is_users(holder: Any) -> bool:
        return not isinstance(holder, type) or origins.is_users_class(holder)

    def _member(self, owner: str, namespace: Mapping[str, Any], name: str, is_users: bool) -> None:
        value = namespace[name]
        code = origins.functions_in(value) or ([value] if isinstance(value, (type, types.ModuleType)) else [])
        self._pending += [each for each in code if id(each) not in self._seen]
        label = f"{owner}.{name}".lstrip(".")
        is_data = not code and not name.startswith("__") and not hasattr(type(value), "__get__")
        if is_users and is_data and all(label != known[0] for known in self.variables):
            self.variables.append((label, namespace, name))

    def _visit(self, item: Any) -> None:
        if id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, type):
            self._holders.update(dict.fromkeys(item.__mro__))
        elif isinstance(item, types.ModuleType):
            self._holders.update({item: None} if origins.is_users(vars(item)) else {})
        elif callable(item) and "__wrapped__" in origins.own_dict(item):
            self._pending.append(item.__wrapped__)
        if isinstance(item, types.FunctionType):
            summary = bytecode.summarize(item.__code__)
            self.names |= summary.names
            self.written |= summary.written
            self.counted |= summary.counted
            if origins.is_users(item.__globals__):
                self._pending += origins.closure_values(item)
                for name in sorted(summary.variables & item.__globals__.keys()):
                    self._member("", item.__globals__, name, is_users=True)
