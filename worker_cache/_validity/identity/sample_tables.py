"""Finds what only lists a dataset's samples. Under `key=`, the keys stand for that, and the identity leaves it out."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from worker_cache._codec.classes import attributes
from worker_cache._reflection import bytecode, origins
from worker_cache._reflection.reached_code import ReachedCode
from worker_cache._torch.datasets import length_of

_CONTAINERS = (list, tuple, dict, set, frozenset)
_TABLE_PACKAGES = ("pandas", "pyarrow")
_DEEPEST, _MOST_MEMBERS = 6, 256


class SampleTables:
    """A *table* has a row for each sample. A *holder* is an object or a container that leads to one."""

    def __init__(self, dataset: Any, code: ReachedCode) -> None:
        self._code, self._length = code, length_of(dataset)
        self._tables: dict[int, Any] = {}
        #: The same tables, each with the position of the sample in its first row.
        self._listings: list[tuple[Any, int]] = []
        self._holders: set[int] = set()
        self._seen: set[int] = set()
        #: By the id of an object, its attributes that only follow from which samples there are.
        self._left_out: dict[int, set[str]] = {}
        #: The dataset's attributes and the variables in which anything was found.
        self.names: set[str] = set()
        if self._length is not None:
            self._search(dataset, self._length)

    def _search(self, dataset: Any, length: int) -> None:
        self._find(dataset, range(length), 0)
        closures = [value for each in self._code.own_functions for value in origins.closure_values(each)]
        variables = [(name, value) for name, values in self._code.variables.items() for value in values]
        for name, value in [*attributes(dataset).items(), ("contents", dataset), *variables]:
            if self._find(value, range(length), 1):
                self.names.add(name)
        for value in closures:
            self._find(value, range(length), 1)
        self.names |= self.left_out_of(dataset)

    def _find(self, value: Any, samples: range, depth: int) -> bool:
        """Whether this is a table or a holder, for the samples at these positions."""
        if id(value) not in self._seen and depth <= _DEEPEST:
            self._seen.add(id(value))
            # What cannot be looked into is no table, and so stays part of the identity.
            with contextlib.suppress(Exception):
                self._look_at(value, samples, depth)
        return id(value) in self._tables or id(value) in self._holders

    def _look_at(self, value: Any, samples: range, depth: int) -> None:
        if _rows_in(value) == len(samples) and not _lists_code(value):
            self._tables[id(value)] = value
            self._listings.append((value, samples.start))
        elif [each for each in self._members(value, samples) if self._find(*each, depth + 1)]:
            self._holders.add(id(value))

    def _members(self, value: Any, samples: range) -> list[tuple[Any, range]]:
        """Where to look on, each with the samples that a table there would list."""
        cls: Any = type(value)
        if cls in (list, tuple, dict):
            members = (value.values() if cls is dict else value) if len(value) <= _MOST_MEMBERS else ()
            return [(each, samples) for each in members]
        is_dataset = hasattr(cls, "__getitem__") and hasattr(cls, "__len__")
        is_plain = cls.__new__ is object.__new__ and not callable(value) and not origins.is_handle(value)
        if not is_plain or _rows_in(value) is not None or not (is_dataset or origins.is_users_class(cls)):
            return []
        found, length = attributes(value), len(samples)
        left_out = {name for name, each in found.items() if is_dataset and self._is_derived(value, name, each, length)}
        if origins.is_from(value, "datasets") and left_out:
            self._listings.append((value, samples.start))
        if left_out:
            self._left_out[id(value)] = left_out
            self._holders.add(id(value))
        if isinstance(value, ConcatDataset):
            self._holders.add(id(value.datasets))
            bounds = itertools.pairwise([0, *value.cumulative_sizes])
            return [(each, samples[start:stop]) for each, (start, stop) in zip(value.datasets, bounds, strict=False)]
        return [(each, samples) for name, each in found.items() if name not in left_out]

    def _is_derived(self, dataset: Any, name: str, value: Any, length: int) -> bool:
        """Whether an attribute is the length, or a collection that decoding does not read, such as class counts."""
        if isinstance(dataset, ConcatDataset) and name == "cumulative_sizes":
            return True
        if origins.is_from(dataset, "datasets") and name in ("_data", "_indices", "_fingerprint", "_info"):
            return length_of(dataset) == length
        # Another library's objects may be read by code that we do not follow.
        is_followed = isinstance(dataset, Dataset) or origins.is_users_class(type(dataset))
        is_read = name in self._code.names or self._code.looks_up_names or not is_followed
        if isinstance(value, (int, np.integer)) and not isinstance(value, bool) and value == length:
            measuring = getattr(type(dataset).__len__, "__code__", None)
            return not is_read or (measuring is not None and name in bytecode.summarize(measuring).names)
        return not is_read and not isinstance(value, tuple) and _rows_in(value) is not None

    def left_out_of(self, value: object) -> set[str]:
        return self._left_out.get(id(value), set())

    def is_holder(self, value: object) -> bool:
        return id(value) in self._holders

    def trimmed(self, value: Any) -> Any:
        """With each table in it replaced by the user's classes in its rows, whose code still counts."""
        if id(value) in self._tables:
            return ["a row for each sample", *sorted(_users_classes_in(value), key=lambda cls: cls.__qualname__)]
        if id(value) in self._holders and type(value) is dict:
            return {name: self.trimmed(each) for name, each in value.items()}
        if id(value) in self._holders and type(value) in (list, tuple):
            return type(value)(map(self.trimmed, value))
        return value

    def rows_at(self, positions: list[int]) -> list[list[Any]]:
        """For each of these samples, what the tables have for it."""
        rows: dict[int, list[Any]] = {position: [] for position in positions}
        for table, start in self._listings:
            listed = range(start, start + len(table))
            own = [position for position in positions if position in listed]
            for position, row in zip(own, _rows_at(table, [each - start for each in own]), strict=False):
                rows[position].append(row)
        return list(rows.values())


def _rows_in(value: Any) -> int | None:
    """None for anything but a collection in memory. No code of the user's is called."""
    base: Any = next((base for base in (*_CONTAINERS, range) if isinstance(value, base)), None)
    if base is not None:
        return int(base.__len__(value))
    is_array = isinstance(value, (np.ndarray, torch.Tensor)) and not isinstance(value, np.memmap)
    if is_array or any(origins.is_from(value, package) for package in _TABLE_PACKAGES):
        with contextlib.suppress(Exception):  # it is a single value, or has none yet
            return len(value)
    return None


def _rows_of(table: Any) -> Iterable[Any]:
    return dict.values(table) if isinstance(table, dict) else table if isinstance(table, _CONTAINERS) else ()


def _lists_code(value: Any) -> bool:
    """As a pipeline or a concatenation does, which may have as many members as there are samples by chance."""
    first = next(iter(_rows_of(value)), None)
    return callable(first) or isinstance(first, Dataset)


def _users_classes_in(table: Any) -> set[type]:
    classes = set(map(type, _rows_of(table)))
    if classes and classes <= {tuple, list}:
        classes = set(map(type, itertools.chain.from_iterable(_rows_of(table))))
    elif classes == {dict}:
        classes = set(map(type, itertools.chain.from_iterable(map(dict.values, _rows_of(table)))))
    return set(filter(origins.is_users_class, classes))


def _rows_at(table: Any, positions: list[int]) -> Sequence[Any]:
    """Empty for a table that has no order."""
    if origins.is_from(table, "datasets"):
        table, positions = table.with_format("arrow")[positions], list(range(len(positions)))
    if origins.is_from(table, "pyarrow"):
        return list(table.take(positions).to_pylist()) if positions else []
    if origins.is_from(table, "pandas"):
        table, positions = table.take(positions).to_numpy(), list(range(len(positions)))
    if isinstance(table, (np.ndarray, torch.Tensor)) and table.ndim == 1:
        return list(table[positions].tolist())
    if isinstance(table, dict) and not all(map(table.__contains__, positions)):
        table = list(table.values())
    return [] if isinstance(table, (set, frozenset)) else [table[each] for each in positions]
