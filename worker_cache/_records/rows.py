"""From the indices of a batch to the cache and the key of each sample."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Subset

from worker_cache._records import keys
from worker_cache._records.sample_keys import SampleKeys
from worker_cache._records.stores.protocol import MAX_DENSE_KEY, NAMED_KEYS, Key
from worker_cache._system.lazy import lazy
from worker_cache._torch.datasets import through

#: Many integers, without an object for each.
Numbers = NDArray[np.int64]


def as_list(values: Sequence[Any] | Numbers) -> Sequence[Any]:
    return values.tolist() if isinstance(values, np.ndarray) else values  # type: ignore[no-any-return, unused-ignore]


def dense_limit(length: int | None) -> int:
    """Indices from 0 up to this are their own keys."""
    return min(length or 0, MAX_DENSE_KEY)


class Rows(NamedTuple):
    """The samples of one batch. A sample's *place* is its position in the batch."""

    #: The number of each sample's cache in the concatenation, or one number for all.
    caches: Numbers | int
    #: An array has dense keys, or NAMED_KEYS.
    keys: Sequence[Key] | NDArray[Any]
    #: What the dataset is given to decode each sample.
    arguments: Sequence[Any] | Numbers

    def by_cache(self, places: Sequence[int] | None = None) -> Mapping[int, Sequence[int]]:
        """These places, or all of them, by the number of their cache."""
        places = range(len(self.keys)) if places is None else places
        if isinstance(self.caches, int):
            return {self.caches: places} if places else {}
        groups, caches = collections.defaultdict(list), self.caches.tolist()
        for place in places:
            groups[caches[place]].append(place)
        return groups

    def between(self, start: int, stop: int) -> Rows:
        caches = self.caches if isinstance(self.caches, int) else self.caches[start:stop]
        return Rows(caches, self.keys[start:stop], self.arguments[start:stop])

    def cache_at(self, place: int) -> int:
        return self.caches if isinstance(self.caches, int) else int(self.caches[place])

    def keys_at(self, places: Sequence[int]) -> list[Key]:
        return _picked(self.keys, places)

    def arguments_at(self, places: Sequence[int]) -> list[Any]:
        return _picked(self.arguments, places)


def _picked(values: Sequence[Any] | Numbers, places: Sequence[int]) -> list[Any]:
    if isinstance(values, np.ndarray):
        picked: list[Any] = values.take(places).tolist() if len(places) else []
        return picked
    return [values[place] for place in places]


class Member(NamedTuple):
    """The subsets that lead to one cached dataset, outermost first, and how that dataset's samples are keyed."""

    subsets: Sequence[Subset[Any]]
    length: int | None
    keys: SampleKeys | None
    #: Is given an index that has no key. It raises, unless the dataset runs live and so needs none.
    on_unkeyed: Callable[[Any], None]

    @property
    def positions(self) -> int:
        """The indices from 0 up to this are their own keys, or have theirs in the table."""
        return dense_limit(self.length) if self.keys is None else len(self.keys.table)

    def arguments(self, indices: Iterable[Any]) -> list[Any]:
        return list(map(keys.as_argument, through(self.subsets, indices)))

    def keyed(self, indices: Iterable[Any]) -> tuple[list[Key], list[Any]]:
        """Keys and arguments. A negative index gets a key of its own: only the dataset knows what it means."""
        inner, positions = through(self.subsets, indices), self.positions
        for index in inner:
            if type(index) is not int or not 0 <= index < positions:
                break
        else:
            return inner if self.keys is None else self.keys.table.take(inner).tolist(), inner
        arguments = list(map(keys.as_argument, inner))
        return list(map(self._key_of, arguments)), arguments

    def _key_of(self, argument: Any) -> Key:
        if self.keys is not None:
            return self.keys.of(argument)
        if type(argument) is int and 0 <= argument < self.positions:
            return argument
        key = keys.key_of_index(argument)
        if key is None:
            self.on_unkeyed(argument)
        return key or 0


class Keys:
    """Indexes a concatenation of caches. One cache is a concatenation of one, and needs no bounds."""

    def __init__(
        self, members: Sequence[Member], subsets: Sequence[Subset[Any]] = (), bounds: Numbers | None = None
    ) -> None:
        """`subsets` lie around the concatenation. `bounds` has the first index of each member, and the total length."""
        self._members, self._subsets, self._bounds = members, subsets, bounds
        self._has_keys = any(each.keys is not None for each in members)

    def rows(self, indices: Iterable[Any]) -> Rows:
        caches: Numbers | int = 0
        if self._bounds is not None:
            caches, indices = self._locate(indices, self._bounds)
        if isinstance(indices, np.ndarray) and self._are_positions(caches, indices):
            if not self._has_keys:
                return Rows(caches, indices, indices)
            table, starts = self._joint_table
            return Rows(caches, table.take(indices + starts[caches]), indices)
        if isinstance(caches, int):
            return self._as_arrays(caches, *self._members[caches].keyed(indices))
        keyed = [self._members[cache].keyed([index]) for cache, index in zip(caches.tolist(), indices, strict=True)]
        return self._as_arrays(caches, [key for (key,), _ in keyed], [argument for _, (argument,) in keyed])

    def _as_arrays(self, caches: Numbers | int, own_keys: list[Any], arguments: list[Any]) -> Rows:
        """Named keys are as quick as dense ones only if their positions are known."""
        if not self._has_keys or not all(type(each) is int and abs(each) < MAX_DENSE_KEY for each in arguments):
            return Rows(caches, own_keys, arguments)
        are_named = int not in map(type, own_keys)
        packed = np.frombuffer(b"".join(own_keys), NAMED_KEYS) if are_named else own_keys
        return Rows(caches, packed, np.array(arguments, np.int64))

    def _locate(self, indices: Iterable[Any], bounds: Numbers) -> tuple[Numbers, Numbers]:
        """Each sample's member, and its index there. Bad indices raise what they do in a `ConcatDataset`."""
        if self._subsets or not isinstance(indices, np.ndarray):
            indices = np.array(list(map(operator.index, through(self._subsets, indices))), np.int64)
        # As an unsigned number, a negative index is too large as well.
        if indices.view(np.uint64).max(initial=0) >= bounds[-1]:
            if indices.max() >= bounds[-1]:
                raise IndexError(f"index {indices.max()} is out of range for a ConcatDataset of {bounds[-1]} samples")
            if indices.min() < -bounds[-1]:
                raise ValueError("absolute value of index should not exceed dataset length")
            indices = indices % bounds[-1]
        caches = bounds.searchsorted(indices, "right") - 1
        return caches, indices - bounds[caches]

    def _are_positions(self, caches: Numbers | int, indices: NDArray[Any]) -> bool:
        is_integers = indices.dtype == np.int64 and indices.ndim == 1
        return is_integers and not np.count_nonzero(indices.view(np.uint64) >= self._limits[caches])

    @lazy
    def _limits(self) -> NDArray[np.uint64]:
        """For each member, the indices below this can be keyed all at once."""
        return np.array([each.positions if self._is_plain(each) else 0 for each in self._members], np.uint64)

    def _is_plain(self, member: Member) -> bool:
        return not member.subsets and (member.keys is not None) == self._has_keys

    @lazy
    def _joint_table(self) -> tuple[NDArray[np.void], Numbers]:
        """The keys of all members, and where those of each start."""
        tables = [np.empty(0, NAMED_KEYS) if each.keys is None else each.keys.table for each in self._members]
        joint = tables[0] if len(tables) == 1 else np.concatenate(tables)
        return joint, np.cumsum([0, *map(len, tables)])
