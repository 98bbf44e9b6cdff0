"""How the loader and `warm()` see a cached dataset."""

from __future__ import annotations

import array
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset

from worker_cache._batching import seeds
from worker_cache._batching.fused.fusion import Fusion
from worker_cache._batching.fused.recipes import Draws
from worker_cache._batching.windows import Windows
from worker_cache._cache.cache import Cache, Contents
from worker_cache._records.fetch import Keys, Positions, fetcher_of
from worker_cache._records.stores.protocol import Key
from worker_cache._source import placeholders, whole
from worker_cache._source.split import Split
from worker_cache._source.split_source import SplitSource

_INDICES_AT_ONCE = 4096


@dataclasses.dataclass(slots=True)
class CacheView:
    """A cached dataset, with any subsets around it and inside it, as it is now. Ask for a new view for each epoch."""

    #: What the user indexes, and what a worker is given: the cached dataset, or the outermost subset around it.
    dataset: Any
    cache: Cache
    source: whole.DatasetSource
    #: Outermost first. They lead from an index of `dataset` to one of the dataset that decodes.
    subsets: Sequence[Subset[Any]]
    #: The wrapper's own, which takes a whole sample.
    transform: Callable[[Any], Any] | None
    #: Whether a subclass has its own `__getitem__`, so that what the cache holds is not what the user gets.
    is_overridden: bool

    @property
    def _length(self) -> int | None:
        return self.cache.location.manifest.length

    @property
    def dense_limit(self) -> int:
        return whole.dense_limit(self._length)

    @property
    def split(self) -> Split | None:
        return self.source.split if isinstance(self.source, SplitSource) else None

    def holds(self, indices: list[Any]) -> bool:
        """Whether all of these samples are stored, and whole."""
        folder = self.cache.location.folder()
        return folder is not None and None not in fetcher_of(folder).fetch(self.keyed(indices)[0]).records

    def keyed(self, indices: Iterable[Any]) -> tuple[Sequence[Key], list[Any]]:
        """For each index, its key in the cache and the argument that decodes it."""
        return whole.keyed(whole.through(self.subsets, indices), self._length)

    def keyed_for_gathering(self, indices: list[Any] | Positions) -> tuple[Keys, Any]:
        """The same, but as one array if all the keys are dense."""
        with contextlib.suppress(TypeError, OverflowError):
            positions = indices
            if isinstance(positions, list) or self.subsets:
                positions = np.frombuffer(array.array("q", whole.through(self.subsets, indices)), np.int64)
            # As an unsigned number, a negative index is too large as well.
            if positions.view(np.uint64).max() < self.dense_limit:
                return positions, positions
        return self.keyed(indices)

    def read(
        self,
        indices: Iterable[Any],
        *,
        together: bool = False,
        seed: int | None = None,
        places: Sequence[int] = (),
    ) -> list[Any]:
        """The transformed samples. With `together`, they may share one allocation.

        Fused steps draw from the batch's `seed`, and from the samples' `places` in it.
        """
        if self.needs_proof:
            indices = list(indices)
            view = self.proved(indices)
            if not view.needs_proof:
                return view.read(indices, together=together, seed=seed, places=places)
            arguments = view.keyed(indices)[1]  # no sample could be decoded, and this raises the reason
            return view._transformed(map(view.source.decode, arguments), arguments)
        keys, arguments = self.keyed(indices)
        if self.is_as_stored:
            return self.cache.read(self.source, keys, arguments, together=together)
        fusion = self.fusion()
        if fusion is not None and seed is None:
            seed = seeds.drawn()

        def finished(windows: Windows | None) -> list[Any]:
            if fusion is None or seed is None:
                samples = self.cache.read(self.source, keys, arguments, together=together, windows=windows)
                return self._transformed(samples, arguments)
            samples = self.cache.read(self.source, keys, arguments, plan_for=fusion.plan_for, windows=windows)
            return self._fused(fusion, samples, arguments, seed, places)

        windows = Windows(self.cache.shared)
        results = finished(windows)
        if not windows:
            return results
        results = [placeholders.with_leaves(result, windows.copied_out) for result in results]
        windows.close(results)
        return results if windows.were_whole() else finished(None)

    @property
    def fuses(self) -> bool:
        return self.cache.location.options.fuse

    def fusion(self) -> Fusion | None:
        """None unless `fuse` was asked for, and may help."""
        if not self.fuses:
            return None
        fusion = Fusion(self.split, self.transform)
        return fusion if fusion.may_gain else None

    def _fused(
        self, fusion: Fusion, samples: list[Any], arguments: list[Any], seed: int, places: Sequence[int]
    ) -> list[Any]:
        results = []
        for sample, argument, place in zip(samples, arguments, places or range(len(samples)), strict=True):
            draws = Draws(seed, place)
            if isinstance(self.source, SplitSource):
                sample = self.source.finish(sample, argument, functools.partial(fusion.finish_call, draws))
            results.append(fusion.transform(draws, sample))
        return results

    def _transformed(self, samples: Iterable[Any], arguments: list[Any]) -> list[Any]:
        # Lazily, so that each sample's steps draw their random numbers before the next sample's, as without a cache.
        if isinstance(self.source, SplitSource):
            samples = map(self.source.finish, samples, arguments)
        transform = self.transform
        return list(samples) if transform is None else [transform(sample) for sample in samples]

    @property
    def is_as_stored(self) -> bool:
        """Whether nothing runs on a sample after the cache."""
        return self.transform is None and not isinstance(self.source, SplitSource)

    @property
    def needs_proof(self) -> bool:
        """Whether a decode has yet to show that the dataset can be split, and so which cache is its own."""
        return isinstance(self.source, SplitSource) and not self.cache.shared.facts.is_split

    def proved(self, indices: Sequence[Any]) -> CacheView:
        """Try the split on some of these samples. This decodes. Returns the view to go on with."""
        if isinstance(self.source, SplitSource):
            self.source.prove(self.cache, self.keyed([*indices[:1], *indices[-1:]])[1])
        return self.renewed()

    def renewed(self) -> CacheView:
        return view_of(self.dataset) or self

    def missing(self, indices: Sequence[Any], contents: Contents) -> Sequence[Any]:
        """Those of the indices that have no entry."""
        dense, length = contents.dense, self._length
        if not self.subsets and length is not None and isinstance(indices, range) and indices == range(length):
            absent = np.ones(length, bool)
            absent[dense[dense < length]] = False
            return indices if absent.all() else array.array("q", np.flatnonzero(absent).tobytes())
        stored = {*dense.tolist(), *contents.named}
        return [index for index, key in zip(indices, self.keyed(indices)[0], strict=True) if key not in stored]

    def is_complete(self, contents: Contents, length: int) -> bool:
        """This takes time for the entries, and none for a length that they cannot fill."""
        if not self.subsets and (
            contents.entries < length or (not len(contents.dense) and len(contents.named) >= length)
        ):
            return contents.entries >= length
        if not self.subsets:
            return not self.missing(range(length), contents)
        stored = {*contents.dense.tolist(), *contents.named}
        parts = (range(start, min(start + _INDICES_AT_ONCE, length)) for start in range(0, length, _INDICES_AT_ONCE))
        return all(stored.issuperset(self.keyed(part)[0]) for part in parts)

    def all_indices(self) -> range:
        try:
            return range(len(self.dataset))
        except TypeError:
            name = self.cache.location.manifest.name
            raise TypeError(f"{name} has no length. Say which samples to cache: warm(indices=...).") from None


def view_of(dataset: Any) -> CacheView | None:
    """None unless this is a `CachedDataset`, or plain subsets around one."""
    subsets, inner = whole.unwrap_subsets(dataset)
    make_view = getattr(type(inner), "__cache_view__", None)
    if make_view is None:
        return None
    view: CacheView = make_view(inner)
    view.dataset, view.subsets = dataset, [*subsets, *view.subsets]
    return view
