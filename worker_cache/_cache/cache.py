"""Get or decode: the one path by which a sample enters or leaves a store."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker_cache._cache import record
from worker_cache._cache.budget import Budget, NoRoom
from worker_cache._cache.decoder import Decoder
from worker_cache._cache.folder import Folder, entry_lock, size_of
from worker_cache._cache.record import Record
from worker_cache._cache.site import Site
from worker_cache._cache.source import Source
from worker_cache._cache.spot_check import Candidate
from worker_cache._cache.trust import Access, Trust, Verdict
from worker_cache._codec.decode import decode
from worker_cache._codec.encode import encode
from worker_cache._errors import CacheWarning, DamageError, StaleCacheWarning, UncacheableError, UnreadableError
from worker_cache._store.protocol import Key

_ABSENT: Any = object()
#: What a store can raise. None of it may end a training run.
FAULTS = (OSError, DamageError, MemoryError)


def pack_sample(
    site: Site, key: Key, sample: Any, *, stamp: int = 0, writer: int = 0, label: bytes = b"", compress: bool = True
) -> tuple[bytearray, Any]:
    """A sample's record, and the sample as a hit would give it. Raises UncacheableError."""
    options = site.options
    layout, chunks = encode(sample, allow_pickle=options.allow_pickle)
    method = options.compression if compress else None
    seed = site.manifest.seed
    raw, body = record.pack(key, layout, chunks, seed=seed, stamp=stamp, writer=writer, label=label, method=method)
    try:
        return raw, decode(layout, body, allow_pickle=options.allow_pickle)
    except (UnreadableError, DamageError) as error:
        raise UncacheableError(f"cannot cache the sample, because it does not come back: {error}") from error


class Cache:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.decoder = Decoder(site)
        self.trust = Trust(site, self.decoder)
        self.budget = Budget(site.options)
        self._allow_pickle = site.options.allow_pickle

    def read(self, source: Source, keys: Sequence[Key], arguments: Sequence[Any]) -> list[Any]:
        access, records = self._look_up(source, keys, arguments)
        samples = [_ABSENT if found is None else self._sample(found) for found in records]
        missing = [place for place, sample in enumerate(samples) if sample is _ABSENT]
        misses = 0
        # Put off what another process is decoding, and never wait while holding a lock.
        for wait in (False, True) if missing else ():
            for place in missing:
                if samples[place] is _ABSENT:
                    samples[place], decoded, access = self._obtain(source, access, keys[place], arguments[place], wait)
                    misses += decoded
        self.site.run.count(len(keys) - misses, misses)
        return samples

    def fill(self, source: Source, key: Key, argument: Any, *, wait: bool) -> bool:
        """Store one entry if it is missing. False if another process is at it. Raises UncacheableError."""
        access = self.trust.access(source)
        return self._obtain(source, access, key, argument, wait, strict=True)[0] is not _ABSENT

    def _look_up(
        self, source: Source, keys: Sequence[Key], arguments: Sequence[Any]
    ) -> tuple[Access | None, list[Record | None]]:
        access = self.trust.access(source)
        if access is None or access.verdict == Verdict.UNKNOWN:
            return access, [None] * len(keys)
        records = self.records(source, access.folder, keys, arguments)
        if access.verdict == Verdict.OPEN:
            rows = zip(keys, arguments, records, strict=True)
            foreign = [
                Candidate(key, each, found) for key, each, found in rows if found and found.writer != access.writer
            ]
            if foreign and not self.trust.approves(source, access, foreign):
                return self.trust.access(source), [None] * len(keys)
        return access, records

    def records(
        self, source: Source, folder: Folder, keys: Sequence[Key], arguments: Sequence[Any], *, report: bool = False
    ) -> list[Record | None]:
        """The records that are whole and up to date.

        A slot read while it is written looks like damage, so only a second look, under the entry's lock, reports it.
        """
        records: list[Record | None] = [None] * len(keys)
        try:
            raws = folder.store.read(keys)
        except FAULTS as error:
            self.site.report(error)
            return records
        parse, seed, untracked = record.parse, folder.seed, source.files is None
        for place, raw in enumerate(raws):
            if raw is None:
                continue
            try:
                found = parse(raw, keys[place], seed)
            except DamageError as error:
                if report:
                    self.site.report_damage(f"{error} ({source.describe(arguments[place])})")
                continue
            if untracked or found.stamp == source.stamp(arguments[place]):
                records[place] = found
            elif report:
                what = "has changed" if found.stamp else "was not tracked when it was stored"
                message = (
                    f"A source file of {source.describe(arguments[place])} {what}. Such samples are decoded again."
                )
                self.site.run.warn("source", StaleCacheWarning, message)
        return records

    def _sample(self, found: Record) -> Any:
        try:
            return decode(found.layout, found.body() if found.method else found.stored, allow_pickle=self._allow_pickle)
        except (UnreadableError, DamageError):
            return _ABSENT

    def _obtain(
        self, source: Source, access: Access | None, key: Key, argument: Any, wait: bool, strict: bool = False
    ) -> tuple[Any, bool, Access | None]:
        """The sample, or _ABSENT if it is busy; whether it was decoded; and the access to go on with."""
        locks, number = None if access is None or self.budget.resting() else access.folder.locks, entry_lock(key)
        if locks is not None and not (
            locks.acquire(number, self.decoder.patience()) if wait else locks.try_acquire(number)
        ):
            if not wait:
                return _ABSENT, False, access
            locks = None  # its decoder has stalled
        try:
            if access is not None and (access.verdict == Verdict.UNKNOWN or not access.folder.store.alive()):
                access = self.trust.access(source)
            found = None
            if access is not None and access.verdict != Verdict.UNKNOWN:
                found = self.records(source, access.folder, [key], [argument], report=True)[0]
            if found is not None and access is not None:
                unchecked = access.verdict == Verdict.OPEN and found.writer != access.writer
                if unchecked and not self.trust.approves(source, access, [Candidate(key, argument, found)]):
                    access, found = self.trust.access(source), None
                elif (sample := self._sample(found)) is not _ABSENT:
                    return sample, False, self.trust.access(source) if unchecked else access
            return self._decode(source, access, key, argument, found, strict), True, access
        finally:
            if locks is not None:
                locks.release(number)

    def _decode(
        self, source: Source, access: Access | None, key: Key, argument: Any, unreadable: Record | None, strict: bool
    ) -> Any:
        stamp = source.stamp(argument)  # before decoding, so that a change meanwhile is seen later
        storing = access is not None and access.may_write and not self.budget.resting()
        sample = self.decoder.miss(source, argument) if storing else self.decoder.call(source, argument)
        try:
            # A miss goes through the codec too, so that it cannot differ from a hit.
            writer, label = access.writer if access else 0, source.label(key, argument)
            raw, sample = pack_sample(self.site, key, sample, stamp=stamp, writer=writer, label=label, compress=storing)
        except UncacheableError as error:
            message = f"{source.describe(argument)}: {error}"
            if strict:
                raise UncacheableError(message) from None
            self.site.run.warn("uncacheable", CacheWarning, f"{message} Until then, such samples are not cached.")
            return sample
        except MemoryError as error:
            self.site.report(error)
            return sample
        # Decoding may have imported the class that was missing, and then the stored entry is good after all.
        if access is not None and storing and (unreadable is None or self._sample(unreadable) is _ABSENT):
            self._store(source, access, key, raw)
        return sample

    def _store(self, source: Source, access: Access, key: Key, raw: bytearray) -> None:
        for _ in range(3):
            if access.verdict != Verdict.UNKNOWN and access.folder.store.alive():
                self.write(access.folder, key, raw)
                return
            try:
                first_write = functools.partial(self.write, access.folder, key, raw)
                if access.folder.store.alive() and self.trust.found(access, first_write):
                    return
            except FAULTS as error:
                self.site.report(error)
            renewed = self.trust.access(source)
            if renewed is None or not renewed.may_write or renewed.state.read != access.state.read:
                return
            access = renewed

    def write(self, folder: Folder, key: Key, raw: bytearray, used: Callable[[], int] | None = None) -> bool:
        """Store a record if there is room. `used` says what counts against `max_size`. A failure is a warning."""
        store = folder.store
        try:
            self.budget.spend(folder, len(raw), used or store.size, lambda: store.write(key, raw))
        except NoRoom as refusal:
            self.site.report_full(str(refusal))
        except FAULTS as error:
            self.site.report(error)
        else:
            return True
        return False

    def contents(self) -> tuple[NDArray[np.int64], list[bytes], int]:
        """The stored dense and named keys, and the size on disk."""
        folder = self.site.folder()
        try:
            if folder is not None:
                keys = folder.store.dense_keys(), folder.store.named_keys()
                self.site.note_vetted(folder)
                return *keys, size_of(folder.path)
        except FAULTS as error:
            self.site.report(error)
        return np.empty(0, np.int64), [], 0

    def clear(self) -> None:
        self.site.clear()
        self.budget = Budget(self.site.options)

    def close(self) -> None:
        self.trust.forget()
        self.site.close()
        self.site.run.deliver()
