"""Functions of the C library that Python lacks, or has only in some builds."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Any

_ADDRESS, _SIZE, _NUMBER = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "memfd_create": (ctypes.c_char_p, ctypes.c_uint),
    "mmap": (_ADDRESS, _SIZE, _NUMBER, _NUMBER, _NUMBER, ctypes.c_long),
    "fallocate": (_NUMBER, _NUMBER, ctypes.c_long, ctypes.c_long),
    "munmap": (_ADDRESS, _SIZE),
    "madvise": (_ADDRESS, _SIZE, _NUMBER),
}


@functools.cache
def function(name: str) -> Any:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    function.argtypes = _ARGUMENTS[name]
    function.restype = ctypes.c_long if name == "mmap" else _NUMBER
    return function


def call(name: str, *arguments: object) -> int:
    """Call a function, and raise OSError if it fails."""
    result: int = function(name)(*arguments)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
