"""Tells random steps from steady ones, and cuts a pipeline between them."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from worker_cache._compat import released
from worker_cache._reflection import bytecode, objects, origins
from worker_cache._reflection.draws import RANDOM_NAME
from worker_cache._reflection.generators import GENERATOR_TYPES
from worker_cache._reflection.reached_code import ReachedCode
from worker_cache._source.libraries.albumentations import Albumentations
from worker_cache._source.libraries.library import Library
from worker_cache._source.libraries.monai import Monai
from worker_cache._source.libraries.torchaudio import Torchaudio
from worker_cache._source.libraries.torchvision import Torchvision

_LIBRARIES = (Torchvision(), Albumentations(), Monai(), Torchaudio())
#: The functions and modules of these packages say in their names and their code whether they draw.
_PLAIN_PACKAGES = {"numpy", "torch", "PIL", "cv2", "torchvision", "torchaudio"}
_MOST_ITEMS = 128


def library_of_pipeline(value: object) -> Library | None:
    return next((library for library in _LIBRARIES if library.is_pipeline(value)), None)


def library_of(value: object) -> Library | None:
    """The library of a pipeline, or of a single step."""
    return library_of_pipeline(value) or next((library for library in _LIBRARIES if library.is_step(value)), None)


def flattened(step: Any) -> list[Any]:
    return [leaf for leaf, _ in _with_pipelines(step, ())]


def name_of(step: Any) -> str:
    return step.__name__ if isinstance(step, (types.FunctionType, types.BuiltinFunctionType)) else type(step).__name__


def _members(value: Any) -> list[Any]:
    """The objects that a step holds or, for the user's function, refers to."""
    is_installed_function = isinstance(value, types.FunctionType) and not origins.is_users(value.__globals__)
    is_opaque = is_installed_function or origins.is_handle(value) or released.is_ours(type(value).__module__)
    return [] if is_opaque else objects.members_of(value, _MOST_ITEMS)


def parts_of(step: Any) -> Iterator[Any]:
    """The step, and every object inside it."""
    return objects.reachable([step], _members)


def may_draw(step: Any, _seen: frozenset[int] = frozenset()) -> bool:
    """Taking a steady step for a random one only costs time, so this errs on that side."""
    if id(step) in _seen:
        return False
    seen = _seen | {id(step)}
    if (library := library_of_pipeline(step)) is not None:
        return any(may_draw(inner, seen) for inner in library.steps_of(step))
    if isinstance(step, GENERATOR_TYPES):
        return True
    library = library_of(step)
    by_itself = None if library is None else library.draws(step)
    if by_itself or _code_draws(step, only_the_users=by_itself is not None or _keeps_generators(library)):
        return True
    # A step of albumentations holds a generator and its own methods whether it is random or not.
    members = [each for each in _members(step) if not (_keeps_generators(library) and _is_in_every_step(each, step))]
    return any(may_draw(each, seen) for each in members)


def _keeps_generators(library: Library | None) -> bool:
    return isinstance(library, (Albumentations, Monai))


def _is_in_every_step(member: object, step: object) -> bool:
    held = member.values() if isinstance(member, dict) else ()
    return isinstance(member, GENERATOR_TYPES) or any(getattr(each, "__self__", None) is step for each in held)


def _code_draws(step: Any, *, only_the_users: bool) -> bool:
    if isinstance(step, types.BuiltinFunctionType):
        return RANDOM_NAME.fullmatch(step.__name__) is not None
    if isinstance(step, type):
        return RANDOM_NAME.fullmatch(step.__name__) is not None
    if not callable(step) and not origins.is_users_class(type(step)):
        return False
    code = ReachedCode([step if isinstance(step, types.FunctionType) else type(step)])
    summaries = [bytecode.summarize(function.__code__) for function in code.own_functions]
    own = {name for summary in summaries for name in (*summary.names, *summary.variables)}
    names = own if only_the_users else own | code.names
    # Dropout and its like are steady in a model that is being evaluated.
    if isinstance(step, torch.nn.Module) and not step.training and library_of(step) is None:
        return False
    if any(map(RANDOM_NAME.fullmatch, names)):
        return True
    variables = (value for values in code.variables.values() for value in values)
    return any(library_of(value) is not None and may_draw(value, frozenset({id(step)})) for value in variables)


class Parts(NamedTuple):
    """The two parts of a pipeline, each None if it has no steps."""

    head: Any
    tail: Any


def is_unknown(step: Any) -> bool:
    """Whether this is an installed step of which we cannot say that it is steady."""
    step = step.func if isinstance(step, functools.partial) else getattr(step, "__func__", step)
    if isinstance(step, types.FunctionType):
        module, is_users = str(step.__globals__.get("__name__")), origins.is_users(step.__globals__)
    else:
        cls = step if isinstance(step, type) else type(step)
        module, is_users = cls.__module__, origins.is_users_class(cls)
    package = module.partition(".")[0]
    is_plain = package in _PLAIN_PACKAGES or package in sys.stdlib_module_names or released.is_ours(module)
    return not (is_users or is_plain or library_of(step) is not None)


def steady_steps(step: Any, *, trusts_unknown_steps: bool = False) -> int:
    """How many of the flattened steps can be cached. That is all of them unless one may draw."""
    leaves = list(_with_pipelines(step, ()))
    is_live = [may_draw(leaf) or (is_unknown(leaf) and not trusts_unknown_steps) for leaf, _ in leaves]
    if not any(is_live):
        return len(leaves)
    count = is_live.index(True)
    deferred = (any(each.defers(around, leaf) for each in _LIBRARIES) for leaf, around in leaves[:count])
    return next((place for place, is_deferred in enumerate(deferred) if is_deferred), count)


def _with_pipelines(step: Any, around: tuple[Any, ...]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """The flattened steps, each with the pipelines that it lies in."""
    library = library_of_pipeline(step)
    if library is None:
        yield step, around
    else:
        for inner in library.steps_of(step):
            yield from _with_pipelines(inner, (*around, step))


def cut(step: Any, count: int) -> Parts:
    """Cut after `count` of the flattened steps. Nested pipelines stay nested, because each has its own settings."""
    library = library_of_pipeline(step)
    if library is None or not count or count >= len(flattened(step)):
        return Parts(step, None) if count else Parts(None, step)
    head, tail = [], []
    for inner in library.steps_of(step):
        parts = cut(inner, count)
        head += [] if parts.head is None else [parts.head]
        tail += [] if parts.tail is None else [parts.tail]
        count = max(count - len(flattened(inner)), 0)
    return Parts(library.with_steps(step, head), library.continuing(library.with_steps(step, tail)))


def generators_in(step: Any) -> list[Any]:
    return [part for part in parts_of(step) if isinstance(part, GENERATOR_TYPES)]
