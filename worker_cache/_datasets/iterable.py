"""CachedIterableDataset."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from worker_cache._cache.location import FAULTS, Location
from worker_cache._cache.options import Options, PathLike, require_choice
from worker_cache._cache.shared_state import SharedState
from worker_cache._cache.source import TO_TRANSFORM, Source
from worker_cache._datasets import ranks
from worker_cache._datasets.wrapper import Wrapper
from worker_cache._disk import folder as folders
from worker_cache._disk import recordings
from worker_cache._disk.recordings import Shard
from worker_cache._errors import CacheWarning
from worker_cache._identity.watch import Heritage, Watch
from worker_cache._streams import passes, reading
from worker_cache._transport.sharing import guard_worker

_OTHER_CURES = " Leave shuffling to shuffle=True. If the steps cannot be parted, put @cached on the slow one instead."

T_co = TypeVar("T_co", covariant=True)


class _StreamSource(Source):
    __slots__ = ()

    def __init__(self, dataset: Any, files: Any, heritage: Heritage | None) -> None:
        self.name = f"{type(dataset).__name__}.__iter__"
        self.cure = TO_TRANSFORM.format(wrapper="CachedIterableDataset") + _OTHER_CURES
        self.watch = Watch(dataset, heritage, has_position=True)
        self.files = None if files is None else lambda _: files() if callable(files) else files

    def decode(self, argument: Iterator[Any]) -> Any:
        return next(argument)


class CachedIterableDataset(Wrapper, IterableDataset[T_co]):
    """A stream that is recorded on its first whole pass and replayed from then on.

    The stream shards itself by worker and rank, as it would without a cache, and each shard is recorded apart.
    A replay keeps the recorded order, unless `shuffle` is set: then each worker replays its shard in a new order.
    `source_files` is a path, several, or a function that lists them: when one changes, the stream is recorded again.
    The other arguments are those of `CachedDataset`.
    """

    _shuffle: bool
    _passes: int
    _rank: tuple[int, int] | None

    def __init__(
        self,
        dataset: Any,
        cache_dir: PathLike | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        shuffle: bool = False,
        backend: str = "mmap",
        max_size: int | float | str | None = None,
        compression: str | None = None,
        fingerprint: str | None = None,
        source_files: PathLike | Sequence[PathLike] | Callable[[], Any] | None = None,
        spot_check: bool = True,
        sharing: str | None = "auto",
        allow_pickle: bool = False,
        read_only: bool = False,
    ) -> None:
        options = Options.checked(
            cache_dir, backend, max_size, compression, fingerprint, spot_check, allow_pickle, read_only
        )
        require_choice("shuffle", shuffle, (True, False))
        name = type(dataset).__name__
        if isinstance(dataset, (type, str, bytes)) or not hasattr(type(dataset), "__iter__"):
            raise TypeError(
                f"CachedIterableDataset needs an object with __iter__, which a {name} lacks. "
                "Use CachedDataset for a map-style dataset."
            )
        if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset) and not _starts_over(dataset):
            raise TypeError(f"a {name} can be read only once. Put the loop in the __iter__ of an IterableDataset.")
        self._wrap(
            dataset,
            options,
            transform=transform,
            _sharing=sharing,
            _files=source_files,
            _shuffle=shuffle,
            _passes=0,
            _rank=None,
        )

    def _open_afresh(self) -> None:
        source = self._source_like(None)
        self._open(source, Location(self._options, self._manifest("stream", self.dataset, source), SharedState.start()))

    def _source_like(self, heritage: Heritage | None) -> Source:
        return _StreamSource(self.dataset, self._files, heritage)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return {**super().__getstate__(), "_rank": ranks.rank_and_world() or self._rank}

    def _shard(self) -> Shard:
        info = get_worker_info()
        rank = (self._rank if info is not None else None) or ranks.rank_and_world() or (0, 1)
        return Shard(*rank, *((0, 1) if info is None else (info.id, info.num_workers)))

    def __iter__(self) -> Iterator[T_co]:
        guard_worker(self._sharing)
        info, shard = get_worker_info(), self._shard()
        self._passes += 1
        clue = (None if info is None else info.seed - info.id, self._passes)
        current = passes.Pass(self._cache, self._source, lambda: iter(self.dataset), shard, clue)
        order = None
        if self._shuffle:
            # Seeded like torch's generator, but not drawn from it: a replay must leave it as a recording does.
            order = np.random.default_rng([torch.initial_seed(), current.number, *shard])
        elif current.replays:
            message = (
                f"{type(self.dataset).__name__} is replayed from its cache, in the same order in every epoch. "
                "Pass shuffle=True for a new order each time."
            )
            self._cache.shared.warn("order", CacheWarning, message)
        for sample in current.samples(order):
            yield sample if self.transform is None else self.transform(sample)

    def _measure(self) -> tuple[int, int, bool]:
        cache = self._cache
        cache.location.folder()
        entries, endings = 0, {}
        for path in folders.recordings_in(self.path):
            shard = Shard.named(path.name)
            endings[shard] = reading.ending_of(cache, shard)
            try:
                entries += len(reading.open_recording(cache, shard).store.dense_keys())
            except FAULTS as error:
                cache.location.report(error)
        own = {shard: ending for shard, ending in endings.items() if shard[:2] == self._shard()[:2]}
        return entries, folders.size_of(self.path), recordings.any_whole(own)


def _starts_over(iterator: Iterator[Any]) -> bool:
    """Whether its `__iter__` does more than return it, as one that resets a position does."""
    code = getattr(type(iterator).__iter__, "__code__", None)
    return code is not None and bool(code.co_names)
