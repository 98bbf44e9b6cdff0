"""Sees whether a call of the user's code draws random numbers: from a generator that exists, or from a new one."""

from __future__ import annotations

import functools
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import torch
from torch.utils.data import get_worker_info

from worker_cache._reflection import entropy, generators, idle_draws, origins
from worker_cache._reflection.hooks import Call, Hooks, Place, unanswered, unhooked
from worker_cache._reflection.reached_code import ReachedCode
from worker_cache._system import processes

T = TypeVar("T")

#: Code that mentions such a name may draw.
RANDOM_NAME = re.compile(
    r"(.*_)?(rand.*|rng|dropout.*)|choices?|shuffle|permutation|urandom|uuid4|gauss|rvs|multinomial|poisson"
    r"|(uniform|normal|bernoulli|exponential)_|uniform|normal|bernoulli|Random.*|Beta|Normal|Uniform"
)
_SEEDING_NAME = re.compile(r"(.*_)?seed(_.*)?|set_random_state|set_determinism")
#: No generator gives more bytes than this in a second. Beyond the most, a long draw is taken for a new seed.
_BYTES_IN_A_SECOND, _FEWEST_BYTES, _MOST_BYTES = 10**9, 1 << 14, 1 << 22


class Watched(Protocol):
    @property
    def code(self) -> ReachedCode: ...
    @property
    def generators(self) -> generators.Held: ...


class Draws:
    """What one call does to the generators. Make it just before that call."""

    def __init__(self, watch: Watched, others: Iterable[Any] = ()) -> None:
        """`others` are generators to watch beside the dataset's."""
        self._watch, self._held = watch, watch.generators
        self._before = generators.States(self._held)
        for generator in others:
            self._before.add(generator)
        #: The generators whose state it changed, by a draw or by a seed.
        self.moved: list[Any] = []
        self._seconds = 0.0
        #: Whether it took a seed that is another one in each epoch, as `np.random.default_rng()` does.
        self.took_entropy = False
        #: Whether none of the user's other threads ran meanwhile.
        self.ran_alone = True
        self._has_undone_a_draw = self._has_seeded = False

    def during(self, function: Callable[..., T], *arguments: Any) -> T:
        """No reader is answered from a cache meanwhile, because the result is stored as a whole."""
        if get_worker_info() is not None:
            entropy.watch_workers_seed()
        others = origins.users_other_threads()
        taken, others_time, start = entropy.times_taken(), _processor_times(others), time.monotonic()
        result: T = _hooks().answering(self, unanswered, function, *arguments)
        self._seconds = time.monotonic() - start
        self.moved = self._before.moved()
        self.ran_alone = others_time == _processor_times(others)
        code = self._watch.code
        is_untraceable = self._held.are_too_many or self._has_undone_a_draw
        self.took_entropy = entropy.times_taken() > taken or entropy.shows_in(code) or is_untraceable
        # Another thread may have drawn from the global generators, so then the code has to show a draw too.
        if self.moved and not self.ran_alone and not _mentions(code, RANDOM_NAME):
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
        return self._has_seeded or _mentions(self._watch.code, _SEEDING_NAME)

    def are_all_seeded(self) -> bool:
        """Whether each generator that moved got a new seed, and did not just go on from where it was."""
        reach = min(max(int(self._seconds * _BYTES_IN_A_SECOND), _FEWEST_BYTES), _MOST_BYTES)
        return not self.took_entropy and not any(self._before.leads_to_present(each, reach) for each in self.moved)

    def undo(self) -> None:
        self._before.restore()

    def _on_step(self, call: Call) -> Any:
        """A step of albumentations has generators of its own, and may be kept where we cannot find it."""
        step = call.args[0]
        for member in () if idle_draws.draws_idly(step) else vars(step).values():
            if issubclass(type(member), generators.GENERATOR_TYPES):
                self._before.add(member)
        return call()

    def _on_seeding(self, call: Call) -> Any:
        self._has_seeded = True
        return call()

    def _on_setting_a_state(self, call: Call) -> Any:
        """Code that puts torch's generator back, as `fork_rng` does, hides its draws."""
        moved = [] if self.has_code_that_seeds else self._before.moved()
        self._has_undone_a_draw |= any(self._before.leads_to_present(each, _MOST_BYTES) for each in moved)
        return call()


def _processor_times(threads: list[threading.Thread]) -> list[int | None]:
    return [processes.processor_time_of_thread(each.native_id or 0) for each in threads]


def _mentions(code: ReachedCode, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, (*code.names, *code.variables)))


def _hooks() -> Hooks:
    albumentations = sys.modules.get("albumentations.core.transforms_interface")
    return _hooks_with(getattr(albumentations, "BasicTransform", None), unhooked(torch.manual_seed))


@functools.cache
def _hooks_with(base_of_steps: type | None, manual_seed: Any) -> Hooks:
    """Either argument may change at an import: torch's compiler puts a `manual_seed` of its own in place."""
    hooks = Hooks(only_looks_on=True)
    entropy.add_hooks(hooks)
    if base_of_steps is not None:
        place = Place(base_of_steps, "__call__")
        hooks.add(place.function(), Draws._on_step, [place])
    hooks.add(manual_seed, Draws._on_seeding, [Place(vars(torch), "manual_seed")])
    hooks.add(torch.random.set_rng_state, Draws._on_setting_a_state, [Place(vars(torch), "set_rng_state")])
    return hooks
