"""Get or decode: the one path by which a sample enters or leaves a store."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker_cache._batching.gather import split_into_samples
from worker_cache._batching.windows import Windows
from worker_cache._codec.deserialize import Planner, deserialize
from worker_cache._codec.serialize import serialize
from worker_cache._errors import CacheWarning, DamageError, StaleCacheWarning, UncacheableError, UnreadableError
from worker_cache._records.disk import record
from worker_cache._records.disk.budget import Budget, NoRoom
from worker_cache._records.disk.folder import Folder, entry_lock, size_of
from worker_cache._records.disk.record import Record
from worker_cache._records.fetch import Builder, Fetched, Keys, Outdated, as_list, fetcher_of
from worker_cache._records.location import FAULTS, Location
from worker_cache._records.stores.protocol import Key
from worker_cache._validity.decoder import Decoder
from worker_cache._validity.guard import Access, Guard
from worker_cache._validity.policy import Verdict
from worker_cache._validity.source import Source
from worker_cache._validity.spot_check import Candidate

_ABSENT: Any = object()
#: Making samples a field at a time pays for at least this many, of less than this size.
_FEWEST_TOGETHER, _LARGEST_TOGETHER = 16, 16 << 10


class Contents(NamedTuple):
    dense: NDArray[np.int64]
    named: list[bytes]
    #: Bytes on disk.
    size: int

    @property
    def entries(self) -> int:
        return len(self.dense) + len(self.named)


def pack_sample(
    location: Location,
    key: Key,
    sample: Any,
    *,
    stamp: int = 0,
    writer: int = 0,
    label: bytes = b"",
    compress: bool = True,
) -> tuple[bytearray, Any]:
    """A sample's record, and the sample as a hit would give it. Raises UncacheableError."""
    options = location.options
    layout, chunks = serialize(sample, allow_pickle=options.allow_pickle)
    method = options.compression if compress else None
    seed = location.manifest.seed
    raw, body = record.pack(key, layout, chunks, seed=seed, stamp=stamp, writer=writer, label=label, method=method)
    try:
        return raw, deserialize(layout, body, allow_pickle=options.allow_pickle)
    except (UnreadableError, DamageError) as error:
        raise UncacheableError(f"cannot cache the sample, because it does not come back: {error}") from error


class Cache:
    # As for `Source`, this keeps code that walks a dataset's attributes out.
    __slots__ = ("_allow_pickle", "_records_are_small", "budget", "decoder", "guard", "location", "shared")

    def __init__(self, location: Location) -> None:
        self.location, self.shared = location, location.shared
        self.decoder = Decoder(location)
        self.guard = Guard(location, self.decoder)
        self.budget = Budget(location.options.max_size, location.options.reserve)
        self._allow_pickle = location.options.allow_pickle
        self._records_are_small = False

    def read(
        self,
        source: Source,
        keys: Sequence[Key],
        arguments: Sequence[Any],
        *,
        together: bool = False,
        plan_for: Planner | None = None,
        windows: Windows | None = None,
    ) -> list[Any]:
        """A sample for each key. With `together`, small ones may share one allocation, though they never overlap.

        `plan_for` is a cheaper way to read a hit, for a caller that takes either form.
        With `windows`, large hits are lent.
        """
        access, fetched = self._look_up(source, keys, arguments, together, windows)
        samples: list[Any] | None = fetched.built
        if samples is not None:
            self.shared.count(len(keys), 0)
            return samples
        samples = [_ABSENT if found is None else self._sample(found, plan_for) for found in fetched.records]
        missing = [place for place, sample in enumerate(samples) if sample is _ABSENT]
        misses = 0
        if len(missing) > 1 and source.batch_size > 1:
            decoded_together = self.decode_together(source, {keys[place]: arguments[place] for place in missing})
            for place in missing:
                samples[place] = decoded_together.pop(keys[place], _ABSENT)
                misses += samples[place] is not _ABSENT
            access = self.guard.access(source)
        # Put off what another process is decoding, and never wait while holding a lock.
        for wait in (False, True) if missing else ():
            for place in missing:
                if samples[place] is _ABSENT:
                    samples[place], decoded, access = self._obtain(source, access, keys[place], arguments[place], wait)
                    misses += decoded
        self.shared.count(len(keys) - misses, misses)
        return samples

    def fill(self, source: Source, key: Key, argument: Any, *, wait: bool) -> bool:
        """Store one entry if it is missing. False if another process is at it. Raises UncacheableError."""
        access = self.guard.access(source)
        return self._obtain(source, access, key, argument, wait, strict=True)[0] is not _ABSENT

    def decode_together(self, source: Source, arguments: dict[Key, Any], *, strict: bool = False) -> dict[Key, Any]:
        """Decode and store in batches what is missing and nobody else is at. The caller reads the others singly."""
        samples: dict[Key, Any] = {}
        keys = list(arguments)
        for start in range(0, len(keys), source.batch_size):
            if self.shared.facts.batches_agree is False:
                break
            with contextlib.ExitStack() as held:
                access = self.guard.access(source)
                claimed = self._claim(source, access, keys[start : start + source.batch_size], arguments, held)
                stamps = [source.stamp(arguments[key]) for key in claimed]
                batch = self.decoder.misses(source, [arguments[key] for key in claimed]) if claimed else []
                for key, stamp, fresh in zip(claimed, stamps, batch, strict=False):
                    storing = self._may_store(access) and access is not None and fresh.belongs_to(access.state)
                    samples[key] = self._keep(
                        source, access, key, arguments[key], fresh.sample, stamp, storing, None, strict
                    )
                    if access is not None and access.verdict == Verdict.UNKNOWN:
                        access = self.guard.access(source)
        return samples

    def _claim(
        self,
        source: Source,
        access: Access | None,
        keys: list[Key],
        arguments: dict[Key, Any],
        held: contextlib.ExitStack,
    ) -> list[Key]:
        """Those of the keys whose lock could be had at once, and that are still missing then."""
        if access is None:
            return keys
        locks = None if self.budget.is_paused() else access.folder.locks
        keys = [key for key in keys if locks is None or held.enter_context(locks.holding(entry_lock(key), 0))]
        found = self.fetch(source, access.folder, keys, [arguments[key] for key in keys])
        # A damaged or outdated entry is read singly, which reports it.
        return [key for place, key in enumerate(keys) if found.records[place] is None and place not in found.problems]

    def _may_store(self, access: Access | None) -> bool:
        return access is not None and access.may_write and not self.budget.is_paused()

    def _look_up(
        self, source: Source, keys: Sequence[Key], arguments: Sequence[Any], together: bool, windows: Windows | None
    ) -> tuple[Access | None, Fetched]:
        access = self.guard.access(source, keys)
        if access is None or access.verdict == Verdict.UNKNOWN:
            return access, _nothing(keys)
        if together and access.verdict == Verdict.SETTLED and self._suit_reading_together(keys):
            return access, self.fetch(
                source, access.folder, np.array(keys, np.int64), arguments, Builder(split_into_samples)
            )
        fetched = self.fetch(source, access.folder, keys, arguments, windows=windows)
        if together and fetched.records and (first := fetched.records[0]) is not None:
            self._records_are_small = first.size < _LARGEST_TOGETHER
        if access.verdict == Verdict.OPEN:
            rows = zip(keys, arguments, fetched.records, strict=True)
            foreign = [
                Candidate(key, each, found) for key, each, found in rows if found and found.writer != access.writer
            ]
            if foreign and not self.guard.approves(source, access, foreign):
                return self.guard.access(source), _nothing(keys)
        return access, fetched

    def _suit_reading_together(self, keys: Sequence[Key]) -> bool:
        return self._records_are_small and len(keys) >= _FEWEST_TOGETHER and set(map(type, keys)) == {int}

    def fetch(
        self,
        source: Source,
        folder: Folder,
        keys: Keys,
        arguments: Any,
        build: Builder | None = None,
        windows: Windows | None = None,
    ) -> Fetched:
        """The records that are whole and up to date. A store that fails costs a warning, and gives none."""
        stamps = None if source.files is None else list(map(source.stamp, as_list(arguments)))
        try:
            if windows is not None:
                return fetcher_of(folder).fetch_lending(as_list(keys), stamps, windows)
            return fetcher_of(folder).fetch(keys, stamps, build)
        except FAULTS as error:
            self.location.report(error)
            return _nothing(keys)

    def _fetch_again(self, source: Source, folder: Folder, key: Key, argument: Any) -> Record | None:
        """A second look, under the entry's lock. Only this reports damage, which a slot being written looks like."""
        fetched = self.fetch(source, folder, [key], [argument])
        problem = fetched.problems.get(0)
        if isinstance(problem, Outdated):
            what = "has changed" if problem.was_tracked else "was not tracked when it was stored"
            message = f"A source file of {source.describe(argument)} {what}. Such samples are decoded again."
            self.shared.warn("source", StaleCacheWarning, message)
        elif problem is not None:
            self.location.report_damage(f"{problem} ({source.describe(argument)})")
        return fetched.records[0]

    def _sample(self, found: Record, plan_for: Planner | None = None) -> Any:
        try:
            body = found.body() if found.method else found.stored
            return deserialize(found.layout, body, allow_pickle=self._allow_pickle, plan_for=plan_for)
        except (UnreadableError, DamageError):
            return _ABSENT

    def _obtain(
        self, source: Source, access: Access | None, key: Key, argument: Any, wait: bool, strict: bool = False
    ) -> tuple[Any, bool, Access | None]:
        """The sample, or _ABSENT if it is busy; whether it was decoded; and the access to go on with."""
        locks = None if access is None or self.budget.is_paused() else access.folder.locks
        patience = self.decoder.patience() if wait else 0
        with contextlib.nullcontext(True) if locks is None else locks.holding(entry_lock(key), patience) as held:
            # After waiting in vain, go ahead without the lock: the process that holds it has stalled.
            if not held and not wait:
                return _ABSENT, False, access
            if access is not None and (access.verdict == Verdict.UNKNOWN or not access.folder.store.alive()):
                access = self.guard.access(source)
            found = None
            if access is not None and access.verdict != Verdict.UNKNOWN:
                found = self._fetch_again(source, access.folder, key, argument)
            if found is not None and access is not None:
                unchecked = access.verdict == Verdict.OPEN and found.writer != access.writer
                if unchecked and not self.guard.approves(source, access, [Candidate(key, argument, found)]):
                    access, found = self.guard.access(source), None
                elif (sample := self._sample(found)) is not _ABSENT:
                    return sample, False, self.guard.access(source) if unchecked else access
            return self._decode(source, access, key, argument, found, strict), True, access

    def _decode(
        self, source: Source, access: Access | None, key: Key, argument: Any, unreadable: Record | None, strict: bool
    ) -> Any:
        stamp = source.stamp(argument)  # before decoding, so that a change meanwhile is seen later
        storing = self._may_store(access)
        if self.location.options.lacks_write_permission:
            message = (
                f"Samples that the cache at {self.location.path} lacks are not stored: {self.location.why_read_only()}"
            )
            self.shared.warn("another's", CacheWarning, message)
        if access is not None and storing:
            sample, storing = self.decoder.miss(source, argument, access.state)
        else:
            sample = self.decoder.call(source, argument)
        return self._keep(source, access, key, argument, sample, stamp, storing, unreadable, strict)

    def _keep(
        self,
        source: Source,
        access: Access | None,
        key: Key,
        argument: Any,
        sample: Any,
        stamp: int,
        storing: bool,
        unreadable: Record | None,
        strict: bool,
    ) -> Any:
        """Store a fresh sample if that is allowed, and return it as a hit would give it."""
        try:
            # A miss goes through the codec too, so that it cannot differ from a hit.
            writer, label = access.writer if access else 0, source.label(key, argument)
            raw, sample = pack_sample(
                self.location, key, sample, stamp=stamp, writer=writer, label=label, compress=storing
            )
        except UncacheableError as error:
            message = f"{source.describe(argument)}: {error}"
            if strict:
                raise UncacheableError(message) from None
            self.shared.warn("uncacheable", CacheWarning, f"{message} Until then, such samples are not cached.")
            return sample
        except MemoryError as error:
            self.location.report(error)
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
                if access.folder.store.alive() and self.guard.write_first_entry(access, first_write):
                    return
            except FAULTS as error:
                self.location.report(error)
            renewed = self.guard.access(source)
            if renewed is None or not renewed.may_write or renewed.state.changes != access.state.changes:
                return
            access = renewed

    def write(self, folder: Folder, key: Key, raw: bytearray, used: Callable[[], int] | None = None) -> bool:
        """Store a record if there is room. `used` says what counts against `max_size`. A failure is a warning."""
        store = folder.store
        try:
            self.budget.spend(folder, len(raw), used or store.size, lambda: store.write(key, raw))
        except NoRoom as refusal:
            self.location.report_full(str(refusal))
        except FAULTS as error:
            self.location.report(error)
        else:
            return True
        return False

    def contents(self) -> Contents:
        folder = self.location.folder()
        try:
            if folder is not None:
                keys = folder.store.dense_keys(), folder.store.named_keys()
                self.location.note_structure_checked(folder)
                return Contents(*keys, size_of(folder.path))
        except FAULTS as error:
            self.location.report(error)
        return Contents(np.empty(0, np.int64), [], 0)

    def clear(self) -> None:
        self.location.clear()
        self.budget = Budget(self.location.options.max_size, self.location.options.reserve)

    def close(self) -> None:
        self.location.close()
        self.shared.deliver_warnings()


def _nothing(keys: Keys) -> Fetched:
    return Fetched(None, [None] * len(keys), {})
