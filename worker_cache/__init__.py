"""Decode each PyTorch sample once, then serve it at memory speed to every worker, epoch, rank and run."""

import importlib as _importlib
import typing as _typing

from worker_cache._compat import pickles as _pickles
from worker_cache._errors import CacheError, CacheFullWarning, CacheWarning, FrozenRandomnessWarning, StaleCacheWarning

if _typing.TYPE_CHECKING:
    from worker_cache._cache.stats import CacheStats, Estimate
    from worker_cache._datasets.function import cached
    from worker_cache._datasets.iterable import CachedIterableDataset
    from worker_cache._datasets.map_style import CachedDataset
    from worker_cache._loader.data_loader import DataLoader
    from worker_cache._loader.fd_budget import FdBudget, fd_budget
    from worker_cache._loader.prefetch import prefetch
    from worker_cache._loader.sampler import NodeLocalSampler
    from worker_cache._loader.stats import LoaderStats

__all__ = [
    "CacheError",
    "CacheFullWarning",
    "CacheStats",
    "CacheWarning",
    "CachedDataset",
    "CachedIterableDataset",
    "DataLoader",
    "Estimate",
    "FdBudget",
    "FrozenRandomnessWarning",
    "LoaderStats",
    "NodeLocalSampler",
    "StaleCacheWarning",
    "cached",
    "fd_budget",
    "prefetch",
]

_pickles.register()

# Imported on first use, so that the command starts without torch.
_HOMES = {
    "CacheStats": "_cache.stats",
    "Estimate": "_cache.stats",
    "cached": "_datasets.function",
    "CachedIterableDataset": "_datasets.iterable",
    "CachedDataset": "_datasets.map_style",
    "DataLoader": "_loader.data_loader",
    "FdBudget": "_loader.fd_budget",
    "fd_budget": "_loader.fd_budget",
    "prefetch": "_loader.prefetch",
    "LoaderStats": "_loader.stats",
    "NodeLocalSampler": "_loader.sampler",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
