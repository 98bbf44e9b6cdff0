"""The functions in a dataset's code that could keep what they have read from a file, for later samples."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

from worker_cache._reflection.reached_code import ReachedCode
from worker_cache._reflection.writes import SELF, writes_of


class Keeper(NamedTuple):
    #: Whether it is certain to keep it, as `functools.lru_cache` does.
    is_memoized: bool
    #: Whether it keeps it in a variable, which all the datasets of a process share.
    is_global: bool
    #: For a global one, whether it is seen to keep nothing at the moment.
    is_empty: bool


def keepers_in(code: ReachedCode, memoized_values: Iterable[Any]) -> dict[int, Keeper]:
    """By the id of their code. `memoized_values` are the functions behind the memos that the dataset itself holds."""
    counters = code.counted - code.names - code.variables.keys()
    keepers = {}
    for function in code.own_functions:
        writes = writes_of(function.__code__)
        chains = [chain for chain in writes.assigned | writes.edited if counters.isdisjoint(chain)]
        values = [value for chain in chains if chain[0] != SELF for value in code.variables.get(chain[0], ())]
        if chains:
            keepers[id(function.__code__)] = Keeper(False, bool(values), all(map(_is_empty, values)))
    for function in memoized_values:
        keepers[_id_of_code(function)] = Keeper(True, False, False)
    for memo in code.memoized:
        is_method = "." in getattr(memo, "__qualname__", "")
        keepers[_id_of_code(memo)] = Keeper(True, not is_method, not memo.cache_info().currsize)
    return keepers


def _id_of_code(function: Any) -> int:
    return id(getattr(inspect.unwrap(function), "__code__", None))


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, (dict, list)) and not len(value))
