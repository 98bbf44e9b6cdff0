"""What the map-style and the iterable wrapper have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from worker_cache._cache.cache import Cache
from worker_cache._cache.stats import CacheStats
from worker_cache._datasets import uncached
from worker_cache._datasets.forwarding import forwarded
from worker_cache._datasets.rungs import Rung
from worker_cache._errors import CacheWarning
from worker_cache._records.disk.manifest import Manifest
from worker_cache._records.options import Options, require_callable, require_choice
from worker_cache._records.shared_state import SharedState
from worker_cache._source.calls import only
from worker_cache._system import support
from worker_cache._torch import probes
from worker_cache._torch.datasets import length_of, unwrap_subsets
from worker_cache._transport.sharing import STRATEGIES
from worker_cache._validity.source import Source

W = TypeVar("W", bound="Wrapper")


def guards_descriptors(dataset: object) -> bool:
    """Whether this is a wrapper that moves torch's workers to the `file_system` strategy when they need it."""
    return isinstance(dataset, Wrapper) and dataset._sharing is not None


class Wrapper:
    """Attributes that the wrapper does not define are read from, and set on, the wrapped dataset.

    A wrapper can be part of another dataset's identity, which then holds the names of its classes and attributes.
    Adding, renaming or retyping an attribute here or in a subclass would orphan such caches.
    """

    dataset: Any
    transform: Callable[[Any], Any] | None
    _cache: Cache
    _source: Source
    _options: Options
    _sharing: str | None
    _files: Callable[[Any], Any] | None
    _final_stats: CacheStats | None

    def _wrap(self, dataset: Any, options: Options, named_calls: Any, freeze_random: bool, **own: Any) -> None:
        require_choice("freeze_random", freeze_random, (True, False))
        options = dataclasses.replace(options, only=only.checked(named_calls), freeze_random=freeze_random)
        if options.only and freeze_random:
            raise ValueError("only= runs the dataset live, and freeze_random=True caches it whole. Give one of them.")
        require_callable("transform", own["transform"])
        require_choice("sharing", own["_sharing"], STRATEGIES)
        vars(self).update(own, dataset=dataset, _options=options, _final_stats=None)
        if not support.can_cache():
            cls: type = type(self)
            object.__setattr__(self, "__class__", uncached.uncached_class(cls))
            return
        probes.warn_of_failures()
        self._open_afresh()

    def _open_afresh(self) -> None:
        """Find the cache by the dataset's identity, and start a run."""
        raise NotImplementedError

    def _source_like(self, original: Any) -> Source:
        """The source that goes with the cache, for a dataset that runs live or a copy whose run goes on."""
        raise NotImplementedError

    def _measure(self) -> tuple[int, int, bool]:
        """Entries, size and completeness."""
        raise NotImplementedError

    def _open(self, rung: Rung) -> None:
        code = type(unwrap_subsets(self.dataset)[1])
        vars(self)["_cache"] = Cache.open(self._options, rung.manifest, code, SharedState.start())
        vars(self)["_source"] = rung.source or self._source_like(None)

    def _step_down(self, manifest: Manifest) -> None:
        """Use another cache for the rest of the run."""
        vars(self)["_cache"] = self._cache.replaced_by(manifest, type(unwrap_subsets(self.dataset)[1]))

    def _what_is_cached(self) -> str:
        """Nothing if that is simply the samples."""
        return "cached: whole samples, with any draws frozen" if self._options.freeze_random else ""

    def _catch_up(self) -> None:
        """Take in what has happened to the dataset, and what other processes have found out about it."""

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        return {**vars(self), "_source": self._source.original_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _final_stats=None)
        if state["_cache"] is None:
            self._open_afresh()  # a pickle that has outlived its run may meet other code
        else:
            vars(self)["_cache"] = state["_cache"].copy()
            vars(self)["_source"] = self._source_like(state["_source"])

    def __getattr__(self, name: str) -> Any:
        # Special methods are never forwarded: torch would find the inner `__getitems__` and bypass the cache.
        if "dataset" not in vars(self) or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return forwarded(getattr(self.dataset, name), self.dataset, self, self._cache)

    def _owns(self, name: str) -> bool:
        return name in vars(self) or "dataset" not in vars(self) or name.startswith("__")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dataset" and name in vars(self):
            raise AttributeError("the dataset of a cache cannot be replaced. Wrap the new one instead.")
        if name == "transform":
            require_callable(name, value)
            if self.transform is None and value is not None and getattr(self.dataset, name, None) is not None:
                message = (
                    "This sets the cache's transform, which runs after the wrapped dataset's own transform "
                    "and does not replace it. Give the dataset only the repeatable steps before wrapping it."
                )
                self._cache.warn("two transforms", CacheWarning, message)
        if self._owns(name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.dataset, name, value)
            self._catch_up()
            self._source.watch.state()  # so that a decode on another thread sees even a change that is soon undone

    def __delattr__(self, name: str) -> None:
        if self._owns(name):
            object.__delattr__(self, name)
        else:
            delattr(self.dataset, name)

    def __len__(self) -> int:
        # Under torch's loader, this is all that the trainer's process sees of an epoch.
        if "_source" in vars(self) and self._cache.is_random(self._source):
            self._catch_up()
        return len(self.dataset)

    def __bool__(self) -> bool:
        return length_of(self.dataset) != 0

    def __repr__(self) -> str:
        path, cached = str(self.path), self._what_is_cached() or "cached: whole samples"
        return f"{type(self).__name__}({type(self.dataset).__name__}, path={path!r}, {cached})"

    def _current_cache(self) -> Cache:
        """The cache, pointed at the folder of the dataset as it is now."""
        self._catch_up()
        self._cache.follow(self._source)
        return self._cache

    @property
    def path(self) -> Path:
        """The folder that holds this dataset's cache."""
        return self._current_cache().path

    def stats(self) -> CacheStats:
        """Hits and misses of this object and its workers in this run, and what the cache holds."""
        if self._final_stats is not None:
            return self._final_stats
        self._current_cache().deliver_warnings()
        hits, misses = self._cache.counts()
        return CacheStats(hits, misses, *self._measure(), _cached=self._what_is_cached())

    def clear(self) -> None:
        """Delete this dataset's entries. Other processes may go on reading, and will decode again."""
        self._current_cache().clear()

    def close(self) -> None:
        """Let go of the cache. A temporary one is deleted once nobody else holds it."""
        self._final_stats = self.stats()
        self._cache.close()

    def __enter__(self: W) -> W:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()
