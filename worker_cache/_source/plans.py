"""What a split sample stores about how to put it together again."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
import torch
from xxhash import xxh3_128

from worker_cache._codec import images
from worker_cache._codec.pixels import Pixels
from worker_cache._codec.serialize import serialize
from worker_cache._errors import UncacheableError
from worker_cache._source import placeholders
from worker_cache._source.placeholders import HOLE, Destination, Path

#: The path of an array or an image that occurs again, and that of its first occurrence. Each starts with 0 if it
#: leads into the sample, and with `_INPUTS` if it leads into the inputs of the live steps.
Repeat = tuple[Path, Path]

_INPUTS = 1
#: Smaller fields are often equal by chance, which would give samples plans of their own.
_SMALLEST_COMPARED = 256


class Plan(NamedTuple):
    #: For each call, the place of its pipeline.
    places: Sequence[str]
    destinations: Sequence[Destination]
    #: What is one object again after reading, as a step that works in place needs.
    same_objects: Sequence[Repeat]
    #: What is copied from its first occurrence, as the input of an image's second view is.
    same_contents: Sequence[Repeat] = ()

    def pack(self) -> bytes:
        return bytes(msgpack.packb(list(self if self.same_contents else self[:-1])))

    def calls_that_hold_the_inputs(self) -> list[int] | None:
        """For each call, the first with the same input. None if anything else is repeated."""
        firsts = list(range(len(self.places)))
        for path, first in (*self.same_contents, *self.same_objects):
            if not all(each[0] == _INPUTS and each[2:] == (0,) for each in (path, first)):
                return None
            firsts[path[1]] = firsts[first[1]]
        return firsts


@functools.lru_cache(maxsize=256)
def unpack_plan(plan: bytes) -> Plan:
    return Plan(*msgpack.unpackb(plan, use_list=False))


class Repeats:
    """Keeps each array and image of one sample once."""

    def __init__(self, *, compares_contents: bool) -> None:
        self._compares_contents = compares_contents
        self._firsts: dict[Hashable, Path] = {}
        self.of_objects: list[Repeat] = []
        self.of_contents: list[Repeat] = []

    def take_out(self, sample_and_inputs: Any) -> Any:
        return placeholders.with_leaves_by_path(sample_and_inputs, self._unless_repeated)

    def _unless_repeated(self, value: Any, path: Path) -> Any:
        is_data = isinstance(value, (np.ndarray, torch.Tensor)) or images.is_image(value)
        if not is_data or not all(type(key) in (int, str) for key in path):
            return value
        if (first := self._firsts.setdefault(id(value), path)) != path:
            self.of_objects.append((path, first))
            return HOLE
        contents = _digest(value) if self._compares_contents and path[0] == _INPUTS else None
        if contents is not None and (first := self._firsts.setdefault(contents, path)) != path:
            self.of_contents.append((path, first))
            return HOLE
        return value


def _digest(value: Any) -> bytes | None:
    try:
        layout, chunks = serialize(value)
    except UncacheableError:
        return None
    digest = xxh3_128(layout)
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest() if sum(map(len, chunks)) >= _SMALLEST_COMPARED else None


def put_in_repeats(value: Any, same_objects: Sequence[Repeat], same_contents: Sequence[Repeat]) -> Any:
    for path, first in same_contents:
        value = placeholders.put_in(value, path, _copied(placeholders.field_at(value, first)))
    for path, first in same_objects:
        value = placeholders.put_in(value, path, placeholders.field_at(value, first))
    return value


def _copied(value: Any) -> Any:
    if type(value) is Pixels:
        # Fused steps only read its bytes. Any other step gets a copy of its own, which it may edit.
        twin, build = copy.copy(value), value.build
        twin.build = value.build = lambda: _copied(build())
        return twin
    if images.is_image(value):
        image = value.copy()
        image.format = value.format
        return image
    return value.copy(order="K") if isinstance(value, np.ndarray) else value.clone()
