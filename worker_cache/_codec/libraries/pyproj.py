"""pyproj's coordinate systems, which each sample of torchgeo has."""

from __future__ import annotations

from typing import Any

from worker_cache._codec.libraries.adapter import Adapter


def _system(cls: Any, fields: Any) -> Any:
    """As pickle makes it, because the constructor would parse the text for every sample."""
    system = cls.__new__(cls)
    system.__setstate__({"srs": str(fields)})
    return system


CRS = Adapter("pyproj", "CRS", lambda system: system.srs, _system)
