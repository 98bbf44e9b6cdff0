"""Stands for `intrinsics`, which imports Numba. Kernels ask for its names only as they are compiled."""

from __future__ import annotations

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__package__}.intrinsics"), name)
