"""Sees decoding take a seed that is another one in each epoch: from the system, from the loader or from the clock."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import os
import random
import re
import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import Any

import torch

from worker_cache._compat import released
from worker_cache._reflection import idle_draws
from worker_cache._reflection.hooks import Call, Hooks, Place
from worker_cache._reflection.reached_code import ReachedCode

_CLOCKS = {"time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "now", "getpid", "uuid4"}
_TAKES_A_SEED = re.compile(r"(.*_)?seed|default_rng|Random|RandomState")
_IDLE_STEPS = {"PUSH_NULL", "PRECALL", "EXTENDED_ARG", "KW_NAMES"}


class _Taken(threading.local):
    count = 0
    #: The latest of Python's generators to be made without a seed. It may yet be given one.
    unseeded = 0


_taken = _Taken()


def times_taken() -> int:
    """By this thread, under the hooks that `add_hooks` gives."""
    return _taken.count


def add_hooks(hooks: Hooks) -> None:
    # NumPy, `secrets` and `SystemRandom` all get their entropy through the first of these.
    for place, handler in (
        (Place(vars(random), "_urandom"), _on_entropy),
        (Place(vars(os), "urandom"), _on_entropy),
        (Place(vars(torch), "initial_seed"), _on_entropy),
        (Place(vars(torch.random), "initial_seed"), _on_entropy),
        (Place(random.Random, "seed"), _on_seed),
    ):
        hooks.add(place.function(), handler, [place])


@functools.cache
def watch_workers_seed() -> None:
    """Call this only in a worker, which keeps the change for its life."""
    info_class = type(torch.utils.data.get_worker_info())
    slot = vars(info_class).get("seed")

    def seed(info: Any) -> Any:
        _taken.count += _may_reach_a_sample()
        return vars(info)["seed"] if slot is None else slot.__get__(info)

    def set_seed(info: Any, value: int) -> None:
        vars(info).update(seed=value) if slot is None else slot.__set__(info, value)

    setattr(info_class, "seed", property(seed, set_seed))  # noqa: B010


def _on_entropy(_: object, call: Call) -> Any:
    _taken.count += _may_reach_a_sample()
    return call()


def _on_seed(_: object, call: Call) -> Any:
    generator, seed = (*call.args, call.kwargs.get("a"))[:2]
    if seed is None and _may_reach_a_sample():
        _taken.count += 1
        _taken.unseeded = id(generator)
    elif seed is not None and _taken.unseeded == id(generator):
        _taken.count -= 1
        _taken.unseeded = 0
    return call()


def _may_reach_a_sample() -> bool:
    """Entropy is also taken by imports, for the names of files and requests, and by our own code."""
    callers = []
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] in ("importlib", "tempfile", "uuid", "multiprocessing"):
            return False
        if module not in ("random", "secrets", Call.__module__):
            if released.is_ours(module):
                break
            callers.append(frame)
    if not callers or idle_draws.seeds_idly(callers[0].f_locals.get("self")):
        return False
    # NumPy's older generator takes entropy even when it is given a seed.
    seeds = _first_arguments(callers[0].f_code, "RandomState")
    return not seeds or any(_is_none(callers[0], names) for names in seeds)


def _is_none(frame: FrameType, names: tuple[str, ...] | None) -> bool:
    if not names:
        return names is not None
    variable, *attributes = names
    value = frame.f_locals.get(variable, frame.f_globals.get(variable, ...))
    for name in attributes:
        value = inspect.getattr_static(value, name, ...)
    return value is None


@functools.lru_cache(maxsize=256)
def _first_arguments(code: CodeType, function: str) -> list[tuple[str, ...] | None]:
    """For each call of a function: a variable and its attributes, () for nothing or None, or None for another value."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IDLE_STEPS]
    found: list[tuple[str, ...] | None] = []
    for place, step in enumerate(steps):
        if step.argval == function and step.opname.startswith(("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")):
            loads = list(itertools.takewhile(lambda each: each.opname.startswith("LOAD_"), steps[place + 1 :]))
            call = steps[place + 1 + len(loads)]
            values = [each for each in loads if each.argval is not None and type(each.argval) is not tuple]
            is_variable = all(type(each.argval) is str and each.opname != "LOAD_CONST" for each in values)
            is_its_call = call.opname.startswith("CALL") and call.arg == bool(loads)
            found.append(tuple(each.argval for each in values) if is_its_call and is_variable else None)
    return found


@functools.lru_cache(maxsize=16)
def shows_in(code: ReachedCode) -> bool:
    """Whether the user's code gets such a seed in a way that no hook sees, as `seed()` and `seed(time.time())` do."""
    is_imported = any(each is torch.initial_seed for values in code.variables.values() for each in values)
    own_code = (each.__code__ for each in code.own_functions)
    return is_imported or any(() in _first_arguments(each, "seed") or _seeds_from_a_clock(each) for each in own_code)


def _seeds_from_a_clock(code: CodeType) -> bool:
    starts, lines = dict(dis.findlinestarts(code)), dict[int | None, set[str]]()
    line = None
    for step in dis.get_instructions(code):
        line = starts.get(step.offset, line)
        if type(step.argval) is str and step.opname != "LOAD_CONST":
            lines.setdefault(line, set()).add(step.argval)
    return any(
        names & _CLOCKS and "sleep" not in names and any(map(_TAKES_A_SEED.fullmatch, names))
        for names in lines.values()
    )
