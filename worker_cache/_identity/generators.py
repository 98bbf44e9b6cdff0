"""The state of the random generators: to see whether decoding draws from them, and to put them back."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class States:
    """The global generators of Python, NumPy and torch, and any others that are given."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        usable = (each for each in others if not isinstance(each, random.SystemRandom))
        self._generators = [random, np.random, torch.default_generator, *usable]
        self._states = list(map(_state, self._generators))

    def moved(self) -> bool:
        return list(map(_state, self._generators)) != self._states

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            if _state(generator) != state:
                _set_state(generator, state)


@contextlib.contextmanager
def preserved(others: Iterable[Any] = ()) -> Iterator[States]:
    states = States(others)
    try:
        yield states
    finally:
        states.restore()


def _state(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return generator.getstate() if hasattr(generator, "getstate") else pickle.dumps(generator.get_state(legacy=False))


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(pickle.loads(state))
