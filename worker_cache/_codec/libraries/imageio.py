"""The frames of imageio's readers, which are arrays with metadata."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._codec.libraries.adapter import Adapter


def _fields(frame: Any) -> Any:
    if vars(frame).keys() != {"_meta"}:
        raise ValueError("with attributes of its own")
    # The constructor turns these two levels into its own kind of dict again.
    meta = {key: dict(value) if isinstance(value, dict) else value for key, value in frame.meta.items()}
    return np.asarray(frame), meta


def _compared_fields(frame: Any) -> Any:
    """A video's frame says whether it was also the one that was asked for last."""
    pixels, meta = _fields(frame)
    return pixels, {key: value for key, value in meta.items() if key != "new"}


FRAME = Adapter("imageio", "Array", _fields, lambda cls, fields: cls(*fields), _compared_fields)
