"""Marks the functions that Numba compiles. They are plain Python until then, so importing a step needs no Numba.

Each *kernel* is compiled by itself, when a recipe first needs it, and kernels call each other by address. So a recipe
pays only for its own steps. A *helper* is compiled into the kernels that call it.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from worker_cache._batching.fused.engine import structs
from worker_cache._system.lazy import lazy

F = TypeVar("F", bound=Callable[..., Any])

#: Those that Numba has not been told of yet.
NEW_HELPERS: list[Callable[..., Any]] = []
SEED, NUMBER = np.dtype(np.uint64), np.dtype(np.int64)


def helper(function: F) -> F:
    NEW_HELPERS.append(function)
    return function


def compiler() -> ModuleType:
    try:
        import numba  # noqa: F401
    except ImportError as error:
        message = f'fuse=True needs Numba, which does not import ({error}). Run: pip install "worker-cache[fuse]"'
        raise ImportError(message) from error
    return importlib.import_module(f"{__package__}.compiler")


class Kernel:
    """It returns False, or 0, if the real steps have to run instead.

    Those draw anew, which would make what was drawn here rarer. So a kernel refuses only what the real step raises
    for, and all else is refused beforehand, by `Operation.takes`.
    """

    def __init__(self, parameters: tuple[np.dtype[Any], ...], function: Callable[..., int]) -> None:
        self.parameters, self.function = parameters, function
        self.__module__ = function.__module__

    @lazy
    def _compiled(self) -> Any:
        return compiler().compiled(self.function, self.parameters)

    @property
    def address(self) -> int:
        address: int = self._compiled.address
        return address

    def __reduce__(self) -> str:
        return self.function.__name__


def kernel(*parameters: np.dtype[Any]) -> Callable[[Callable[..., int]], Kernel]:
    return functools.partial(Kernel, parameters)


#: Given its step, a seed and the plan, it adds the step's actions to the plan.
draws = kernel(structs.STEP, SEED, structs.PLAN)
#: Given its step, the address of what was drawn and the canvas, it does one action.
applies = kernel(structs.STEP, NUMBER, structs.CANVAS)
#: Given a step, a matrix, a filter and the canvas, it maps the tile through the matrix.
warps = kernel(structs.STEP, structs.MATRIX, NUMBER, structs.CANVAS)
