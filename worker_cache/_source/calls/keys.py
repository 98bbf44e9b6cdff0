"""Tells the calls of a cached function apart. Two calls that could give different results never get one key."""

from __future__ import annotations

import dis
import enum
import inspect
import types
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from worker_cache._reflection import origins

#: An object of these kinds is a value, whether or not it has attributes too.
_VALUES = (int, float, complex, str, bytes, PurePath, enum.Enum, set, frozenset, np.ndarray, np.generic, torch.Tensor)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # written in C
        return inspect.signature(lambda *args, **kwargs: None)


class CallKeys:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        self._signature = signature_of(function)
        self._first = next(iter(self._signature.parameters.values()), None)
        self.is_method = self._first is not None and self._first.name in ("self", "cls")
        self._spelling_counts = not all(map(_passes_arguments_on, _decorators_of(function)))

    def instance_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0] if args else kwargs.get(self._first.name) if self._first is not None else None

    def values_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The call's arguments by name. A method's instance is left out, because its state is digested apart."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            if not self._spelling_counts:
                raise TypeError(f"{self._name}(): {error}") from None
            # A decorator takes arguments of its own, or supplies some.
            return {"arguments": args[self.is_method :], "keywords": kwargs, **self.instance_value(args, kwargs)}
        parameters = self._signature.parameters
        is_plainest = not kwargs and not any(
            value is parameters[name].default for name, value in bound.arguments.items()
        )
        bound.apply_defaults()
        values = dict(bound.arguments)
        if self.is_method and self._first is not None:
            if self._first.kind is self._first.VAR_POSITIONAL:
                values[self._first.name] = args[1:]
            else:
                del values[self._first.name]
        if self._spelling_counts and not is_plainest:
            values["the way of passing them"] = (len(args), sorted(kwargs))
        return {**values, **self.instance_value(args, kwargs)}

    def instance_value(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The first argument may only look like an instance, as a class number called `cls` does."""
        instance = self.instance_in(args, kwargs) if self.is_method else None
        if isinstance(instance, enum.Enum) or not isinstance(instance, _VALUES):
            return {"the instance": instance} if isinstance(instance, enum.Enum) else {}
        base: Any = next(base for base in _VALUES if isinstance(instance, base))
        return {"the instance": base(instance) if base in (int, float, str, bytes, set, frozenset) else instance}


def _decorators_of(function: Any) -> Iterator[Any]:
    """The layers that hide behind the signature of the function that they wrap."""
    function = getattr(function, "__func__", function)
    while "__wrapped__" in origins.own_dict(function):
        yield function
        function = function.__wrapped__


def _passes_arguments_on(decorator: Any) -> bool:
    """Whether it does nothing with `*args` and `**kwargs` but hand them on, so that their spelling cannot matter."""
    if not isinstance(decorator, types.FunctionType):
        return not origins.is_users_class(type(decorator))
    code = decorator.__code__
    if not code.co_flags & inspect.CO_VARARGS or code.co_argcount > 1 or code.co_kwonlyargcount:
        return False
    steps = list(dis.get_instructions(code))
    starred = code.co_varnames[code.co_argcount :][: 2 if code.co_flags & inspect.CO_VARKEYWORDS else 1]
    used = [name for step in steps if "LOAD" in step.opname for name in _as_tuple(step.argval) if name in starred]
    calls = sum(step.opname == "CALL_FUNCTION_EX" for step in steps)
    adds_keywords = any(step.opname == "BUILD_MAP" and step.arg for step in steps)
    return len(used) == calls * len(starred) and not adds_keywords


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def hidden_functions(function: Any) -> list[str]:
    """The names of the functions behind a decorator that does not use `functools.wraps`, and so has its own name."""
    if not isinstance(function, types.FunctionType) or "<locals>" not in function.__qualname__:
        return []
    if "__wrapped__" in vars(function) or not function.__code__.co_flags & inspect.CO_VARARGS:
        return []
    inner = [each for each in origins.closure_values(function) if isinstance(each, types.FunctionType)]
    return [name for each in inner if each is not function for name in (each.__qualname__, *hidden_functions(each))]
