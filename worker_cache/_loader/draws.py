"""The generators that a sampler may draw from, and their states."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, Sampler

from worker_cache._reflection import origins
from worker_cache._reflection.generators import (
    GENERATOR_TYPES,
    GLOBAL,
    TORCH,
    is_same_state,
    raw_state,
    set_raw_state,
    set_state,
    state_of,
)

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


def distributed_shuffler(loader: DataLoader[Any]) -> DistributedSampler[Any] | None:
    return next((each for each in samplers_of(loader) if isinstance(each, DistributedSampler) and each.shuffle), None)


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
    """Stands in for the global generators after a resume, so that the program's own are left alone."""

    def __init__(self) -> None:
        self._states = _raw_states(GLOBAL)
        self._programs = self._states.copy()
        self._in_use: set[str] = set()

    def untouched(self) -> list[str]:
        """The generators that the program has not used since. For those, this has what an unbroken run would have."""
        programs = _raw_states(self._states)
        return [name for name, state in programs.items() if is_same_state(state, self._programs[name])]

    def stands_in_for(self, name: str) -> bool:
        return name in self._states

    def keep_only(self, names: Iterable[str]) -> bool:
        """Leave the other generators to the program. Returns whether any is kept."""
        self._states = {name: self._states[name] for name in names if name in self._states}
        return bool(self._states)

    def give_way_to_a_restored_program(self, saved: States) -> None:
        """A program that has put a generator back itself expects the loader to draw from it."""
        self.keep_only([name for name in self._states if state_of(GLOBAL[name]) != saved.get(name)])

    @contextlib.contextmanager
    def in_use(self, names: Iterable[str] = GLOBAL) -> Iterator[None]:
        programs = _raw_states((self._states.keys() & names) - self._in_use)
        try:
            self._in_use.update(programs)
            _set_raw_states({name: self._states[name] for name in programs})
            yield
        finally:
            self._states.update(_raw_states(programs))
            _set_raw_states(programs)
            self._in_use.difference_update(programs)


def _raw_states(names: Iterable[str]) -> dict[str, Any]:
    return {name: raw_state(GLOBAL[name]) for name in names}


def _set_raw_states(states: dict[str, Any]) -> None:
    for name, state in states.items():
        set_raw_state(GLOBAL[name], state)
