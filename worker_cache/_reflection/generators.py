"""The state of the random generators: to see whether decoding draws from them, and to put them back."""

from __future__ import annotations

import base64
import contextlib
import ctypes
import gc
import itertools
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from worker_cache._reflection import objects, origins
from worker_cache._reflection.idle_draws import draws_idly

GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
TORCH = "torch"
GLOBAL: dict[str, Any] = {TORCH: torch.default_generator, "random": random, "numpy": np.random}
_MOST_OBJECTS, _MOST_ITEMS = 2000, 64
#: The bytes of a Mersenne twister's words and position.
_TWISTER_SIZE = 625 * 4
#: By those bytes, the state of one of NumPy's older generators.
_legacy_states: dict[bytes, Any] = {}


class Held:
    """The generators that a dataset holds."""

    def __init__(self) -> None:
        self._generators: dict[int, Any] = {}
        #: The ids of those whose draws may affect a sample. The others are held only by steps that draw idly.
        self.telling: set[int] = set()
        #: The ids of those that the user's own code reads. A library's pipeline holds one whether it needs it or not.
        self.depended_on: set[int] = set()
        #: Whether decoding reads a whole table of generators, which would take too long to watch.
        self.are_too_many = False

    def __iter__(self) -> Iterator[Any]:
        return iter(self._generators.values())

    def add(self, generator: Any, holder: object = None, *, is_read: bool = True) -> None:
        self._generators[id(generator)] = generator
        if not draws_idly(holder):
            self.telling.add(id(generator))
        if is_read and not origins.is_from(holder, "albumentations") and not origins.is_from(holder, "monai"):
            self.depended_on.add(id(generator))

    def add_hidden_in(self, roots: list[Any]) -> None:
        """Look inside objects whose state is not watched, such as the closure of a library's function."""
        for holder in itertools.islice(objects.reachable([roots, *roots], _members), _MOST_OBJECTS):
            for member in _members(holder):
                if issubclass(type(member), GENERATOR_TYPES):
                    self.add(member, holder, is_read=False)

    def that_tell(self) -> list[Any]:
        return [self._generators[each] for each in self.telling]

    def is_idle(self, generator: Any) -> bool:
        return id(generator) in self._generators and id(generator) not in self.telling


def _members(value: Any) -> list[Any]:
    if type(value) is types.FrameType:  # before Python 3.11, a generator keeps its variables there
        surroundings = (value.f_globals, value.f_builtins, value.f_back)
        return [each for each in gc.get_referents(value) if not any(each is other for other in surroundings)]
    if not origins.is_handle(value):
        return objects.members_of(value, _MOST_ITEMS)
    # Only the collector knows what `map`, `chain` and a generator that yields from another one are reading.
    return gc.get_referents(value) if type(value).__module__ in ("builtins", "itertools") else []


class States:
    """The global generators of Python, NumPy, torch and MONAI, and any others that are given."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        usable = [each for each in others if not isinstance(each, random.SystemRandom)]
        self._is_idle = others.is_idle if isinstance(others, Held) else lambda _: False
        self._states = {id(each): (each, raw_state(each)) for each in (*GLOBAL.values(), *_of_monai(), *usable)}
        self._children = {each: _children_of(each) for each in usable if type(each) is np.random.Generator}

    def add(self, generator: Any) -> None:
        """One more, from its present state on, unless it is known."""
        if id(generator) not in self._states and not isinstance(generator, random.SystemRandom):
            self._states[id(generator)] = generator, raw_state(generator)

    def _changed(self) -> list[tuple[Any, Any]]:
        return [(each, state) for each, state in self._states.values() if not is_same_state(raw_state(each), state)]

    def moved(self) -> list[Any]:
        """The generators that have been seeded or drawn from, other than idly."""
        parents = [each for each, children in self._children.items() if _children_of(each) != children]
        return [
            each for each in (*(generator for generator, _ in self._changed()), *parents) if not self._is_idle(each)
        ]

    def restore(self) -> None:
        for generator, state in self._changed():
            set_raw_state(generator, state)

    def leads_to_present(self, generator: Any, reach: int) -> bool:
        """Whether a generator gets from its saved state to its present one by giving at most `reach` bytes."""
        present = raw_state(generator)
        try:
            # The first bytes may be left over from an earlier draw.
            upcoming = _next_bytes(generator, 16)[8:]
            set_raw_state(generator, self._states[id(generator)][1])
            return upcoming in _next_bytes(generator, reach)
        finally:
            set_raw_state(generator, present)


def _children_of(generator: Any) -> int:
    """How many generators it has spawned, which is no part of its state."""
    return getattr(getattr(generator.bit_generator, "seed_seq", None), "n_children_spawned", 0)


def _of_monai() -> list[Any]:
    """Its steps share this one until they are seeded."""
    shared = getattr(getattr(sys.modules.get("monai.transforms.transform"), "Randomizable", None), "R", None)
    return [] if shared is None else [shared]


def _next_bytes(generator: Any, count: int) -> bytes:
    if isinstance(generator, torch.Generator):
        words = torch.empty(count // 4, dtype=torch.int32, device=generator.device).random_(generator=generator)
        return words.cpu().numpy().tobytes()
    return bytes(generator.randbytes(count) if hasattr(generator, "randbytes") else generator.bytes(count))


def raw_state(generator: Any) -> Any:
    """In the form that is quickest to get. Compare two with `is_same_state`."""
    if generator is np.random or type(generator) is np.random.RandomState:
        return _legacy_state(generator)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state().numpy().tobytes()


def _legacy_state(generator: Any) -> Any:
    """NumPy takes 40 µs to give this, so it is asked only if the twister's own memory is not as it was."""
    bits = np.random.get_bit_generator() if generator is np.random else generator._bit_generator
    if type(bits) is not np.random.MT19937:
        return generator.get_state(legacy=False)
    memory = ctypes.string_at(bits.ctypes.state_address, _TWISTER_SIZE)
    state = _legacy_states.get(memory)
    # A normal value that was left over is handed out with no change to that memory.
    if state is None or state["has_gauss"]:
        if len(_legacy_states) >= _MOST_ITEMS:
            _legacy_states.clear()
        state = _legacy_states[memory] = generator.get_state(legacy=False)
    return state


def set_raw_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        version, words, spare = state
        generator.setstate((version, tuple(words), spare))
    else:
        _legacy_states.clear()
        generator.set_state(state)


def is_same_state(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is dict:
        return all(map(is_same_state, first.values(), second.values()))
    return bool(first.tobytes() == second.tobytes() if type(first) is np.ndarray else first == second)


@contextlib.contextmanager
def preserved(others: Iterable[Any] = ()) -> Iterator[States]:
    states = States(others)
    try:
        yield states
    finally:
        states.restore()


def state_of(generator: Any) -> Any:
    """In plain values, which can be compared, and which any checkpoint can hold."""
    _legacy_states.clear()
    state = raw_state(generator)
    # Equal states are one string, which a checkpoint then holds only once.
    return sys.intern(base64.b64encode(state).decode()) if isinstance(state, bytes) else _without_arrays(state)


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def set_state(generator: Any, state: Any) -> None:
    """Takes what `state_of` gave."""
    set_raw_state(generator, base64.b64decode(state) if isinstance(state, str) else state)
