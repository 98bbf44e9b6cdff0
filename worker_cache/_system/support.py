"""Which systems we cache on."""

import functools
import os
import sys

from worker_cache._errors import CacheError, CacheWarning
from worker_cache._system import messages, processes

_CURE = "To cache, use WSL 2 or a Linux container."


def is_linux() -> bool:
    """Other systems lack the locks, anonymous files and process information that we rely on."""
    return sys.platform == "linux"


def require_linux() -> None:
    if not is_linux():
        raise CacheError(f"worker_cache caches on Linux only, and this is {sys.platform}. {_CURE}")
    if sys.byteorder != "little" or sys.maxsize < 2**32 or not os.path.isdir("/proc/self/fd"):
        raise CacheError("worker_cache needs a 64-bit little-endian Linux with /proc mounted.")


def can_cache() -> bool:
    """False on another system, which gets one warning. Raises on a Linux that we cannot use."""
    if is_linux():
        require_linux()
    elif not processes.is_helper():
        _warn_once(sys.platform)
    return is_linux()


@functools.cache
def _warn_once(system: str) -> None:
    message = f"worker_cache caches on Linux only. On {system}, your data is read uncached, by torch's loader. {_CURE}"
    messages.warn(message, CacheWarning)
