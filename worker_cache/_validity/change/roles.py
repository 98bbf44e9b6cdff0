"""What decoding does with each part of a dataset's state, as far as its code shows.

A *path* is attribute names joined by dots. It starts at the dataset, or at the label of a global or a class member.
The items of a container have the container's path, and a variable of a closure is its name in angle brackets.
"""

from __future__ import annotations

import enum
import functools
import types

from worker_cache._codec.classes import module_name
from worker_cache._reflection import origins
from worker_cache._reflection.reached_code import ReachedCode
from worker_cache._reflection.writes import SELF, Chain, writes_of

#: The methods of a network or a sparse matrix can write its contents, but those are no bookkeeping.
_HOLDERS_OF_DATA = ("torch.nn.", "scipy.sparse.")


class Role(enum.IntEnum):
    """Whatever lies inside a path has that path's role, unless its own is a later one."""

    READ = 0
    #: The user's decoding code sets it, as it does something that it loads on first use.
    ASSIGNED = 1
    #: The user's decoding code changes its contents, as it does those of a memo.
    EDITED = 2
    #: A library's object writes to it when it is used.
    BOOKKEEPING = 3
    #: No code that decoding reaches mentions it.
    UNREAD = 4
    #: A counter or a log, which is added to and never read.
    COUNTED = 5


def joined(path: str, *names: str) -> str:
    return ".".join(filter(None, (path, *names)))


def role_of_name(code: ReachedCode, name: str) -> Role:
    if name in code.names:
        return Role.READ
    return Role.COUNTED if name in code.counted else Role.READ if code.looks_up_names else Role.UNREAD


def _writes(function: types.FunctionType) -> list[tuple[Chain, Role]]:
    writes = writes_of(function.__code__)
    found = [*((chain, Role.ASSIGNED) for chain in writes.assigned), *((chain, Role.EDITED) for chain in writes.edited)]
    return found if origins.is_users(function.__globals__) else [(chain, Role.BOOKKEEPING) for chain, _ in found]


def written_in_instances(code: ReachedCode, cls: type) -> dict[str, Role]:
    """The paths from an instance of `cls` that its own methods write to."""
    found: dict[str, Role] = {}
    for base in cls.__mro__:
        for function in code.methods.get(base, ()) if not module_name(base).startswith(_HOLDERS_OF_DATA) else ():
            for chain, role in _writes(function):
                if chain[0] == SELF and chain[1:]:
                    found[joined(*chain)] = max(role, found.get(joined(*chain), role))
        for name in code.names & vars(base).keys():
            if isinstance(vars(base)[name], functools.cached_property):
                found[name] = Role.ASSIGNED
    return found


def written_in_closure(function: types.FunctionType) -> dict[str, Role]:
    return {joined(*chain): role for chain, role in _writes(function) if chain[0].startswith("<")}


def written_variables(code: ReachedCode) -> dict[str, Role]:
    """The globals and class attributes that the user's code writes to."""
    writes = (pair for function in code.own_functions for pair in _writes(function))
    found = {joined(*chain): role for chain, role in writes if chain[0] != SELF}
    for cls in filter(origins.is_users_class, list(code.methods)):
        for path, role in written_in_instances(code, cls).items():
            found[joined(cls.__name__, path)] = role
    return found
