"""Answers the calls of other people's functions for a while, in one thread, with no edit to their source.

A hook takes a function's place only while some thread needs it. Other threads get the function itself through it.
"""

from __future__ import annotations

import contextvars
import copyreg
import dataclasses
import functools
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from worker_cache._system.forks import registry_lock

T = TypeVar("T")


@dataclasses.dataclass(slots=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        self.announce()
        return self.function(*self.args, **self.kwargs)

    def announce(self) -> None:
        """Tell the function's observer, if it has one."""
        if (observer := _observers.get(id(self.function))) is not None:
            observer[1](self)


#: From what was given to `Hooks.answering`, and a call, to that call's result.
Handler = Callable[[Any, Call], Any]
#: The id of a place's holder, and its name there.
Address = tuple[int, str]

#: Handlers by the id of their function, and their first argument.
Answering = tuple[Mapping[int, Handler], Any]

#: This thread's handlers: those that may answer a call themselves, and those that only look on.
_answering: contextvars.ContextVar[Answering] = contextvars.ContextVar("answering")
_looking_on: contextvars.ContextVar[Answering] = contextvars.ContextVar("looking on")
_NOBODY: Answering = ({}, None)
#: For each place that holds a hook, the ids of the `Hooks` that need it there, and what it held before.
_users: dict[Address, set[int]] = {}
_displaced: dict[Address, Any] = {}
_WRAPPERS = (staticmethod, classmethod)
#: By the id of their function, the hooks of native functions that do not name their module, as OpenCV's do not.
_native_hooks: dict[int, Hook] = {}
#: By the id of a function, that function and who is told of its calls.
_observers: dict[int, tuple[Any, Callable[[Call], None]]] = {}


def observe(function: Any, observer: Callable[[Call], None]) -> None:
    """From now on, tell of each call of the function that a hook lets through or a `Call` makes, on any thread."""
    _observers[id(function)] = function, observer


class Hook:
    """Stands for a function, also in a pickle, an identity and a snapshot."""

    __wrapped__: Callable[..., Any]
    __qualname__: str

    def __init__(self, function: Callable[..., Any], module: str | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__module__ = getattr(function, "__module__", None) or str(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        for handlers, context in (_answering.get(_NOBODY), _looking_on.get(_NOBODY)):
            if (handler := handlers.get(id(function))) is not None:
                return handler(context, Call(function, args, kwargs))
        return Call(function, args, kwargs)()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_bound = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return types.MethodType(self, instance) if is_bound else self

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)


def _reduce_native(function: Any) -> Any:
    """Pickle looks for such a function in all modules, and would not find it while a hook has its place."""
    hook = _native_hooks.get(id(function))
    is_hooked = hook is not None and getattr(sys.modules[hook.__module__], hook.__qualname__, None) is not function
    return hook.__reduce__() if hook is not None and is_hooked else function.__reduce__()


def unhooked(value: Any) -> Any:
    return value.__wrapped__ if type(value) is Hook else value


class Place(NamedTuple):
    """Where a function is kept: under a name in a class or a dict, in a cell of a closure, or in a partial."""

    holder: Any
    name: str

    def get(self) -> Any:
        if isinstance(self.holder, (types.CellType, functools.partial)):
            return getattr(self.holder, self.name)
        return (vars(self.holder) if isinstance(self.holder, type) else self.holder).get(self.name)

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict):
            self.holder[self.name] = value
        elif isinstance(partial := self.holder, functools.partial):
            getattr(partial, "__setstate__")((value, partial.args, partial.keywords, vars(partial)))  # noqa: B009
        else:
            setattr(self.holder, self.name, value)

    def function(self) -> Any:
        """What is called in the end. A class may keep it inside a `staticmethod` or a `classmethod`."""
        return unhooked(_inside(self.get()))


def _inside(member: Any) -> Any:
    return member.__func__ if type(member) in _WRAPPERS else member


class Hooks:
    """As a context manager, it keeps its hooks in place, which makes many calls of `answering` cheaper."""

    def __init__(self, *, only_looks_on: bool = False) -> None:
        """Hooks that only look on stay at work inside the calls of `answering` and `unanswered` for other hooks."""
        self._variable = _looking_on if only_looks_on else _answering
        self._handlers: dict[int, Handler] = {}
        self._hooks: dict[Address, tuple[Place, Hook]] = {}
        self._depth, self._is_in_place = 0, False

    def add(self, function: Any, handler: Handler | None, places: Iterable[Place], module: str | None = None) -> None:
        """`module` is where the function is imported from, if it does not say so itself."""
        hook = Hook(function, module)
        if isinstance(function, types.BuiltinFunctionType) and function.__module__ is None:
            _native_hooks[id(function)] = hook
            copyreg.pickle(types.BuiltinFunctionType, _reduce_native)
        with registry_lock:
            if handler is not None:
                self._handlers[id(function)] = handler
            for place in places:
                self._hooks.setdefault((id(place.holder), place.name), (place, hook))
            if self._depth:
                self._put_in()

    def __len__(self) -> int:
        """The number of functions that are hooked."""
        return len(self._handlers)

    def __enter__(self) -> None:
        with registry_lock:
            self._depth += 1
            if not self._is_in_place:
                self._put_in()

    def __exit__(self, *_: object) -> None:
        with registry_lock:
            self._depth -= 1
            if not self._depth:
                self._take_out()

    def _put_in(self) -> None:
        """This and `_take_out` may be repeated, so that an interrupt leaves at worst a hook that passes calls on."""
        for address, (place, hook) in self._hooks.items():
            _users.setdefault(address, set()).add(id(self))
            member = place.get()
            # The user may have put something else there since.
            if _inside(member) is hook.__wrapped__:
                _displaced[address] = member
                place.set(type(member)(hook) if type(member) in _WRAPPERS else hook)
        self._is_in_place = True

    def _take_out(self) -> None:
        self._is_in_place = False
        for address, (place, _) in self._hooks.items():
            users = _users.get(address, set())
            users.discard(id(self))
            if not users:
                if address in _displaced and type(_inside(place.get())) is Hook:
                    place.set(_displaced[address])
                _displaced.pop(address, None)
                _users.pop(address, None)

    def answering(self, context: Any, function: Callable[..., T], *arguments: Any) -> T:
        """Call the function. Meanwhile, this thread's calls of hooked functions go to our handlers."""
        with self:
            return _with_handlers(self._variable, (self._handlers, context), function, arguments)


def unanswered(function: Callable[..., T], *arguments: Any) -> T:
    """Call the function with no handler answering anything inside it."""
    return _with_handlers(_answering, _NOBODY, function, arguments)


def _with_handlers(
    variable: contextvars.ContextVar[Answering],
    answering: Answering,
    function: Callable[..., T],
    arguments: tuple[Any, ...],
) -> T:
    outer = variable.get(_NOBODY)
    try:
        variable.set(answering)
        return function(*arguments)
    finally:
        variable.set(outer)
