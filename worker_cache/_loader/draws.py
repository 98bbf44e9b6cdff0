"""The generators that a sampler may draw from, and their states."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Sampler

from worker_cache._reflection import origins
from worker_cache._reflection.generators import GENERATOR_TYPES, GLOBAL, TORCH, set_state, state_of

#: By the generator's name, in plain values that any checkpoint can hold.
States = dict[str, Any]


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """The loader's sampler, and those that it wraps."""
    found = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    for sampler in found:
        for name, value in origins.own_dict(sampler).items():
            is_sampler = isinstance(value, Sampler) or "sampler" in f"{name} {type(value).__name__}".lower()
            if is_sampler and not any(value is each for each in found):
                found.append(value)
    return found


class Generators:
    """The global ones, and those that the loader and its samplers hold."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        held = {"loader": loader.generator}
        for number, sampler in enumerate(samplers_of(loader)):
            held.update({f"{number}.{name}": value for name, value in origins.own_dict(sampler).items()})
        self._named = dict(GLOBAL)
        for name, value in held.items():
            has_state = isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)
            if has_state and not any(value is each for each in self._named.values()):
                self._named[name] = value

    def states(self, names: Iterable[str] | None = None) -> States:
        return {name: state_of(self._named[name]) for name in (self._named if names is None else names)}

    def usual_states(self) -> States:
        """Without Python's and NumPy's global generators, which few samplers use."""
        return self.states(name for name in self._named if name == TORCH or name not in GLOBAL)

    def restore(self, states: States) -> None:
        for name in states.keys() & self._named.keys():
            set_state(self._named[name], states[name])


class PrivateStates:
    """Stands in for global generators while a resumed sampler draws, and leaves the program's own alone."""

    def __init__(self, names: Iterable[str]) -> None:
        self._states = _global_states({TORCH, *(name for name in names if name in GLOBAL)})
        self._programs = self._states
        self._is_in_use = False

    def has_been_alone(self) -> bool:
        """Whether the program has left the generators as they were. Then this has what an unbroken run would have."""
        return _global_states(self._states) == self._programs

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if self._is_in_use:
            yield
            return
        programs = _global_states(self._states)
        try:
            self._is_in_use = True
            _restore_global(self._states)
            yield
        finally:
            self._states = _global_states(self._states)
            _restore_global(programs)
            self._is_in_use = False


def _global_states(names: Iterable[str]) -> States:
    return {name: state_of(GLOBAL[name]) for name in names}


def _restore_global(states: States) -> None:
    for name, state in states.items():
        set_state(GLOBAL[name], state)
