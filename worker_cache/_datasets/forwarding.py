"""Methods of the wrapped dataset that are called on the wrapper. Some return a dataset, which has no cache."""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import Any

from torch.utils.data import Dataset

from worker_cache._cache.cache import Cache
from worker_cache._codec.classes import package_name
from worker_cache._errors import CacheWarning


class Forwarded:
    """Stands for the function of a bound method. The method still pickles and compares as the dataset's own."""

    def __init__(self, function: Any, wrapper: Any, cache: Cache) -> None:
        self.__wrapped__, self._wrapper, self._cache = function, wrapper, cache
        self.__doc__ = function.__doc__

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if isinstance(other, Forwarded) else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __call__(self, dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(dataset, *args, **kwargs)
        if result is dataset:  # a method that can be chained
            return self._wrapper
        if _holds_a_dataset(result, type(dataset)):
            name, kind = self.__wrapped__.__name__, type(self._wrapper).__name__
            lost = "the cache" if self._wrapper.transform is None else "the cache or its transform="
            message = (
                f"{name}() is a method of the wrapped {type(dataset).__name__}, and what it returns does not "
                f"have {lost}. Call it before wrapping, and give its result to {kind}. "
                "To keep one cache, use the loader's shuffle=True, a slice, a Subset or random_split."
            )
            self._cache.warn(f"forwarded {name}", CacheWarning, message)
        return result


def forwarded(value: Any, dataset: Any, wrapper: Any, cache: Cache) -> Any:
    """An attribute of the dataset, as the wrapper hands it out."""
    if type(value) is not types.MethodType or value.__self__ is not dataset:
        return value
    return types.MethodType(Forwarded(value.__func__, wrapper, cache), dataset)


def _holds_a_dataset(result: Any, cls: type) -> bool:
    """Whether this is a dataset, or a few splits of one."""
    parts = result.values() if isinstance(result, Mapping) else result if type(result) in (list, tuple) else ()
    library = package_name(cls)
    for each in (result, next(iter(parts), None)):
        is_relative = package_name(type(each)) == library and type(each).__name__.endswith("Dataset")
        if isinstance(each, (cls, Dataset)) or is_relative:
            return True
    return False
