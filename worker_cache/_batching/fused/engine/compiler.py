"""Has Numba compile a kernel, or load it from its cache on disk."""

from __future__ import annotations

import functools
import pickle
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable
from xxhash import xxh3_64_hexdigest

# Numba must know the intrinsics before it begins to compile.
from worker_cache._batching.fused.engine import intrinsics, kernels  # noqa: F401

_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
#: Numba looks for edits only in a kernel's own file, though helpers and records from others are compiled into it.
_VERSION = xxh3_64_hexdigest(b"".join(map(Path.read_bytes, _SOURCES)))
_OPTIONS = {"error_model": "numpy", "_nrt": False}


@functools.cache
def _announce() -> None:
    print("worker_cache: compiling the fused steps, once for this machine. That can take 20 seconds.", file=sys.stderr)


class _Announcer(event.Listener):  # type: ignore[misc]
    def on_start(self, _: object) -> None:
        _announce()

    def on_end(self, _: object) -> None:
        pass


def _through_the_cache(function: Callable[..., int], signature: Any) -> Any:
    compile_or_load = numba.cfunc(signature, cache=True, **_OPTIONS)
    try:
        return compile_or_load(function)
    except (EOFError, pickle.UnpicklingError):  # a crash or a full disk has cut one of its files short
        FunctionCache(function).flush()
        return compile_or_load(function)


def compiled(function: Callable[..., int], parameters: tuple[np.dtype[Any], ...]) -> Any:
    signature = numba.int64(*map(numba.from_dtype, parameters))
    versioned = types.FunctionType(function.__code__, function.__globals__)
    versioned.__qualname__ = f"{function.__name__}_{_VERSION}"
    with global_compiler_lock, event.install_listener("numba:run_pass", _Announcer()):
        while kernels.NEW_HELPERS:
            register_jitable(forceinline=True, **_OPTIONS)(kernels.NEW_HELPERS.pop())
        try:
            return _through_the_cache(versioned, signature)
        except (RuntimeError, OSError):  # there is no folder that this user can write the cache to
            return numba.cfunc(signature, **_OPTIONS)(versioned)
