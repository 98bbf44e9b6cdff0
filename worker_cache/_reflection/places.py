"""Finds the places from which a dataset could call a function."""

from __future__ import annotations

import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from worker_cache._compat import released
from worker_cache._reflection import objects, origins
from worker_cache._reflection.hooks import Hook, Place, unhooked

_MOST_OBJECTS, _MOST_ITEMS = 5000, 64
_WRAPPERS = {Hook, staticmethod}


def in_library(
    module: types.ModuleType, paths: Iterable[str], dataset: Any, namespaces: Iterable[Any] | None = None
) -> dict[str, list[Place]]:
    """By their paths from the module, the places of those functions that this version has. Their own come first."""
    homes = {path: home for path in paths if (home := _at_path(module, path)) is not None}
    # A function of a module may have been imported by name, or be kept in an attribute.
    elsewhere = of_functions([homes[path].function() for path in homes if "." not in path], dataset, namespaces)
    return {path: [home, *elsewhere.get(id(home.function()), ())] for path, home in homes.items()}


def _at_path(module: types.ModuleType, path: str) -> Place | None:
    *holders, name = path.split(".")
    holder: Any = module
    for each in holders:
        holder = getattr(holder, each, None)
    if not hasattr(holder, name):
        return None
    place = Place(holder if isinstance(holder, type) else origins.own_dict(holder), name)
    return None if place.get() is None else place


def of_functions(
    functions: Iterable[Any], dataset: Any, namespaces: Iterable[Any] | None = None
) -> dict[int, list[Place]]:
    """By the id of each function, the globals, attributes, closures and partials that hold it.

    Beside what the dataset leads to, it looks in these namespaces, or else in those of all modules.
    """
    if namespaces is None:
        modules = list(sys.modules.items())
        namespaces = (origins.own_dict(module) for name, module in modules if not released.is_ours(name))
    found: dict[int, list[Place]] = {id(function): [] for function in functions}
    holders = itertools.chain(namespaces, _holders(dataset)) if found else ()
    for holder in {id(each): each for each in holders}.values():
        if isinstance(holder, types.CellType):
            members = {"cell_contents": holder.cell_contents}
        elif isinstance(holder, functools.partial):
            members = {"func": holder.func}
        else:
            members = dict(vars(holder) if isinstance(holder, type) else holder)
        if found.keys().isdisjoint(map(id, members.values())) and _WRAPPERS.isdisjoint(map(type, members.values())):
            continue  # this spares most holders the loop
        for name, member in members.items():
            held = member.__func__ if type(member) is staticmethod else member
            if (places := found.get(id(unhooked(held)))) is not None:
                places.append(Place(holder, name))
    return found


def _holders(dataset: Any) -> Iterator[Any]:
    for value in itertools.islice(objects.reachable([dataset], _members), _MOST_OBJECTS):
        if type(value) is types.FunctionType:
            yield value.__globals__
            cells = zip(value.__closure__ or (), origins.closure_values(value), strict=True)
            yield from (cell for cell, contents in cells if contents is not None)
        elif type(value) is functools.partial:
            yield value
        elif type(value) is dict:
            yield from [value] if len(value) <= _MOST_ITEMS else []
        elif not released.is_ours(type(value).__module__):
            yield origins.own_dict(value)
            yield from _users_classes(value)


def _members(value: Any) -> list[Any]:
    methods = (each for cls in _users_classes(value) for member in vars(cls).values() for each in _code_in(member))
    return [] if origins.is_handle(value) else [*objects.members_of(value, _MOST_ITEMS), *methods]


def _code_in(member: Any) -> list[Any]:
    return list(map(unhooked, origins.functions_in(member)))


def _users_classes(value: Any) -> list[type]:
    return list(filter(origins.is_users_class, type(value).__mro__))


def of_method(cls: type, name: str) -> list[Place]:
    """The class that defines a method for `cls`, and those below `cls` that define it again."""
    defining = [next(base for base in cls.__mro__ if name in vars(base))]
    pending: list[type] = type.__subclasses__(cls)
    while pending:
        subclass = pending.pop()
        pending += type.__subclasses__(subclass)
        defining += [subclass] if name in vars(subclass) else []
    return [Place(each, name) for each in dict.fromkeys(defining)]
