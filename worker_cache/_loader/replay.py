"""Where a resumed loader takes its random numbers from, so that it has the unbroken run's and repeats none."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from worker_cache._batching import seeds
from worker_cache._loader.bookmark import EPOCH, SAVED, Bookmark
from worker_cache._loader.draws import Generators, PrivateStates
from worker_cache._reflection.generators import GLOBAL, TORCH

_Context = contextlib.AbstractContextManager[None]
_THE_PROGRAMS = contextlib.nullcontext()


class Replay:
    """The global generators have private states, from the resume until the program draws from them itself."""

    def __init__(self, resumed: Bookmark | None) -> None:
        """With None, the program's own generators are used throughout."""
        self._resumed = resumed
        self._is_borrowed = resumed is not None and resumed.is_borrowed
        self._private: PrivateStates | None = None
        self._for_steps: PrivateStates | None = None
        if resumed is None:
            return
        self._private = self._for_steps = PrivateStates()
        if SAVED not in resumed.generator_states and not resumed.position:
            self._private.give_way_to_a_restored_program(resumed.generator_states.get(EPOCH, {}))
        if resumed.is_borrowed:
            # The sampler goes on with the saved rank's states, but random steps must differ between ranks.
            self._for_steps = PrivateStates()
            with self._for_steps.in_use():
                seeds.seed_global_generators(seeds.mixed(seeds.peeked(None), _digest(resumed)))

    def in_the_next_epoch(self) -> Replay:
        if self._private is None or not self._private.keep_only(self._private.untouched()):
            return Replay(None)
        self._resumed = None
        return self

    def catch_up(self, generators: Generators) -> None:
        """Call this when the sampler is where it was. With no workers, random steps had drawn beside it."""
        if self._private is not None and self._resumed is not None and self._resumed.is_inline:
            saved = self._resumed.generator_states.get(SAVED, {})
            with self._private.in_use():
                generators.restore(saved)
            self._private.give_way_to_a_restored_program(saved)

    def fresh_seed(self, *numbers: int) -> int | None:
        """None if the workers can have the seeds of the unbroken run, because it had not begun to use those."""
        resumed = self._resumed
        has_begun = resumed is not None and (resumed.position or SAVED in resumed.generator_states)
        if has_begun or (resumed is not None and resumed.keeps_seeds) or self.is_borrowed:
            return seeds.mixed(*numbers, seeds.rank(), 0 if resumed is None else _digest(resumed))
        return None

    @property
    def is_borrowed(self) -> bool:
        """Whether it draws from states that another rank has too."""
        return self._is_borrowed and self._private is not None and self._private.stands_in_for(TORCH)

    def for_the_sampler(self, names: Iterable[str] = GLOBAL) -> _Context:
        return _THE_PROGRAMS if self._private is None else self._private.in_use(names)

    def for_random_steps(self) -> _Context:
        return _THE_PROGRAMS if self._for_steps is None else self._for_steps.in_use(self._for_steps.untouched())

    def for_the_next_epoch(self) -> _Context:
        return _THE_PROGRAMS if self._private is None else self._private.in_use(self._private.untouched())


def _digest(mark: Bookmark) -> int:
    return xxh3_64_intdigest(ascii(mark).encode())
