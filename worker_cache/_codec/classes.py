"""Names for the user's classes, and the way back that imports nothing."""

from __future__ import annotations

import sys
from pathlib import Path

MAIN = ("__main__", "__mp_main__")


def _main_name() -> str:
    # A script is `__main__` when it runs, `__mp_main__` in a spawned worker and its file's name when imported.
    return Path(getattr(sys.modules.get("__main__"), "__file__", None) or "__main__").stem


def class_name(cls: type) -> list[str]:
    return [_main_name() if cls.__module__ in MAIN else cls.__module__, cls.__qualname__]


def find_class(module: str, qualname: str) -> type | None:
    """The class of that name among the modules that are already imported."""
    homes = (*MAIN, module) if module == _main_name() else (module,)
    for home in homes:
        found: object = sys.modules.get(home)
        for part in qualname.split("."):
            # Not `getattr`: a module's `__getattr__` may import or run anything.
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type):
            return found
    return None
