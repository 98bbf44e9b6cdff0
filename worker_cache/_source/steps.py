"""Tells random steps from steady ones, and cuts a pipeline between them."""

from __future__ import annotations

import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from worker_cache._compat import released
from worker_cache._reflection import bytecode, objects, origins
from worker_cache._reflection.generators import GENERATOR_TYPES
from worker_cache._reflection.reached_code import ReachedCode
from worker_cache._source.libraries.albumentations import Albumentations
from worker_cache._source.libraries.library import Library
from worker_cache._source.libraries.monai import Monai
from worker_cache._source.libraries.torchvision import Torchvision

_LIBRARIES = (Torchvision(), Albumentations(), Monai())
_RANDOM_NAME = re.compile(
    r"(.*_)?(rand.*|rng|dropout.*)|choices?|shuffle|permutation|urandom|uuid4|gauss|rvs|multinomial|poisson"
    r"|(uniform|normal|bernoulli|exponential)_|uniform|normal|bernoulli|Random.*|Beta|Normal|Uniform"
)
_MOST_ITEMS = 128


def library_of_pipeline(value: object) -> Library | None:
    return next((library for library in _LIBRARIES if library.is_pipeline(value)), None)


def library_of(value: object) -> Library | None:
    """The library of a pipeline, or of a single step."""
    return library_of_pipeline(value) or next((library for library in _LIBRARIES if library.is_step(value)), None)


def flattened(step: Any) -> list[Any]:
    library = library_of_pipeline(step)
    return [step] if library is None else [leaf for inner in library.steps_of(step) for leaf in flattened(inner)]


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
    members = [each for each in _members(step) if not (_keeps_generators(library) and _is_in_every_step(each))]
    return any(may_draw(each, seen) for each in members)


def _keeps_generators(library: Library | None) -> bool:
    return isinstance(library, (Albumentations, Monai))


def _is_in_every_step(member: object) -> bool:
    return isinstance(member, GENERATOR_TYPES) or (isinstance(member, dict) and any(map(callable, member.values())))


def _code_draws(step: Any, *, only_the_users: bool) -> bool:
    if isinstance(step, types.BuiltinFunctionType):
        return _RANDOM_NAME.fullmatch(step.__name__) is not None
    if isinstance(step, type):
        return _RANDOM_NAME.fullmatch(step.__name__) is not None
    if not callable(step) and not origins.is_users_class(type(step)):
        return False
    code = ReachedCode([step if isinstance(step, types.FunctionType) else type(step)])
    summaries = [bytecode.summarize(function.__code__) for function in code.own_functions]
    own = {name for summary in summaries for name in (*summary.names, *summary.variables)}
    names = own if only_the_users else own | code.names
    # Dropout and its like are steady in a model that is being evaluated.
    if isinstance(step, torch.nn.Module) and not step.training and library_of(step) is None:
        return False
    if any(map(_RANDOM_NAME.fullmatch, names)):
        return True
    variables = (value for values in code.variables.values() for value in values)
    return any(library_of(value) is not None and may_draw(value, frozenset({id(step)})) for value in variables)


class Parts(NamedTuple):
    """The two parts of a pipeline, each None if it has no steps."""

    head: Any
    tail: Any


def steady_steps(step: Any) -> int:
    """How many of the flattened steps can be cached. That is all of them unless one may draw."""
    leaves, library = flattened(step), library_of_pipeline(step)
    count = next((place for place, leaf in enumerate(leaves) if may_draw(leaf)), len(leaves))
    if library is None or count == len(leaves):
        return count
    return next((place for place, leaf in enumerate(leaves[:count]) if library.defers(step, leaf)), count)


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
