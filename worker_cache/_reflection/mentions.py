"""The attribute names and variables that some code mentions, with all the code that it may call, installed or not."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterable, Mapping
from typing import Any

from worker_cache._compat import released
from worker_cache._reflection import bytecode, origins

ENTRY_POINTS = frozenset({"__getitem__", "__iter__", "__next__", "__call__", "__getattr__", "forward"})
#: Special methods that play no part in decoding. A constructor's work shows in the state.
IDLE = {
    *("__init__", "__new__", "__post_init__", "__attrs_post_init__", "__init_subclass__", "__del__"),
    *("__repr__", "__hash__", "__eq__", "__ne__", "__replace__", "__annotate__", "__annotate_func__"),
    *("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__getnewargs__", "__getitems__"),
}
#: With one of these, code can get to a name that it does not spell out.
LOOKUPS = {"getattr", "globals", "vars", "eval", "methodcaller", "attrgetter", "__getattribute__", "__dict__"}


def _members(cls: type) -> list[tuple[str, Any]]:
    return [pair for base in cls.__mro__[:-1] for pair in vars(base).items() if not isinstance(pair[1], staticmethod)]


class Mentions:
    """Starts from the given functions, and from the `entry_points` of the given classes."""

    def __init__(
        self, code: Iterable[Any], entry_points: Iterable[str] = ENTRY_POINTS, method: tuple[type, Any] | None = None
    ) -> None:
        """`method` is a class and one of its functions, to start from too.

        If that function passes `self` on, indexes it or calls it, the special methods of the class are followed.
        """
        self.names = set(entry_points)
        members = [] if method is None else [*_members(method[0]), ("", method[1])]
        self._own = {id(inspect.unwrap(each)) for _, member in members for each in origins.functions_in(member)}
        self._special = {name for name, member in members if name[:2] == "__" and origins.functions_in(member)} - IDLE
        #: The classes and modules in which a mentioned name may be found, with the names taken from each so far.
        self._holders: dict[Any, set[str]] = {}
        self._seen: dict[int, object] = {}
        self._pending = [*code, *(method or ())]
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for holder in list(self._holders):
                for name in sorted(self._wanted_from(holder) - self._holders[holder]):
                    self._holders[holder].add(name)
                    self._member(holder, vars(holder), name)

    def _wanted_from(self, holder: Any) -> set[str]:
        return self.names.intersection(vars(holder))

    def _member(self, holder: Any, namespace: Mapping[str, Any], name: str) -> None:
        """Follow a member of a class or a module, or with no `holder` a global."""
        value = namespace[name]
        code = origins.functions_in(value) or ([value] if isinstance(value, (type, types.ModuleType)) else [])
        self._pending += [each for each in code if id(each) not in self._seen]

    def _visit(self, item: Any) -> None:
        if id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, type):
            for base in item.__mro__:
                if released.is_ours(base.__module__):
                    self.names.update(released.names_in(base))
                else:
                    self._holders.setdefault(base, set())
        elif isinstance(item, types.ModuleType):
            if origins.is_users(vars(item)):
                self._holders.setdefault(item, set())
        elif callable(item) and "__wrapped__" in origins.own_dict(item):
            self._pending.append(item.__wrapped__)
        if isinstance(item, types.FunctionType) and not released.is_ours(item.__globals__.get("__name__")):
            summary = bytecode.summarize(item.__code__)
            self.names |= summary.names
            code = item.__code__
            if id(item) in self._own and code.co_argcount and bytecode.uses_whole(code, code.co_varnames[0]):
                self.names |= self._special
            if origins.is_users(item.__globals__):
                self._pending += origins.closure_values(item)
                for name in sorted(summary.variables & item.__globals__.keys()):
                    self._member(None, item.__globals__, name)
