"""The code that decoding can reach, with the places in which it could be defined again."""

from __future__ import annotations

import builtins
import collections
import inspect
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from worker_cache._compat import released
from worker_cache._reflection import bytecode, origins
from worker_cache._reflection.mentions import ENTRY_POINTS, IDLE, LOOKUPS, Mentions
from worker_cache._reflection.poll import Poll

_IMPLICIT = {*ENTRY_POINTS, "__len__", "__contains__", "__missing__", "__array__", "__fspath__", "__enter__"}
_CONSTRUCTORS = {"__init__", "__post_init__"}


class ReachedCode(Mentions):
    def __init__(
        self, code: Sequence[Any], method: tuple[type, Any] | None = None, also_calls: Sequence[str] = ()
    ) -> None:
        """`code` has functions, and the classes of objects that decoding uses. It starts with that of the root.

        With `method`, decoding is that function of the root, and not the root's special methods.
        """
        self.poll = Poll()
        #: By label, the values of the globals and class members that are mentioned, whether code or data.
        self.variables: dict[str, list[Any]] = collections.defaultdict(list)
        #: The reached functions of each class, and all those of the user's own.
        self.methods: dict[type, list[types.FunctionType]] = collections.defaultdict(list)
        self.own_functions: list[types.FunctionType] = []
        #: Names that are only added to, as a counter or a log is.
        self.counted: set[str] = set()
        #: Whether the user's code can get to a name that it does not spell out.
        self.looks_up_names = False
        #: The functions that `functools` memoizes.
        self.memoized: list[Any] = []
        self._globals_noted: set[tuple[int, str]] = set()
        self._has_instances = {base for each in code if isinstance(each, type) for base in each.__mro__}
        self._root_classes = set() if method is None else set(method[0].__mro__)
        super().__init__(code, also_calls, method)

    def _wanted_from(self, holder: Any) -> set[str]:
        wanted = self.names if holder in self._root_classes or not isinstance(holder, type) else self.names | _IMPLICIT
        is_constructed = isinstance(holder, type) and holder not in self._has_instances
        if is_constructed and origins.is_users_class(holder):
            wanted = wanted | _CONSTRUCTORS
        return wanted.intersection(vars(holder))

    def _member(self, holder: Any, namespace: Mapping[str, Any], name: str) -> None:
        if holder is None:
            if (id(namespace), name) in self._globals_noted:
                return
            self._globals_noted.add((id(namespace), name))
        is_users = not isinstance(holder, type) or origins.is_users_class(holder)
        if is_users or name in ENTRY_POINTS:
            value = self.poll.same(namespace.get, name)
            is_code = bool(origins.functions_in(value))
            if is_code or not (name.startswith("__") or hasattr(type(value), "__get__")):
                self.variables[name if holder is None else f"{holder.__name__}.{name}"].append(value)
        if isinstance(holder, type) and name not in IDLE:
            functions = map(inspect.unwrap, origins.functions_in(namespace[name]))
            self.methods[holder] += [each for each in functions if isinstance(each, types.FunctionType)]
        super()._member(holder, namespace, name)

    def _visit(self, item: Any) -> None:
        if origins.is_sealed(item):
            return
        if id(item) not in self._seen:
            self.memoized += [item] if origins.is_memoized(item) else []
            if isinstance(item, type):
                self._watch_class(item)
            elif isinstance(item, types.FunctionType) and not released.is_ours(item.__globals__.get("__name__")):
                self._watch_function(item)
        super()._visit(item)

    def _watch_class(self, cls: type) -> None:
        for base in filter(origins.is_users_class, cls.__mro__):
            self.poll.size(vars(base))

    def _watch_function(self, function: types.FunctionType) -> None:
        if not origins.is_users(function.__globals__):
            self.counted |= bytecode.summarize(function.__code__).counted
            return
        # IPython's autoreload puts new code into the old function.
        summary = bytecode.summarize(self.poll.same(getattr, function, "__code__"))
        self.own_functions.append(function)
        self.counted |= summary.counted
        self.looks_up_names |= not LOOKUPS.isdisjoint(summary.names | summary.variables)
        undefined = summary.variables - function.__globals__.keys() - vars(builtins).keys()
        for name in undefined - set(function.__code__.co_freevars) - set(function.__code__.co_cellvars):
            self.poll.same(function.__globals__.get, name)
        for name, _ in summary.imports:
            self._pending += [sys.modules[name]] if name in sys.modules else []
