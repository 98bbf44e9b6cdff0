"""CachedDataset."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset, Subset

from worker_cache._batching.caches import Caches
from worker_cache._batching.fused.engine import kernels
from worker_cache._batching.fused.recipes import Fuser
from worker_cache._batching.maker import BatchMaker, Task
from worker_cache._batching.view import CacheView
from worker_cache._cache.stats import CacheStats, Estimate
from worker_cache._datasets import estimating, identities, rungs, warming
from worker_cache._datasets.jobs import WorkerSetup, run_one
from worker_cache._datasets.wrapper import Wrapper
from worker_cache._errors import CacheError, CacheWarning, GoesLive
from worker_cache._records.options import Options, PathLike, require_callable, require_choice
from worker_cache._source import live, steps
from worker_cache._source.live import LiveSource
from worker_cache._source.split import Split
from worker_cache._source.split_source import OriginalSplit, SplitSource, Unsplit
from worker_cache._source.whole import DatasetSource
from worker_cache._system import support
from worker_cache._system.messages import log
from worker_cache._torch.datasets import length_of, unwrap_subsets
from worker_cache._transport.sharing import guard_worker
from worker_cache._validity.change.watch import OriginalState

T_co = TypeVar("T_co", covariant=True)


class CachedDataset(Wrapper, Dataset[T_co]):
    """A map-style dataset whose samples are decoded once, then read from a cache by every worker, epoch and run.

    Every read gives a private, writable copy. Other attributes are read from and set on the wrapped dataset.

    Args:
        dataset: A torchvision, timm, albumentations or MONAI pipeline in it is cached up to its first random step,
            and the rest runs on every read. If it draws random numbers in any other way, it runs on every read, and
            the image, audio and volume files that it decodes are cached.
        cache_dir: A folder for persistent caches. With None, the cache is deleted when the run ends.
        transform: Applied to the sample on every read, after the cache. A pipeline for images gets the image.
        backend: "mmap" or "lmdb".
        max_size: Bytes, or a size such as "20GB". The cache fills up to it, and the other samples stay uncached.
        compression: None, "lz4" or "zstd".
        fingerprint: Stands in for the automatic identity of the dataset's code and state.
        source_files: From an index to the path or paths that its sample is made from, whose sizes and times are then
            compared on every read. The files that decoding is seen to open are compared once in a run anyway. For a
            `Subset`, it gets the index in the parent dataset.
        spot_check: Decode a few cached samples afresh before trusting an existing cache.
        sharing: Under torch's own loader, "auto" moves a worker to the `file_system` strategy before descriptors
            run out, "file_system" always does, and None never does.
        allow_pickle: Store other objects with pickle. Reading such a cache can run code from it.
        read_only: Open a finished cache, and write nothing.
        freeze_random: Cache the whole sample with its random draws, so that every epoch repeats them.
        fuse: Run the known steps of torchvision and timm as compiled code. Needs the extra `fuse`. Its draws follow
            their distributions, and a step's pixels are within 1 level of 255 of theirs on average.
        decode_batch: Decode up to this many misses at once, through the dataset's own `__getitems__`.
        only: Cache these calls alone, and run the rest on every read. It is the name of a method of the dataset or of
            something that it holds, such as "reader.frame", a function, a method of a class, or a list of those.
        key: From an index to all that tells its sample from the others, such as its path and its label. Entries are
            then found by that, so added, removed and reordered samples share one cache. For a `Subset`, it gets the
            index in the parent dataset.
    """

    _subsets: list[Subset[Any]]
    _inner: Any
    _source: DatasetSource

    def __init__(
        self,
        dataset: Any,
        cache_dir: PathLike | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        backend: str = "mmap",
        max_size: int | float | str | None = None,
        compression: str | None = None,
        fingerprint: str | None = None,
        source_files: Callable[[Any], Any] | None = None,
        spot_check: bool = True,
        sharing: str | None = "auto",
        allow_pickle: bool = False,
        read_only: bool = False,
        freeze_random: bool = False,
        fuse: bool = False,
        decode_batch: int | None = None,
        only: Any = None,
        key: Callable[[Any], Any] | None = None,
    ) -> None:
        options = Options.checked(
            cache_dir, backend, max_size, compression, fingerprint, spot_check, allow_pickle, read_only
        )
        require_choice("fuse", fuse, (True, False))
        options = dataclasses.replace(options, fuse=fuse, decode_batch=decode_batch, key=key)
        _require_map_style(dataset)
        _require_batches("decode_batch", decode_batch, unwrap_subsets(dataset)[1])
        require_callable("source_files", source_files)
        require_callable("key", key)
        if fuse and support.is_linux():
            kernels.compiler()
        self._wrap(dataset, options, only, freeze_random, transform=transform, _sharing=sharing, _files=source_files)
        if fuse and support.is_linux() and (fusion := self.__cache_view__().fusion) is not None:
            fusion.compile()  # now, so that the workers do not each do it

    def _find_inner(self) -> Any:
        subsets, inner = unwrap_subsets(self.dataset)
        vars(self).update(_subsets=subsets, _inner=inner)
        return inner

    def _open_afresh(self) -> None:
        inner, options = self._find_inner(), self._options
        if options.only:
            return self._open(rungs.of_named_calls(inner, options))
        if options.key is not None:
            options = dataclasses.replace(options, keys=identities.keys_of(inner, options.key))
            vars(self)["_options"] = options
        self._open(rungs.of_dataset(inner, options, self._files))
        if isinstance(self._source, SplitSource):
            log.info("The steps of %s are split. %s", self._source.name, self._source.split.describe())

    def _source_like(self, original: OriginalState | OriginalSplit | None) -> DatasetSource:
        inner, options = self._find_inner(), self._options
        if self._cache.holds_calls:
            return LiveSource(self._cache, inner, self._files)
        if not isinstance(original, OriginalSplit):
            Split(inner)  # this tells the codec of the steps that this process has
            return DatasetSource(inner, self._files, original, options)
        unsplit = original.unsplit and Unsplit(
            DatasetSource(inner, self._files, original.unsplit[0], options), original.unsplit[1]
        )
        fuser = Fuser() if self._options.fuse else None
        split = Split(inner, original.counts, fuser, trusts_unknown_steps=original.trusts_unknown_steps)
        return SplitSource(split, self._files, original.own, unsplit, options)

    def _catch_up(self) -> None:
        source = self._source
        if isinstance(source, LiveSource):
            return
        if self._cache.is_random(source):
            self._step_down(live.manifest_of_files(self._options.backend))
            live_source = self._source_like(None)
            live_source.drawn = source.drawn
            vars(self)["_source"] = live_source
        elif isinstance(source, SplitSource):
            source.split.follow_original()
            if source.unsplit is not None and (unsplit := source.unsplit_if_disproved(self._cache)) is not None:
                self._step_down(unsplit.manifest)
                vars(self)["_source"] = unsplit.source

    def _what_is_cached(self) -> str:
        source = self._source
        if isinstance(source, LiveSource):
            return source.calls.describe()
        return source.split.describe() if isinstance(source, SplitSource) else super()._what_is_cached()

    def __cache_view__(self) -> CacheView:
        if self._subsets:
            self._check_subsets()
        self._catch_up()
        cls, source = type(self), self._source
        overridden = (
            cls.__getitem__ is not CachedDataset.__getitem__ or cls.__getitems__ is not CachedDataset.__getitems__
        )
        return CacheView(self, self._cache, source, self._subsets, source.for_samples(self.transform), overridden)

    def __setattr__(self, name: str, value: Any) -> None:
        source = vars(self).get("_source")
        has_cut_transform = isinstance(source, SplitSource) and "transform" in source.split.cuts and not self._subsets
        # As without a cache, a new pipeline takes the place of the dataset's own.
        if name == "transform" and has_cut_transform and self.transform is None and steps.library_of(value) is not None:
            self.dataset.transform = value
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        view, parts = self.__cache_view__(), [super().__repr__().removesuffix(")")]
        if self._options.fuse:
            fusion = view.fusion
            parts.append(f"fused: {'nothing' if fusion is None else ', '.join(fusion.known_steps())}")
        return f"{', '.join(parts)})"

    def _check_subsets(self) -> None:
        if unwrap_subsets(self.dataset)[1] is not self._inner:
            raise CacheError("the dataset under a wrapped Subset was replaced. Wrap the Subset again.")
        # A split's `.dataset` is the whole dataset, but that of its wrapper is the split.
        for name in vars(self.dataset).keys() - {"dataset", "indices"}:
            is_meant_for_the_whole = "transform" in name or name in self._source.watch.code.names
            if is_meant_for_the_whole and getattr(self._inner, name, None) is not vars(self.dataset)[name]:
                message = (
                    f"`{name}` was set on the Subset inside this CachedDataset, where it has no effect. Set "
                    f"`.transform` on the wrapper, or set `{name}` on the whole dataset before wrapping its splits."
                )
                self._cache.warn("set on a subset", CacheWarning, message)

    def _read(self, indices: list[Any]) -> list[Any]:
        guard_worker(self._sharing)
        view = self.__cache_view__()
        if len(indices) == 1 and view.reads_singly():
            try:
                return [view.read_one(indices[0])]
            except GoesLive:
                view = self.__cache_view__()
        samples: list[Any] = BatchMaker(Caches(self, [view])).make(Task(indices)).batch
        return samples

    def __getitem__(self, index: Any) -> T_co:
        """A slice gives a `Subset` of this dataset."""
        if type(index) is slice:
            return Subset(self, range(len(self))[index])  # type: ignore[return-value]
        return self._read([index])[0]  # type: ignore[no-any-return]

    def __getitems__(self, indices: Iterable[Any]) -> list[T_co]:
        if type(self).__getitem__ is not CachedDataset.__getitem__:  # a subclass adds something
            return [self[index] for index in indices]
        return self._read(list(indices))

    def _measure(self) -> tuple[int, int, bool]:
        contents, length = self._cache.contents(), length_of(self.dataset)
        if self._cache.holds_calls:
            return contents.entries, contents.size, self._cache.is_warmed_whole()
        complete = length is not None and self.__cache_view__().is_complete(contents, length)
        return contents.entries, contents.size, complete

    def warm(
        self,
        num_workers: int | None = None,
        *,
        indices: Iterable[Any] | None = None,
        progress: bool = True,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        errors: str = "raise",
        batch_size: int | None = None,
    ) -> CacheStats:
        """Decode what is missing, in parallel. It can be interrupted and resumed, and every rank may call it at once.

        `num_workers` defaults to the CPUs that this process may use, and `indices` to the whole dataset.
        A sample that fails to decode, or cannot be cached, raises. With `errors="skip"` it is listed in the result's
        `failed` instead. `batch_size` overrides `decode_batch`. Warming counts as neither hits nor misses.
        """
        setup = WorkerSetup.checked(num_workers, worker_init_fn, multiprocessing_context)
        require_choice("errors", errors, ("raise", "skip"))
        _require_batches("batch_size", batch_size, self._inner)
        failed = warming.warm(
            self.__cache_view__(), setup, indices, progress, warming.FillOptions(errors == "skip", batch_size)
        )
        return dataclasses.replace(self.stats(), failed=failed)

    def estimate(
        self,
        num_workers: int | None = None,
        *,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
    ) -> Estimate:
        """The size of a complete cache and the time to fill it, from a few samples that are not stored."""
        setup = WorkerSetup.checked(num_workers, worker_init_fn, multiprocessing_context)
        return estimating.estimate(self.__cache_view__(), setup)

    def clear(self) -> None:
        view = warming.prove(self.__cache_view__(), WorkerSetup(1), range(length_of(self.dataset) or 0))
        # Only a decode shows whether the files that were decoded in an earlier run are this dataset's cache.
        has_files = identities.exists(self._options.cache_dir, live.manifest_of_files(self._options.backend))
        if view.live is None and has_files and not self._options.read_only:
            run_one(view, WorkerSetup(1), warming.try_a_sample)
            view = view.renewed()
        if view.live is None and self._current_cache().has_other_variants():
            run_one(self.__cache_view__(), WorkerSetup(1), CacheView.settle)
        super().clear()


def _require_batches(name: str, size: object, dataset: Any) -> None:
    if size is None:
        return
    if not isinstance(size, numbers.Integral) or isinstance(size, bool) or int(size) < 1:
        raise ValueError(f"{name}={size!r} must be a whole number from 1 up, or None.")
    if not callable(getattr(dataset, "__getitems__", None)):
        raise TypeError(
            f"{name}={size} needs a method __getitems__(self, indices) that returns a list of samples, "
            f"and {type(dataset).__name__} has none."
        )


def _require_map_style(dataset: Any) -> None:
    name = type(dataset).__name__
    if isinstance(dataset, type):
        raise TypeError(f"CachedDataset takes a dataset, and was given the class {dataset.__name__}. Make an instance.")
    if isinstance(dataset, (str, bytes)):
        raise TypeError(
            f"CachedDataset takes the dataset first and the folder second, and was given {dataset!r} first."
        )
    if isinstance(dataset, IterableDataset) or getattr(type(dataset), "__getitem__", None) in (
        None,
        Dataset.__getitem__,
    ):
        cure = "Use CachedIterableDataset for a stream." if hasattr(dataset, "__iter__") else "Give it a __getitem__."
        raise TypeError(f"CachedDataset needs a map-style dataset, which {name} is not. {cure}")
