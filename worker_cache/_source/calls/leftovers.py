"""What a method leaves on its instance for other code to read. A hit could not stand for such a call."""

from __future__ import annotations

import inspect
import itertools
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from worker_cache._compat import released
from worker_cache._reflection import bytecode, origins
from worker_cache._reflection.writes import SELF, writes_of


def code_in(member: object) -> list[CodeType]:
    """The code behind a member of a class, without its decorators. A native function has none."""
    functions = map(inspect.unwrap, origins.functions_in(member))
    return [each.__code__ for each in functions if inspect.isfunction(each)]


def edited_by(method: Any) -> set[str]:
    """The attributes that its code writes to, also in place, where comparing them afterwards would show nothing."""
    found = map(writes_of, code_in(method))
    chains = [chain for writes in found for chain in writes.assigned | writes.edited]
    return {chain[-1] for chain in chains if chain[0] == SELF and len(chain) > 1}


def callers() -> list[CodeType]:
    """The code on the way from the dataset's `__getitem__` to the call that is being answered."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    outside = itertools.dropwhile(_is_ours, frames)
    return [frame.f_code for frame in itertools.takewhile(lambda frame: not _is_ours(frame), outside)]


def _is_ours(frame: FrameType) -> bool:
    return released.is_ours(frame.f_globals.get("__name__"))


def names_read_by(codes: Iterable[CodeType], cls: type, skipped: set[CodeType]) -> set[str]:
    """With those that are read by the methods of `cls` which this code names, in a library too."""
    names: set[str] = set()
    pending = [code for code in codes if code not in skipped]
    while pending:
        new = bytecode.summarize(pending.pop()).names - names
        names |= new
        members = [inspect.getattr_static(cls, name, None) for name in new]
        pending += [code for member in members for code in code_in(member) if code not in skipped]
    return names
