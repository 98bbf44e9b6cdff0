"""The user's classes: their names, the way back from a name that imports nothing, and what their instances hold."""

from __future__ import annotations

import contextlib
import functools
import sys
from pathlib import Path
from typing import Any

MAIN = ("__main__", "__mp_main__")


def _main_name() -> str:
    # A script is `__main__` when it runs, `__mp_main__` in a spawned worker and its file's name when imported.
    return _stem(getattr(sys.modules.get("__main__"), "__file__", None) or "__main__")


@functools.cache
def _stem(file: str) -> str:
    return Path(file).stem


def module_name(cls: type) -> str:
    """Always a string. Cython's function type has a descriptor as its `__module__`."""
    return str(cls.__module__)


def package_name(cls: type) -> str:
    return module_name(cls).partition(".")[0]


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


def attributes(value: object) -> dict[str, Any]:
    """What an instance holds, in its slots and in its dict."""
    found = {}
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if type(member).__name__ == "member_descriptor":
                    with contextlib.suppress(AttributeError):  # not set
                        found[name] = member.__get__(value)
    return {**found, **(vars(value) if type(value).__dictoffset__ else {})}
