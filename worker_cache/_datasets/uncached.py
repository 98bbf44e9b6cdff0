"""What the wrappers and `cached` become on a system other than Linux: the same interface, and no cache."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from worker_cache._cache.stats import CacheStats, Estimate
from worker_cache._codec.classes import module_name
from worker_cache._source import image_transforms
from worker_cache._streams.cursor import Cursor


def _no_stats() -> CacheStats:
    return CacheStats(0, 0, 0, 0, False)


class Uncached:
    """Its methods take the place of a wrapper's own, but not of those of the user's subclass."""

    dataset: Any
    transform: Callable[[Any], Any] | None
    _options: Any

    def __getattr__(self, name: str) -> Any:
        if "dataset" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.dataset, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self)
        return _blank, (getattr(cls, "made_for"),), dict(vars(self))  # noqa: B009

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.dataset).__name__}, uncached)"

    @property
    def path(self) -> Path:
        return Path(self._options.cache_dir or tempfile.gettempdir())

    def stats(self) -> CacheStats:
        return _no_stats()

    def clear(self) -> None:
        """There is nothing to delete."""

    def close(self) -> None:
        """Nothing is open."""


class _UncachedMap(Uncached):
    __cache_view__ = None

    def _read(self, indices: Iterable[Any]) -> list[Any]:
        known, transform = vars(self).get("_for_samples", (None, None))
        if known is not self.transform:
            transform = image_transforms.for_samples(self.transform)
            vars(self)["_for_samples"] = (self.transform, transform)
        samples = (self.dataset[index] for index in indices)
        return list(samples if transform is None else map(transform, samples))

    def warm(self, *args: Any, **options: Any) -> CacheStats:
        return _no_stats()

    def estimate(self, *args: Any, **options: Any) -> Estimate:
        return Estimate(0, 0.0)


class _UncachedStream(Uncached):
    def __iter__(self) -> Iterator[Any]:
        return (sample if self.transform is None else self.transform(sample) for sample in self.dataset)

    def state_dict(self) -> Any:
        return self.dataset.state_dict() if hasattr(self.dataset, "state_dict") else None

    def load_state_dict(self, state: Any) -> None:
        if hasattr(self.dataset, "load_state_dict"):
            self.dataset.load_state_dict(state)

    def __cursor__(self, workers: int) -> Cursor:
        return Cursor()

    def __recorded_lengths__(self, workers: int) -> None:
        return None

    def __live_calls__(self) -> None:
        return None

    def __caches__(self) -> list[Any]:
        return []

    def __counts__(self) -> tuple[int, int]:
        return 0, 0


@functools.cache
def uncached_class(cls: type) -> type:
    """A subclass of `cls` that finds the methods above after the user's own, and before ours."""
    ours = next(base for base in cls.__mro__ if module_name(base).startswith("worker_cache."))
    stand_in = type(ours.__name__, (_UncachedMap if hasattr(ours, "warm") else _UncachedStream, ours), {})
    return type(cls.__name__, (stand_in,) if cls is ours else (cls, stand_in), {"made_for": cls})


def _blank(cls: type) -> Any:
    return object.__new__(uncached_class(cls))


def uncached_function(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(call).update(stats=_no_stats, clear=lambda: None)
    return call
