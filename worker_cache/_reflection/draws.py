"""Sees whether a call of the user's code draws random numbers: from a generator that exists, or from a new one."""

from __future__ import annotations

import functools
import random
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

from worker_cache._reflection import bytecode, generators, idle_draws, origins
from worker_cache._reflection.hooks import Call, Hooks, Place
from worker_cache._reflection.reached_code import ReachedCode

T = TypeVar("T")

#: Code that mentions such a name may draw.
RANDOM_NAME = re.compile(
    r"(.*_)?(rand.*|rng|dropout.*)|choices?|shuffle|permutation|urandom|uuid4|gauss|rvs|multinomial|poisson"
    r"|(uniform|normal|bernoulli|exponential)_|uniform|normal|bernoulli|Random.*|Beta|Normal|Uniform"
)
_SEEDING_NAME = re.compile(r"(.*_)?seed(_.*)?|set_?state|set_rng_state|set_random_state|set_determinism")
#: No generator gives more bytes than this in a second. Beyond the most, a long draw is taken for a new seed.
_BYTES_IN_A_SECOND, _FEWEST_BYTES, _MOST_BYTES = 10**9, 1 << 14, 1 << 22


class Watched(Protocol):
    @property
    def code(self) -> ReachedCode: ...
    @property
    def generators(self) -> generators.Held: ...


class _Entropy(threading.local):
    """Counts the times that this thread has taken a seed which is another one in each epoch."""

    count = 0
    #: The latest of Python's generators to be made without a seed. It may yet be given one.
    unseeded = 0


_entropy = _Entropy()


class Draws:
    """What one call does to the generators. Make it just before that call."""

    def __init__(self, watch: Watched) -> None:
        self._watch, self._held = watch, watch.generators
        self._before = generators.States(self._held)
        #: The generators whose state it changed, by a draw or by a seed.
        self.moved: list[Any] = []
        self._seconds = 0.0
        #: Whether it took a seed from the system, as `np.random.default_rng()` does.
        self.took_entropy = False

    def during(self, function: Callable[..., T], *arguments: Any) -> T:
        entropy, start = _entropy.count, time.monotonic()
        result = _hooks().answering(self._before, function, *arguments)
        self._seconds = time.monotonic() - start
        self.took_entropy = _entropy.count > entropy
        self.moved = self._before.moved()
        # Another thread may draw from the global generators at any time, so then the code has to show a draw too.
        if self.moved and not origins.is_users_only_thread() and not _mentions(self._watch.code, RANDOM_NAME):
            self.moved = [each for each in self.moved if each not in generators.GLOBAL.values()]
        return result

    @property
    def drew(self) -> bool:
        return bool(self.moved) or self.took_entropy

    @property
    def made_a_generator(self) -> bool:
        """Whether the dataset has one that it lacked before. Only the next call shows if it goes on drawing from it."""
        held = self._watch.generators
        return held is not self._held and bool(held.telling - self._held.telling)

    @property
    def has_code_that_seeds(self) -> bool:
        return _mentions(self._watch.code, _SEEDING_NAME)

    def are_all_seeded(self) -> bool:
        """Whether each generator that moved got a new seed, and did not just go on from where it was."""
        reach = min(max(int(self._seconds * _BYTES_IN_A_SECOND), _FEWEST_BYTES), _MOST_BYTES)
        return not self.took_entropy and not any(self._before.leads_to_present(each, reach) for each in self.moved)

    def undo(self) -> None:
        self._before.restore()


def _mentions(code: ReachedCode, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, (*code.names, *code.variables)))


def _hooks() -> Hooks:
    albumentations = sys.modules.get("albumentations.core.transforms_interface")
    return _hooks_with(getattr(albumentations, "BasicTransform", None))


@functools.cache
def _hooks_with(base_of_steps: type | None) -> Hooks:
    hooks = Hooks()
    if base_of_steps is not None:
        place = Place(base_of_steps, "__call__")
        hooks.add(place.function(), _on_step, [place])
    # NumPy, `secrets` and `SystemRandom` all get their entropy through the first of these.
    for place, handler in (
        (Place(vars(random), "_urandom"), _on_entropy),
        (Place(vars(torch), "initial_seed"), _on_entropy),
        (Place(random.Random, "seed"), _on_seed),
    ):
        hooks.add(place.function(), handler, [place])
    return hooks


def _on_step(before: generators.States, call: Call) -> Any:
    """A step of albumentations has generators of its own, and may be kept where we cannot find it."""
    step = call.args[0]
    for member in () if idle_draws.draws_idly(step) else vars(step).values():
        if issubclass(type(member), generators.GENERATOR_TYPES):
            before.add(member)
    return call()


def _on_entropy(_: object, call: Call) -> Any:
    _entropy.count += _may_reach_a_sample()
    return call()


def _on_seed(_: object, call: Call) -> Any:
    generator, seed = (*call.args, call.kwargs.get("a"))[:2]
    if seed is None and _may_reach_a_sample():
        _entropy.count += 1
        _entropy.unseeded = id(generator)
    elif seed is not None and _entropy.unseeded == id(generator):
        _entropy.count -= 1
        _entropy.unseeded = 0
    return call()


def _may_reach_a_sample() -> bool:
    """Entropy is also taken by imports, for the names of files, and by our own code."""
    callers = []
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if frame.f_code is Draws.during.__code__:
            break
        if package in ("importlib", "tempfile"):
            return False
        if package not in ("random", "secrets") and frame.f_code.co_filename != Call.__call__.__code__.co_filename:
            callers.append(frame)
    if not callers or callers[0].f_globals.get("__name__", "").startswith("worker_cache."):
        return False
    # NumPy's older generator takes entropy even when it is given a seed.
    return not bytecode.calls_only_with_arguments(callers[0].f_code, "RandomState")
