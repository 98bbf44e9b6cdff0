"""Lets what an earlier release pickled, as in a checkpoint, be loaded although it names modules that have moved.

A wrapper from such a pickle has outlived its run and is wrapped afresh, so what it says about that run is dropped.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

#: For each module that is gone, the module that has its classes now.
_MOVED = {
    "_cache.options": "_records.options",
    "_disk.manifest": "_records.disk.manifest",
}
#: The modules that described a run.
_DROPPED = (
    *("_cache.site", "_cache.manifest", "_cache.watch"),  # release 0.1.0
    *("_cache.location", "_identity.watch", "_datasets.splitting"),  # release 0.2.0
)
#: What a loader's state from release 0.2.0 lacks.
LATER_BOOKMARK_FIELDS = {
    "saved_sampler_epochs": [],
    **dict.fromkeys(("is_inline", "is_persistent", "keeps_seeds", "is_borrowed"), False),
}


class _Dropped:
    """Takes any arguments and any state."""

    def __new__(cls, *_: object) -> _Dropped:
        return object.__new__(cls)


def _member(module: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if module in _MOVED:
        return getattr(importlib.import_module(f"worker_cache.{_MOVED[module]}"), name)
    # This function joined the run that made the pickle. None says that the run is over.
    return (lambda *_: None) if name == "_rejoin" else _Dropped


def register() -> None:
    for name in (*_MOVED, *_DROPPED):
        module = sys.modules[f"worker_cache.{name}"] = types.ModuleType(f"worker_cache.{name}")
        vars(module)["__getattr__"] = functools.partial(_member, name)


def is_joinable(address: object) -> bool:
    """Whether a pickled function's run can be looked for at this address. Release 0.1.0 had another kind."""
    return type(address).__name__ == "BlockAddress"
