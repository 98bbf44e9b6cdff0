"""The state of the random generators: to see whether decoding draws from them, and to put them back."""

from __future__ import annotations

import base64
import contextlib
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
TORCH = "torch"
GLOBAL: dict[str, Any] = {TORCH: torch.default_generator, "random": random, "numpy": np.random}


class Held:
    """The generators that a dataset holds.

    Every step of albumentations draws a number to compare with its `p`, even where `p` is 1. Draws from a generator
    that only such steps hold are *idle*: they show nothing, and only decoding twice can tell whether a step is random.
    """

    def __init__(self) -> None:
        self._generators: dict[int, Any] = {}
        self._telling: set[int] = set()
        #: The ids of those that the user's own code reads. A library's pipeline holds one whether it needs it or not.
        self.depended_on: set[int] = set()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._generators.values())

    def add(self, generator: Any, holder: object = None, *, is_read: bool = True) -> None:
        self._generators[id(generator)] = generator
        if not _draws_idly(holder):
            self._telling.add(id(generator))
        if is_read and not is_from(holder, "albumentations") and not is_from(holder, "monai"):
            self.depended_on.add(id(generator))

    def is_idle(self, generator: Any) -> bool:
        return id(generator) in self._generators and id(generator) not in self._telling


def is_from(value: object, package: str) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(value).__mro__)


def _draws_idly(step: object) -> bool:
    cls = type(step)
    if not is_from(step, "albumentations"):
        return False
    settings: Mapping[str, Any] = vars(step)
    return settings.get("p") in (0, 1) and "Random" not in cls.__name__ and not cls.__name__.endswith("Of")


class States:
    """The global generators of Python, NumPy and torch, and any others that are given."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        usable = (each for each in others if not isinstance(each, random.SystemRandom))
        self._generators = [*GLOBAL.values(), *usable]
        self._is_idle = others.is_idle if isinstance(others, Held) else lambda _: False
        self._states = list(map(state_of, self._generators))

    def _moved(self) -> Iterator[tuple[Any, object]]:
        pairs = zip(self._generators, self._states, strict=True)
        return ((generator, state) for generator, state in pairs if state_of(generator) != state)

    def moved(self) -> bool:
        """Whether any generator has been drawn from, other than idly."""
        return any(not self._is_idle(generator) for generator, _ in self._moved())

    def restore(self) -> None:
        for generator, state in self._moved():
            set_state(generator, state)


@contextlib.contextmanager
def preserved(others: Iterable[Any] = ()) -> Iterator[States]:
    states = States(others)
    try:
        yield states
    finally:
        states.restore()


def state_of(generator: Any) -> Any:
    """In plain values, which can be compared, and which any checkpoint can hold."""
    if isinstance(generator, torch.Generator):
        return base64.b64encode(generator.get_state().numpy().data).decode()
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    return (
        generator.getstate() if hasattr(generator, "getstate") else _without_arrays(generator.get_state(legacy=False))
    )


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        version, words, spare = state
        generator.setstate((version, tuple(words), spare))
    else:
        generator.set_state(state)
