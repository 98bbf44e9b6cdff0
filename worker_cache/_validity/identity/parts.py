"""Follows the code that decoding reaches, and lists everything that it depends on under labels that a person knows."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Container
from pathlib import PurePath
from typing import Any

from worker_cache._codec.classes import attributes
from worker_cache._compat import released
from worker_cache._reflection import bytecode, origins
from worker_cache._reflection.mentions import IDLE, LOOKUPS, Mentions
from worker_cache._validity.identity.hasher import Hasher
from worker_cache._validity.identity.sample_tables import SampleTables

_CONSTRUCTORS = {"__init__", "__new__", "__post_init__", "__attrs_post_init__"}
#: Installed bases that call no method of their subclasses.
_PASSIVE_BASES = {"object", "Generic", "Protocol", "ABC", "Dataset", "IterableDataset", "tuple"}
_SECRETS = ("key", "token", "secret", "passw", "auth", "credential")


def dataset_parts(
    dataset: object, generators: Container[int] | None, tables: SampleTables | None = None
) -> tuple[dict[str, str], bool]:
    """The parts, and whether they leave out a generator. `generators` has the ids of those that count, or is None.

    What `tables` has found is left out.
    """
    cls = type(dataset)
    in_attributes = bool(attributes(dataset)) and not hasattr(cls, "__array__")
    is_container = isinstance(dataset, (list, tuple, dict))

    def start(walk: _Walk) -> None:
        walk.hasher.generators, walk.hasher.tables = generators, tables
        walk.describe_class(cls)
        if is_container or not in_attributes:
            contents = walk.hasher.trimmed(dataset)
            walk.add("contents", _items(contents) if is_container else contents, "__getitem__")
        if in_attributes:
            walk.add_attributes(dataset)

    walk = _walked(start, dataset if in_attributes or is_container else None)
    return walk.parts(), walk.hasher.dropped_a_generator


def batched_parts(dataset: object, tables: SampleTables | None) -> dict[str, str]:
    """The code of the user's own `__getitems__`, if `__getitem__` calls that. `dataset_parts` leaves it out."""
    method = inspect.getattr_static(type(dataset), "__getitems__", None)
    is_users = any(origins.is_users(getattr(each, "__globals__", {})) for each in origins.functions_in(method))
    if not is_users or "__getitems__" not in Mentions([type(dataset)]).names:
        return {}
    parts, _ = instance_parts(dataset, method, tables)
    return {f"{label} (in batches)": value for label, value in parts.items()}


def function_parts(function: object, generators: Container[int] | None) -> tuple[dict[str, str], bool]:
    """The same for a function."""

    def start(walk: _Walk) -> None:
        walk.hasher.generators = generators
        walk.add("code", function)

    walk = _walked(start, None)
    return walk.parts(), walk.hasher.dropped_a_generator


def value_parts(value: object) -> dict[str, str] | None:
    """The same for any value. None if it holds a handle or a generator, which have more to them than their state."""

    def start(walk: _Walk) -> None:
        walk.hasher.generators = ()
        walk.add("value", value)

    walk = _walked(start, None)
    return None if walk.hasher.handles or walk.hasher.dropped_a_generator else walk.parts()


def instance_parts(instance: object, method: object, tables: SampleTables | None = None) -> tuple[dict[str, str], bool]:
    """What a method's result depends on in its instance, and whether it reads a handle that nothing identifies."""
    cls = instance if isinstance(instance, type) else type(instance)

    def start(walk: _Walk) -> None:
        walk.hasher.tables = tables
        walk.describe_class(cls)
        walk.add("code", method)
        walk.names |= Mentions((), (), (cls, method)).names  # this follows installed base classes too
        if isinstance(instance, (list, tuple, dict)):
            walk.add("contents", _items(walk.hasher.trimmed(instance)))
        state = {} if instance is cls else walk.hasher.attributes(instance)
        walk.finish()
        while reached := [name for name in state if walk.looks_up_names or name in walk.names]:
            for name in reached:
                walk.add(f"attribute {name}", state.pop(name), name)
            walk.finish()

    walk = _walked(start, instance, special_methods=False)
    if not walk.hasher.has_nameless_handle:
        return walk.parts(), False
    # Whatever names the file behind that handle is kept in a string or a path, if anywhere.
    names = {name: value for name, value in attributes(instance).items() if _holds_text(value)}
    for name, value in names.items():
        walk.add(f"attribute {name}", value)
    walk.finish()
    return walk.parts(), not names


def _holds_text(value: Any) -> bool:
    first = next(iter(value), None) if isinstance(value, (list, tuple, dict)) else value
    return isinstance(first, (str, bytes, PurePath))


def _items(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _walked(start: Callable[[_Walk], None], root: object, *, special_methods: bool = True) -> _Walk:
    """Walk the code and the state, twice if need be.

    Counters are left out of an identity, and a handle that decoding reads stands for its file. Only a finished walk
    knows which attributes those are, so a second one is made if the first met any.
    """
    first = _Walk(root, special_methods)
    start(first)
    first.finish()
    ignored = (first.counted - first.names) & first.hasher.met
    ignored -= Mentions(first.called_back).names if ignored else set()  # an installed base class may read it
    # A handle that decoding assigns is lazy. Whether it is open yet must make no difference.
    opened = (first.names | {"__getitem__"}) - first.written
    if not ignored and opened.isdisjoint(first.hasher.handles):
        return first
    second = _Walk(root, special_methods)
    second.hasher.ignored, second.hasher.opened = ignored, opened
    start(second)
    second.finish()
    return second


class _Walk:
    def __init__(self, root: object, special_methods: bool) -> None:
        self.hasher = Hasher(self._describe_code, self.describe_class, root)
        self._root_classes = set(type(root).__mro__)
        self._special_methods = special_methods
        self._parts: dict[str, set[str]] = defaultdict(set)
        self._pending: deque[tuple[str, Any, str]] = deque()
        self._followed: dict[int, object] = {}
        #: The user's classes and modules, with the members that were taken from each.
        self._holders: dict[Any, set[str]] = {}
        self._constructed: set[type] = set()
        #: Classes whose methods an installed package may call, out of our sight.
        self.called_back: set[type] = set()
        #: The attribute names that the code reads, assigns and only adds to.
        self.names: set[str] = set()
        self.written: set[str] = set()
        self.counted: set[str] = set()

    @property
    def looks_up_names(self) -> bool:
        return not self.names.isdisjoint(LOOKUPS)

    def add(self, label: str, value: Any, name: str = "") -> None:
        self._pending.append((label, value, name))

    def add_attributes(self, instance: object) -> None:
        for name, value in self.hasher.attributes(instance).items():
            self.add(f"attribute {name}", value, name)

    def finish(self) -> None:
        while True:
            for holder, taken in list(self._holders.items()):
                for name, member in list(vars(holder).items()):
                    if name not in taken and self._reaches(holder, name, member):
                        taken.add(name)
                        self.add(f"{_short_name(holder)}.{name}", member, name)
            if not self._pending:
                break
            while self._pending:
                self._record(*self._pending.popleft())

    def parts(self) -> dict[str, str]:
        parts = {label: " and ".join(sorted(values)) for label, values in self._parts.items()}
        return {**parts, "Python": f"{sys.version_info.major}.{sys.version_info.minor}"}

    def _record(self, label: str, value: Any, name: str) -> None:
        digest = self.hasher.attribute(name, value)
        if digest != self.hasher.digest(None):
            self._parts[label].add(_shown(label, value) or f"#{digest}")

    def _reaches(self, holder: Any, name: str, member: Any) -> bool:
        is_code = bool(origins.functions_in(member))
        if name.startswith("__") and name.endswith("__"):
            if name in IDLE:
                return name in _CONSTRUCTORS and holder in self._constructed
            wanted = self._special_methods or holder not in self._root_classes or name in self.names
            return is_code and wanted
        if isinstance(member, (types.MemberDescriptorType, types.GetSetDescriptorType)):
            return False
        if name in self.names:
            return True
        self.hasher.met.add(name)
        if name in self.hasher.ignored:
            return False
        # Where the caller is out of sight, or the name is computed, any member may be the one.
        if isinstance(holder, type):
            return (self.looks_up_names or holder in self.called_back) and (is_code or not name.startswith("_"))
        return self.looks_up_names and is_code

    def describe_class(self, cls: type) -> str:
        own = [base for base in cls.__mro__ if origins.is_users_class(base)]
        for base in cls.__mro__:
            if base in own:
                self._holders.setdefault(base, set())
            elif base.__name__ not in _PASSIVE_BASES:
                self._note_package(base.__module__)
                self.called_back.update(cls.__mro__[:-1] if own else [cls])
        self.called_back -= {base for base in cls.__mro__ if base.__name__ in _PASSIVE_BASES}
        bases = (base.__qualname__ for base in cls.__mro__ if base.__name__ not in _PASSIVE_BASES)
        name = " ".join(bases) if own else f"{released.module_of(cls)}.{cls.__qualname__}"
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
            return [released.module_of(code), code.__qualname__, origins.closure_values(code) if made else None]
        summary = bytecode.summarize(code.__code__)
        if id(code) not in self._followed:
            self._followed[id(code)] = code
            self._follow(code, summary)
        cells = zip(code.__code__.co_freevars, map(self.hasher.trimmed, origins.closure_values(code)), strict=True)
        closure = [value for name, value in cells if name in summary.variables or name not in summary.counted]
        marks = {
            name: value for name, value in vars(code).items() if name in summary.names or name not in summary.counted
        }
        return [summary.digest, code.__defaults__, code.__kwdefaults__, closure, marks]

    def _follow(self, function: types.FunctionType, summary: bytecode.Summary) -> None:
        self.written |= summary.written
        self.counted |= summary.counted
        self.names |= summary.names | (summary.variables & LOOKUPS)
        namespace = function.__globals__
        used = set(summary.variables)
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
