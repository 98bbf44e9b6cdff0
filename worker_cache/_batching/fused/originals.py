"""Tells whether a step still runs its library's own code, or someone has put other code in its place."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from worker_cache._reflection.poll import Poll
from worker_cache._torch import modules

_LIBRARIES = ("torchvision", "timm")
#: What the libraries call. A mock is part of Python, but no part of theirs.
_FOUNDATIONS = {*_LIBRARIES, "torch", "PIL", "numpy", "typing_extensions", *sys.stdlib_module_names} - {"unittest"}


def _package_of(value: Any) -> str:
    """For a function, that of its code, whatever `functools.wraps` has called it."""
    if isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__")
    elif isinstance(value, types.ModuleType):
        module = value.__name__
    else:
        module = value.__module__ if isinstance(value, type) else type(value).__module__
    return str(module).partition(".")[0]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


class Code:
    """All of the libraries' code that a class or a function can reach by name."""

    def __init__(self, root: Any) -> None:
        self.is_original = True
        #: Holds until a name that was followed stands for something else.
        self.poll = Poll()
        self._seen: dict[int, object] = {}
        #: By its `id`, each namespace with the names that were followed in it.
        self._followed: dict[int, tuple[Mapping[str, Any], set[str]]] = {}
        bases = [vars(base) for base in getattr(root, "__mro__", ()) if _package_of(base) in _LIBRARIES]
        #: An attribute of an instance with one of these names hides the library's.
        self.names = {name for namespace in bases for name in namespace if not name.startswith("__")}
        if isinstance(root, type):
            self.is_original = getattr(sys.modules.get(root.__module__), root.__name__, None) is root
        for start in bases or [root]:
            self._visit(start)
        for namespace, names in self._followed.values():
            self.poll.equal(operator.itemgetter("__name__", *names), namespace)

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, (dict, types.MappingProxyType)):
            self.poll.items(value.values())
            members = [member for name, member in value.items() if name != "__annotations__"]
        elif isinstance(value, (staticmethod, classmethod)):
            members = [value.__func__]
        elif isinstance(value, functools.partial):
            members = [value.func]
        else:
            members = list(value) if isinstance(value, tuple) else []
            self.is_original &= not callable(value) or _package_of(value) in _FOUNDATIONS
        if isinstance(value, types.FunctionType) and _package_of(value) in _LIBRARIES:
            members = self._named(value.__globals__, set(_names_in(value.__code__)))
        for member in members:
            self._visit(member)

    def _named(self, namespace: Mapping[str, Any], names: set[str]) -> list[Any]:
        """What these names stand for, also in the libraries' and Pillow's modules among them. Tables are left out."""
        found = self._watched(namespace, names)
        for each in map(namespace.get, names):
            if isinstance(each, types.ModuleType) and _package_of(each) in (*_LIBRARIES, "PIL"):
                found += self._watched(vars(each), names)
        return list(filter(callable, found))

    def _watched(self, namespace: Mapping[str, Any], names: set[str]) -> list[Any]:
        _, followed = self._followed.setdefault(id(namespace), (namespace, set()))
        followed |= names & namespace.keys()
        return [namespace[name] for name in names & namespace.keys()]


_code: dict[Any, Code] = {}


def code_of(root: Any) -> Code:
    """The same object for as long as that code stays as it is."""
    code = _code.get(root)
    if code is None or not code.poll.holds():
        code = _code[root] = Code(root)
    return code


def is_original(step: Any, code: Code) -> bool:
    """`code` is that of the step's class."""
    return code.is_original and code.names.isdisjoint(vars(step)) and not modules.is_customised(step)
