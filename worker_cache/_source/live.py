"""A dataset that runs as it is on every read. Only its calls of the known readers, or those it names, are cached."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from worker_cache._cache.cache import Cache
from worker_cache._errors import CacheWarning
from worker_cache._records.disk.manifest import FILES, Manifest
from worker_cache._records.keys import key_of_index
from worker_cache._source import placeholders
from worker_cache._source.calls.figures import Figures
from worker_cache._source.calls.only import NamedCalls
from worker_cache._source.calls.sample_read import Purpose, SampleRead
from worker_cache._source.readers.known import KnownReaders
from worker_cache._source.whole import DatasetSource, token_of
from worker_cache._system import files
from worker_cache._validity.change.watch import OriginalState, State
from worker_cache._validity.source import Source

#: With no cached call in this many samples, there is nothing to cache.
_SAMPLES_BEFORE_WARNING = 8
#: After so many samples in a row with no cached call, only one in so many is looked at.
_IDLE_SAMPLES, _SAMPLES_BETWEEN_LOOKS = 64, 256
#: Below this share of a dataset's time, caching its decoding makes little difference.
_SMALL_SHARE = 0.25


def manifest_of_files(backend: str) -> Manifest:
    """That of the one cache in a folder which holds what the known readers have decoded, for any dataset."""
    return Manifest.of(FILES, "DecodedFiles", backend, None, {})


class LiveCalls:
    """Runs the user's code for one sample at a time, and answers the calls in it that can be cached."""

    def __init__(self, cache: Cache, dataset: Any, source: Source, length: int | None) -> None:
        self._cache, self._name, self._length = cache, source.name, length
        only, fingerprint = cache.options.only, cache.options.fingerprint
        sources = cache.location.sources
        self._calls = NamedCalls(only, dataset, fingerprint, source) if only else KnownReaders(dataset, sources)
        self.hooks = self._calls.hooks
        self._figures = Figures(cache.shared)
        #: How many samples in a row this process has read with no cached call.
        self._idle_samples = 0
        self._ready_ns = time.time_ns() + files.SHORTEST_TICK_NS

    @property
    def is_resting(self) -> bool:
        """Whether so many samples have had no use for the cache that most are now read without looking for one."""
        return self._idle_samples >= _IDLE_SAMPLES

    def read(self, index: Any, decode: Callable[[Any], Any], argument: Any) -> Any:
        """One sample for training. `index` is whatever is the same each time that this sample is read."""
        self._cache.require_open()
        if self.is_resting and self._idle_samples % _SAMPLES_BETWEEN_LOOKS:
            self._idle_samples += 1
            return decode(argument)
        return self._run(self._begin(index, Purpose.TRAINING), decode, argument)

    def rehearse(self, index: Any, purpose: Purpose, decode: Callable[[Any], Any]) -> SampleRead:
        self._cache.require_open()
        self._calls.refresh()
        hooked, read = len(self.hooks), self._begin(index, purpose)
        self._run(read, decode, index)
        self._calls.refresh()
        # The sample may have imported its reader, or opened it, and so have called it unseen.
        return read if len(self.hooks) == hooked else self.rehearse(index, purpose, decode)

    def _begin(self, index: Any, purpose: Purpose) -> SampleRead:
        if self._ready_ns:
            # Files that were written just before the dataset went live are then old enough to be cached.
            time.sleep(max(self._ready_ns - time.time_ns(), 0) / 1e9)
            self._ready_ns = 0
        token = index if type(index) is int else key_of_index(index)
        is_revisit = purpose is not Purpose.ESTIMATING and token is not None and self._figures.visit(token)
        return SampleRead(self._cache, self._figures, purpose, index, is_revisit=is_revisit)

    def _run(self, read: SampleRead, decode: Callable[[Any], Any], argument: Any) -> Any:
        start = time.perf_counter_ns()
        self._calls.refresh()
        sample = self.hooks.answering(read, decode, argument)
        if read.windows:
            sample = placeholders.with_leaves(sample, read.windows.copied_out)
            read.windows.close([sample])
        self._idle_samples = 0 if read.has_used_the_cache else self._idle_samples + 1
        self._figures.note_sample(time.perf_counter_ns() - start)
        if not self._figures.calls and self._figures.samples >= min(_SAMPLES_BEFORE_WARNING, self._length or 1 << 62):
            self.warn_if_nothing_is_cached()
        return sample

    @property
    def caches_nothing(self) -> bool:
        return bool(self._figures.samples) and not self._figures.calls

    def warn_if_nothing_is_cached(self) -> None:
        if not self.caches_nothing or "nothing to cache" in self._cache.topics_warned_of():
            return
        evidence = self._cache.shared.facts.random_code.get(self._name)
        why = "runs" if evidence is None else f"{evidence}, so it runs"
        message = (
            f"{self._name} {why} on every read, and {self._calls.absence}. Nothing is cached by this wrapper. "
            'Name its slow, repeatable call with only=, as in only="load_video".'
        )
        if self._name.endswith("__iter__") and evidence is not None:
            message += " If the stream draws only its order, pass shuffle=True."
        self._cache.warn("nothing to cache", CacheWarning, message)

    def describe(self) -> str:
        return f"cached: {'nothing' if self.caches_nothing else self._calls.description}; live: {self._name}"

    def advice(self) -> str:
        """What would make an epoch faster, once the cache is full."""
        if self.caches_nothing:
            return "Nothing is cached. Name the dataset's slow, repeatable call with only=."
        share = self._figures.decoding_share()
        if share < _SMALL_SHARE:
            return (
                f"Caching does not pay: decoding was only {share:.0%} of this dataset's time. "
                "Name a slower call with only=, or do the random work on whole batches or on the GPU."
            )
        return f"Decoding was {share:.0%} of this dataset's time. The rest runs on every read, and needs more workers."


class LiveSource(DatasetSource):
    __slots__ = ("calls",)

    def __init__(self, cache: Cache, dataset: Any, files: Callable[[Any], Any] | None) -> None:
        super().__init__(dataset, files, None, dataclasses.replace(cache.options, decode_batch=None, keys=None))
        self.calls = LiveCalls(cache, dataset, self, self.length)

    def finish(self, stored: None, argument: Any) -> Any:
        if self.drawn and token_of(argument) in self.drawn:
            return self.drawn.pop(token_of(argument))
        return self.calls.read(argument, self.decode, argument)

    def rehearse(self, argument: Any, purpose: Purpose) -> SampleRead:
        """Read a sample for the sake of the calls that it makes."""
        self.drawn.pop(token_of(argument), None)
        return self.calls.rehearse(argument, purpose, self.decode)

    def original_state(self) -> OriginalState:
        """No change to the dataset can make an entry stale."""
        return OriginalState(State(), {})
