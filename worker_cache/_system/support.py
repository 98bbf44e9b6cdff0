"""Which systems we run on."""

import os
import sys

from worker_cache._errors import CacheError


def require_linux() -> None:
    """Raise on a system that lacks the locks, anonymous files and process information that we rely on."""
    if sys.platform != "linux":
        raise CacheError(
            f"worker_cache runs on Linux only, and this is {sys.platform}. "
            "Use WSL 2 or a Linux container, or use your dataset with torch's DataLoader here."
        )
    if sys.byteorder != "little" or sys.maxsize < 2**32 or not os.path.isdir("/proc/self/fd"):
        raise CacheError("worker_cache needs a 64-bit little-endian Linux with /proc mounted.")
