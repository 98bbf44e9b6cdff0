"""All the types of other libraries that are stored without pickle."""

from __future__ import annotations

import functools
from collections.abc import Callable

from worker_cache._codec.libraries import (
    array_subclasses,
    imageio,
    monai,
    pandas,
    pyproj,
    tensor_subclasses,
    torch_geometric,
    transformers,
)
from worker_cache._codec.libraries.adapter import Adapter

_ADAPTERS = (
    tensor_subclasses.TV_TENSOR,
    monai.META_TENSOR,
    transformers.BATCH_ENCODING,
    transformers.BATCH_FEATURE,
    torch_geometric.DATA,
    torch_geometric.HETERO_DATA,
    imageio.FRAME,
    array_subclasses.ARRAY_SUBCLASS,
    pyproj.CRS,
    pandas.TIMESTAMP,
    pandas.TIMEDELTA,
    pandas.NOT_A_TIME,
)


def _find_adapter(cls: type) -> Adapter | None:
    return next((adapter for adapter in _ADAPTERS if adapter.fits(cls)), None)


adapter_for: Callable[[type], Adapter | None] = functools.lru_cache(maxsize=256)(_find_adapter)
