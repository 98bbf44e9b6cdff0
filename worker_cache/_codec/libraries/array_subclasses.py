"""A subclass of NumPy's array that adds only attributes, as those that carry a unit or a spacing."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._codec.libraries.adapter import Adapter

#: A class that has one of these keeps state which its attributes may not show.
_OWN_STATE = ("__reduce__", "__reduce_ex__", "__setstate__", "__slots__")
#: In the flags of a class that a `class` statement has made.
_HEAP_TYPE = 1 << 9


def _fields(value: Any) -> Any:
    added = [cls for cls in type(value).__mro__ if cls not in np.ndarray.__mro__]
    if any(not cls.__flags__ & _HEAP_TYPE or any(map(vars(cls).get, _OWN_STATE)) for cls in added):
        raise ValueError("with state of its own")
    return np.asarray(value), dict(getattr(value, "__dict__", {}))


def _build(cls: type, fields: Any) -> Any:
    plain, attributes = fields
    value = plain.view(cls)
    getattr(value, "__dict__", {}).update(attributes)
    return value


ARRAY_SUBCLASS = Adapter("numpy", "ndarray", _fields, _build)
