"""Follows the code that decoding reaches, and lists everything that it depends on under labels that a person knows."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
import types
from collections import defaultdict, deque
from pathlib import PurePath
from typing import Any

from worker_cache._cache.identity import bytecode, origins
from worker_cache._cache.identity.state import Hasher, data_attributes

#: Special methods that play no part in decoding. A constructor's work shows in the state.
_IDLE = {
    *("__init__", "__new__", "__post_init__", "__attrs_post_init__", "__init_subclass__", "__del__"),
    *("__repr__", "__hash__", "__eq__", "__ne__", "__replace__", "__annotate__", "__annotate_func__"),
    *("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__getnewargs__", "__getitems__"),
}
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__", "__attrs_post_init__"}
#: Installed bases that call no method of their subclasses.
_PASSIVE_BASES = {"object", "Generic", "Protocol", "ABC", "Dataset", "IterableDataset", "tuple"}
_LOOKUPS = {"getattr", "globals", "vars", "eval", "methodcaller", "attrgetter", "__getattribute__", "__dict__"}
_SECRETS = ("key", "token", "secret", "passw", "auth", "credential")


def dataset_parts(dataset: object) -> dict[str, str]:
    walk = _Walk(dataset)
    walk.describe_class(type(dataset))
    if type(dataset).__new__ is not object.__new__ and isinstance(dataset, (list, tuple, dict, range, str)):
        walk.add("contents", list(dataset.items() if isinstance(dataset, dict) else dataset))
    elif not (state := data_attributes(dataset)) or hasattr(dataset, "__array__"):
        walk = _Walk(None)  # its state, if any, is not in attributes
        walk.add("contents", dataset)
    else:
        for name, value in state.items():
            walk.add(f"attribute {name}", value)
    return walk.finish()


def function_parts(function: object) -> dict[str, str]:
    walk = _Walk(None)
    walk.add("code", function)
    return walk.finish()


def instance_parts(instance: object, method: object) -> tuple[dict[str, str], set[str] | None]:
    """What a method's result depends on in its instance, and the names that its code can reach (None for all)."""
    walk = _Walk(instance, special_methods=False)
    walk.describe_class(instance if isinstance(instance, type) else type(instance))
    walk.add("code", method)
    state = {} if isinstance(instance, type) else data_attributes(instance)
    if isinstance(instance, (list, tuple, dict)):
        walk.add("contents", list(instance.items() if isinstance(instance, dict) else instance))
    while True:
        parts = walk.finish()
        everything = walk.looks_up_names or walk.has_active_base
        reached = [name for name in state if everything or name in walk.names]
        if not reached:
            return parts, None if everything else walk.names
        for name in reached:
            walk.add(f"attribute {name}", state.pop(name))


class _Walk:
    def __init__(self, root: object, *, special_methods: bool = True) -> None:
        self._hasher = Hasher(self._describe_code, self.describe_class, root)
        self._root_classes = set(type(root).__mro__)
        self._special_methods = special_methods
        self._parts: dict[str, set[str]] = defaultdict(set)
        self._pending: deque[tuple[str, Any]] = deque()
        self._followed: dict[int, object] = {}
        #: The user's classes and modules, with the members that were taken from each.
        self._holders: dict[Any, set[str]] = {}
        self._constructed: set[type] = set()
        self._called_back: set[type] = set()
        self.names: set[str] = set()

    @property
    def looks_up_names(self) -> bool:
        return not self.names.isdisjoint(_LOOKUPS)

    @property
    def has_active_base(self) -> bool:
        return not self._root_classes.isdisjoint(self._called_back)

    def add(self, label: str, value: Any) -> None:
        self._pending.append((label, value))

    def finish(self) -> dict[str, str]:
        while True:
            for holder, taken in list(self._holders.items()):
                for name, member in list(vars(holder).items()):
                    if name not in taken and self._reaches(holder, name, member):
                        taken.add(name)
                        self.add(f"{_short_name(holder)}.{name}", member)
            if not self._pending:
                break
            while self._pending:
                self._record(*self._pending.popleft())
        parts = {label: " and ".join(sorted(values)) for label, values in self._parts.items()}
        return {**parts, "Python": f"{sys.version_info.major}.{sys.version_info.minor}"}

    def _record(self, label: str, value: Any) -> None:
        digest = self._hasher.digest(value)
        if digest != self._hasher.digest(None):
            self._parts[label].add(_shown(label, value) or f"#{digest}")

    def _reaches(self, holder: Any, name: str, member: Any) -> bool:
        is_code = bool(origins.functions_in(member))
        if name.startswith("__") and name.endswith("__"):
            if name in _IDLE:
                return name in _CONSTRUCTORS and holder in self._constructed
            wanted = self._special_methods or holder not in self._root_classes or name in self.names
            return is_code and wanted
        if isinstance(member, (types.MemberDescriptorType, types.GetSetDescriptorType)):
            return False
        if name in self.names:
            return True
        # Where the caller is out of sight, or the name is computed, any member may be the one.
        if isinstance(holder, type):
            return (self.looks_up_names or holder in self._called_back) and (is_code or not name.startswith("_"))
        return self.looks_up_names and is_code

    def describe_class(self, cls: type) -> str:
        own = [base for base in cls.__mro__ if origins.is_users_class(base)]
        for base in cls.__mro__:
            if base in own:
                self._holders.setdefault(base, set())
            elif base.__name__ not in _PASSIVE_BASES:
                self._note_package(base.__module__)
                self._called_back.update(cls.__mro__[:-1] if own else [cls])
        self._called_back -= {base for base in cls.__mro__ if base.__name__ in _PASSIVE_BASES}
        bases = (base.__qualname__ for base in cls.__mro__ if base.__name__ not in _PASSIVE_BASES)
        name = " ".join(bases) if own else f"{cls.__module__}.{cls.__qualname__}"
        if cls in self._root_classes:
            self._parts["classes"].add(name)
        return name

    def _note_package(self, module: object) -> None:
        top = str(module).partition(".")[0]
        if (version := origins.loaded_version(top)) is not None:
            self._parts[f"package {top}"].add(version)

    def _describe_code(self, code: Any) -> Any:
        if isinstance(code, type):
            if code not in self._root_classes:
                self._constructed.update(code.__mro__)
            return self.describe_class(code)
        if isinstance(code, types.ModuleType):
            if origins.is_users(vars(code)):
                self._holders.setdefault(code, set())
            else:
                self._note_package(code.__name__)
            return _short_name(code)
        registered = list(getattr(code, "registry", {}).values()) if hasattr(code, "dispatch") else []
        if not origins.is_users(code.__globals__):
            self._note_package(code.__globals__.get("__name__"))
            # An installed decorator or factory may have wrapped the user's own function.
            if hasattr(code, "__wrapped__"):
                return [code.__qualname__, code.__wrapped__, registered]
            made = "<locals>" in code.__qualname__
            return [code.__module__, code.__qualname__, origins.closure_values(code) if made else None]
        summary = bytecode.summarize(code.__code__)
        if id(code) not in self._followed:
            self._followed[id(code)] = code
            self._follow(code, summary)
        return [summary.digest, code.__defaults__, code.__kwdefaults__, origins.closure_values(code), vars(code)]

    def _follow(self, function: types.FunctionType, summary: bytecode.Summary) -> None:
        self.names |= summary.names | (summary.globals & _LOOKUPS)
        namespace = function.__globals__
        used = set(summary.globals)
        if used & {"globals", "eval"}:
            used |= {name for name, value in namespace.items() if isinstance(value, types.FunctionType)}
        for name in sorted(used & namespace.keys()):
            self.add(f"{name} (used by {function.__qualname__})", namespace[name])
        for module, members in summary.imports:
            with contextlib.suppress(ImportError, ValueError):
                self._follow_import(importlib.util.resolve_name(module, namespace.get("__package__")), members)

    def _follow_import(self, name: str, members: tuple[str, ...]) -> None:
        """An import inside a function. The result must not depend on whether that function has run yet."""
        top = name.partition(".")[0]
        if not origins.is_users_package(top):
            if (version := origins.installed_version(top)) is not None:
                self._parts[f"imported package {top}"].add(version)
            return
        self.add(f"module {top}", importlib.__import__(name))
        self.add(f"module {name}", importlib.__import__(name, fromlist=members or ["__name__"]))


def _short_name(holder: Any) -> str:
    return str(holder.__qualname__ if isinstance(holder, type) else holder.__name__)


def _shown(label: str, value: Any) -> str | None:
    """A short value in full, so that a message can quote it. Nothing that looks like a credential is written down."""
    if type(value) in (bool, float) or (type(value) is int and abs(value) < 10**30):
        return repr(value)
    if isinstance(value, PurePath) or type(value) is str:
        text = ascii(str(value))
        if len(text) <= 40 and not any(word in label.lower() for word in _SECRETS) and not set(text) & set("@?"):
            return text if type(value) is str else f"Path({text})"
    return None
