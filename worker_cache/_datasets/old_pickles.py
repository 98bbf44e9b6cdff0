"""Lets a wrapper that release 0.1.0 pickled, as in a checkpoint, be loaded.

Such a pickle names modules that have since moved. It needs nothing from them, because a wrapper that has outlived its
run is wrapped afresh.
"""

from __future__ import annotations

import sys
import types

_GONE: dict[str, dict[str, object]] = {
    "worker_cache._cache.site": {"_rejoin": lambda *_: None},
    "worker_cache._cache.manifest": {"Manifest": type("Manifest", (), {})},
    "worker_cache._cache.watch": {"Change": type("Change", (), {"__new__": lambda cls, *_: object.__new__(cls)})},
}


def register() -> None:
    for name, members in _GONE.items():
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(members)
