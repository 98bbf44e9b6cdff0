"""How the batch maker, the loader and `warm()` see a cached dataset."""

from __future__ import annotations

import array
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Subset

from worker_cache._batching.fused.fusion import Fusion
from worker_cache._batching.fused.recipes import Draws
from worker_cache._cache.cache import Cache, Contents
from worker_cache._cache.reader import Part, read_one
from worker_cache._records.rows import Member
from worker_cache._records.sample_keys import are_among
from worker_cache._records.stores.protocol import Key
from worker_cache._source.live import LiveSource
from worker_cache._source.split import Split
from worker_cache._source.split_source import SplitSource
from worker_cache._source.whole import DatasetSource
from worker_cache._torch.datasets import unwrap_subsets

_INDICES_AT_ONCE = 4096


@dataclasses.dataclass(slots=True)
class CacheView:
    """A cached dataset, with any subsets around it and inside it, as it is now. Ask for a new view for each epoch."""

    #: What the user indexes, and what a worker is given: the cached dataset, or the outermost subset around it.
    dataset: Any
    cache: Cache
    source: DatasetSource
    #: Outermost first. They lead from an index of `dataset` to one of the dataset that decodes.
    subsets: Sequence[Subset[Any]]
    #: The wrapper's own, which takes a whole sample.
    transform: Callable[[Any], Any] | None
    #: Whether a subclass has its own `__getitem__`, so that what the cache holds is not what the user gets.
    is_overridden: bool

    #: None unless `fuse` was asked for, and may help.
    fusion: Fusion | None = dataclasses.field(init=False, default=None)

    def __post_init__(self) -> None:
        if self.cache.options.fuse and self.live is None and (fusion := Fusion(self.split, self.transform)).may_gain:
            self.fusion = fusion

    @property
    def _length(self) -> int | None:
        return self.cache.location.length if self.live is None else self.live.length

    @property
    def live(self) -> LiveSource | None:
        """The source of a dataset that runs on every read. The cache then holds calls, and no samples."""
        return self.source if type(self.source) is LiveSource else None

    @property
    def split(self) -> Split | None:
        return self.source.split if isinstance(self.source, SplitSource) else None

    @property
    def member(self) -> Member:
        return Member(self.subsets, self._length, self.source.keys, self._on_unkeyed)

    def _on_unkeyed(self, index: Any) -> None:
        if self.live is None:
            self.cache.decoder.go_live_without_a_key(self.source, index)

    @property
    def part(self) -> Part:
        return Part(self.cache, self.source, None if self.fusion is None else self.fusion.plan_for)

    def keyed(self, indices: Iterable[Any]) -> tuple[list[Key], list[Any]]:
        """For each index, its key in the cache and the argument that decodes it. Raises GoesLive."""
        return self.member.keyed(indices)

    def settle(self, indices: Iterable[Any] = ()) -> bool:
        """Make the checks that are due, and say whether the cache may be used. `indices` are among those to be read."""
        self.source.expect(dict(zip(*self.keyed(indices), strict=True)))
        return self.cache.settle(self.source)

    def reads_singly(self) -> bool:
        """Whether `read_one` may be used. Large and fused samples gain more from the batch maker than it costs."""
        is_small = self.fusion is None and self.cache.records.are_quicker_to_copy(1)
        return (is_small and not self.has_unproven_split) or self.live is not None

    def read_one(self, index: Any) -> Any:
        (key,), (argument,) = self.keyed((index,))
        stored = None if type(self.source) is LiveSource else read_one(self.cache, self.source, key, argument)
        return self.finish(stored, argument)

    def finish(self, sample: Any, argument: Any, seed: int = 0, place: int = 0) -> Any:
        """Run the live steps and `transform=` on one stored sample. Fused steps draw from the seed and the place."""
        fusion, source = self.fusion, self.source
        if fusion is None:
            sample = source.finish(sample, argument)
            return sample if self.transform is None else self.transform(sample)
        draws = Draws(seed, place)
        if type(source) is SplitSource:
            sample = source.finish(sample, argument, functools.partial(fusion.finish_call, draws))
        return fusion.transform(draws, sample)

    @property
    def may_skip_user_code(self) -> bool:
        """Whether a stored sample may need none of the user's code."""
        return self.is_as_stored if self.fusion is None else self.fusion.could_make_batches

    @property
    def is_as_stored(self) -> bool:
        """Whether nothing runs on a sample after the cache."""
        return self.transform is None and type(self.source) is DatasetSource

    @property
    def has_unproven_split(self) -> bool:
        """Whether a decode has yet to show that the dataset can be split, and so which cache is its own."""
        return isinstance(self.source, SplitSource) and not self.cache.shared.facts.is_split

    def prove_split(self, arguments: Sequence[Any]) -> CacheView:
        """Try the split on these samples. This decodes. Returns the view to go on with."""
        if isinstance(self.source, SplitSource):
            self.source.prove(self.cache, arguments)
        return self.renewed()

    def renewed(self) -> CacheView:
        return view_of(self.dataset) or self

    def missing(self, indices: Sequence[Any], contents: Contents) -> Sequence[Any]:
        """Those of the indices that have no entry."""
        if self.live is not None:
            return indices
        length = self._length
        if not self.subsets and length is not None and isinstance(indices, range) and indices == range(length):
            absent = ~self._are_stored(contents, length)
            return indices if absent.all() else array.array("q", np.flatnonzero(absent).tobytes())
        stored = {*contents.dense.tolist(), *contents.named.tolist()}
        return [index for index, key in zip(indices, self.keyed(indices)[0], strict=True) if key not in stored]

    def _are_stored(self, contents: Contents, length: int) -> NDArray[np.bool_]:
        if self.source.keys is not None:
            return are_among(self.source.keys.table, contents.named)
        stored = np.zeros(length, bool)
        stored[contents.dense[contents.dense < length]] = True
        return stored

    def to_decode(self, indices: Sequence[Any]) -> Sequence[Any]:
        """Those of the indices that may have no entry, or one whose source files have changed."""
        self.cache.compare_files_anew()
        if self.live is not None or self.source.files is not None:  # only reading them can tell
            self.cache.have_records_checked_again()
            return indices
        missing = self.missing(indices, self.cache.contents())
        if len(missing) == len(indices):
            return missing
        outdated = []
        for start in range(0, len(indices), _INDICES_AT_ONCE):
            some = indices[start : start + _INDICES_AT_ONCE]
            outdated += [some[place] for place in sorted(self.cache.outdated(self.keyed(some)[0]))]
        if not outdated:
            return missing
        self.cache.have_records_checked_again()  # there may be no room to replace them
        return [*outdated, *missing]

    def is_complete(self, contents: Contents, length: int) -> bool:
        """This takes time for the entries, and none for a length that they cannot fill."""
        if not self.subsets and self.source.keys is not None:
            return length == len(self.source.keys.table) and not self.missing(range(length), contents)
        if not self.subsets and (
            contents.entries < length or (not len(contents.dense) and len(contents.named) >= length)
        ):
            return contents.entries >= length
        if not self.subsets:
            return not self.missing(range(length), contents)
        stored = {*contents.dense.tolist(), *contents.named.tolist()}
        parts = (range(start, min(start + _INDICES_AT_ONCE, length)) for start in range(0, length, _INDICES_AT_ONCE))
        return all(stored.issuperset(self.keyed(part)[0]) for part in parts)

    def distinct_samples(self) -> int:
        indices = self.all_indices()
        if self.source.keys is None:
            return len(indices)
        return len(set(self.keyed(indices)[0])) if self.subsets else self.source.keys.count_distinct() or len(indices)

    def all_indices(self) -> range:
        try:
            return range(len(self.dataset))
        except TypeError:
            name = self.cache.name
            raise TypeError(f"{name} has no length. Say which samples to cache: warm(indices=...).") from None


def have_same_steps(views: Sequence[CacheView]) -> bool:
    """Whether the fused steps of all these do the same. Other steps are not compared."""
    if len(views) == 1:
        return True
    settings = [view.fusion and view.fusion.settings() for view in views]
    return settings.count(settings[0]) == len(settings)


def view_of(dataset: Any) -> CacheView | None:
    """None unless this is a `CachedDataset`, or plain subsets around one."""
    subsets, inner = unwrap_subsets(dataset)
    make_view = getattr(type(inner), "__cache_view__", None)
    if make_view is None:
        return None
    view: CacheView = make_view(inner)
    view.dataset, view.subsets = dataset, [*subsets, *view.subsets]
    return view
