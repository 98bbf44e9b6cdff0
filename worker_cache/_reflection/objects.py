"""Walks from an object to all the objects that it holds or refers to."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from worker_cache._codec import images
from worker_cache._codec.classes import attributes
from worker_cache._compat import released
from worker_cache._reflection import bytecode, origins

SCALARS = (bool, int, float, complex, str, bytes, PurePath, enum.Enum, np.generic, range, slice, type, torch.dtype)


def _is_scalar(cls: type) -> bool:
    return cls is type(None) or issubclass(cls, SCALARS)


def globals_used(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function's code reads, in the order of their names."""
    namespace = function.__globals__
    return {
        name: namespace[name] for name in sorted(bytecode.summarize(function.__code__).variables & namespace.keys())
    }


def members_of(value: Any, most_items: int | None = None) -> list[Any]:
    """The objects that are one step away, with up to `most_items` of a container's. No code of the value runs."""
    cls = type(value)
    if _is_scalar(cls) or issubclass(cls, types.ModuleType):
        return []
    if issubclass(cls, (dict, types.MappingProxyType)):
        return list(itertools.islice(dict.values(value) if issubclass(cls, dict) else value.values(), most_items))
    if issubclass(cls, (list, tuple)):
        base: Any = list if issubclass(cls, list) else tuple
        return list(itertools.islice(base.__iter__(value), most_items))
    if cls is types.MethodType:
        return [value.__func__, value.__self__]
    if cls is types.BuiltinMethodType:
        return [value.__self__]
    if issubclass(cls, functools.partial):
        return [value.func, value.args, value.keywords]
    if cls is types.FunctionType:
        used = globals_used(value).values() if origins.is_users(value.__globals__) else ()
        return [*origins.closure_values(value), value.__defaults__, *used]
    if cls is types.GeneratorType:
        return [] if value.gi_frame is None else list(value.gi_frame.f_locals.values())
    if released.is_ours(cls.__module__):
        return [origins.own_dict(value).get("dataset")]
    return list(attributes(value).values())


def data_in(value: Any) -> list[Any]:
    """The members of what a sample may hold. Functions and models are no data, and an image holds only itself."""
    return [] if callable(value) or images.is_image(value) else members_of(value)


def reachable(
    roots: Iterable[Any], members: Callable[[Any], Iterable[Any]] = members_of, *, deepest: int | None = None
) -> Iterator[Any]:
    """Each object once, the nearest first. An object's `members` are listed only after it has been yielded."""
    seen: dict[int, object] = {}
    pending = collections.deque((root, 0) for root in roots)
    while pending:
        value, depth = pending.popleft()
        if _is_scalar(type(value)) or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if depth != deepest:
            with contextlib.suppress(RuntimeError):  # another thread is changing a container
                pending.extend((member, depth + 1) for member in members(value))
