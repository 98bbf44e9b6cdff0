"""Our warnings and our log."""

from __future__ import annotations

import logging
import sys
import warnings

log = logging.getLogger("worker_cache")
# Without a handler, logging would print each warning a second time.
log.addHandler(logging.NullHandler())


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the nearest line of the user's own code. The logger gets it too, as some libraries silence warnings."""
    log.warning("%s", message)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("worker_cache", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
