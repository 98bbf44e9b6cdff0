"""Turns misses into records, and stores those that may be stored."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from worker_cache._codec.deserialize import Planner, deserialize
from worker_cache._codec.serialize import serialize
from worker_cache._errors import CacheWarning, DamageError, StaleCacheWarning, UncacheableError, UnreadableError
from worker_cache._records import sources as source_lists
from worker_cache._records.disk import record, source_files
from worker_cache._records.disk.budget import Budget, NoRoom
from worker_cache._records.disk.folder import Folder, entry_lock
from worker_cache._records.disk.manifest import FILES
from worker_cache._records.disk.record import Record
from worker_cache._records.fetch import read_copies
from worker_cache._records.location import FAULTS, Location
from worker_cache._records.stores.protocol import Key
from worker_cache._validity.decoder import Decoder, Fresh
from worker_cache._validity.files import listening
from worker_cache._validity.files.noting import Noted
from worker_cache._validity.files.opened import ChangedInUse
from worker_cache._validity.guard import Access, Guard
from worker_cache._validity.source import Source

#: Stands for the sample of a record that this process cannot read.
UNREADABLE: Any = object()
_MOST_FILES_REPEATED = 2


class Entry(NamedTuple):
    #: None for a sample that cannot be cached.
    record: Record | None
    #: As a hit gives it.
    sample: Any
    #: False if another process had stored it meanwhile.
    is_decoded: bool


class Request(NamedTuple):
    source: Source
    #: How the caller wants its samples read.
    plan_for: Planner | None = None
    #: Whether a sample that cannot be cached raises UncacheableError. Otherwise it costs a warning.
    is_strict: bool = False


class Filler:
    def __init__(self, location: Location, guard: Guard, decoder: Decoder) -> None:
        self._location, self._shared, self._guard, self._decoder = location, location.shared, guard, decoder
        self._allow_pickle = location.options.allow_pickle
        self.reset_budget()

    def reset_budget(self) -> None:
        self._budget = Budget(self._location.options.max_size, self._location.options.reserve)

    def may_store(self, access: Access | None) -> bool:
        return access is not None and access.may_write and not self._budget.is_paused()

    def has_room(self, folder: Folder, size: int) -> bool:
        """Whether `max_size` leaves room for so many bytes. It warns if not."""
        try:
            self._budget.require_room(size, folder.store.size)
        except NoRoom as refusal:
            self._location.report_full(str(refusal))
            return False
        return True

    def sample_of(self, found: Record, plan_for: Planner | None = None) -> Any:
        """The sample, or UNREADABLE, as when its class has not been imported."""
        try:
            return deserialize(found.layout, found.body(), allow_pickle=self._allow_pickle, plan_for=plan_for)
        except (UnreadableError, DamageError):
            return UNREADABLE

    def fill(
        self, request: Request, keys: Sequence[Key], arguments: Sequence[Any], *, wait: bool = True
    ) -> list[Entry | None]:
        """An entry for each key. Without `wait`, it is None for a key that another process is decoding."""
        entries: list[Entry | None] = [None] * len(keys)
        if len(keys) > 1 and request.source.batch_size > 1:
            decoded = self.fill_in_batches(request, dict(zip(keys, arguments, strict=True)))
            entries = [decoded.pop(key, None) for key in keys]
        access = self._guard.access(request.source)
        # Put off what another process is decoding, and never wait while holding a lock.
        for waits in (False, True) if wait else (False,):
            for place, entry in enumerate(entries):
                if entry is None:
                    entries[place], access = self._fill_one(request, access, keys[place], arguments[place], waits)
        return entries

    def fill_in_batches(self, request: Request, arguments: dict[Key, Any]) -> dict[Key, Entry]:
        """Decode in batches what is missing and nobody else is decoding. The other keys are left out."""
        source, keys = request.source, list(arguments)
        entries: dict[Key, Entry] = {}
        for start in range(0, len(keys), source.batch_size):
            if self._shared.facts.are_batches_refused:
                break
            with contextlib.ExitStack() as held:
                access = self._guard.access(source)
                claimed = self._claim(access, keys[start : start + source.batch_size], held)
                stamps = [source.stamp(arguments[key]) for key in claimed]
                batch = self._decoder.misses(source, [arguments[key] for key in claimed]) if claimed else []
                for key, stamp, fresh in zip(claimed, stamps, batch, strict=False):
                    belongs = access is not None and self.may_store(access) and fresh.belongs_to(access.state)
                    storing = access if belongs else None
                    entries[key] = self._keep(request, storing, key, arguments[key], fresh, stamp, len(claimed) > 1)
                    if access is not None and not access.may_read:
                        access = self._guard.access(source)
        return entries

    def _claim(self, access: Access | None, keys: list[Key], held: contextlib.ExitStack) -> list[Key]:
        """Those of the keys whose lock could be had at once, and that are still missing then."""
        if access is None:
            return keys
        locks = None if self._budget.is_paused() else access.folder.locks
        keys = [key for key in keys if locks is None or held.enter_context(locks.holding(entry_lock(key), 0))]
        # A damaged or outdated entry is filled singly, which reports it.
        return [key for key, found in zip(keys, self._copies(access.folder, keys), strict=True) if found is None]

    def _copies(self, folder: Folder, keys: list[Key]) -> list[Record | DamageError | None]:
        try:
            return read_copies(folder, keys)
        except FAULTS as error:
            self._location.report(error)
            return [None] * len(keys)

    def _fill_one(
        self, request: Request, access: Access | None, key: Key, argument: Any, wait: bool
    ) -> tuple[Entry | None, Access | None]:
        """The entry, or None if it is busy, and the access to go on with."""
        source = request.source
        locks = None if access is None or self._budget.is_paused() else access.folder.locks
        patience = self._decoder.patience() if wait else 0
        with contextlib.nullcontext(True) if locks is None else locks.holding(entry_lock(key), patience) as held:
            # After waiting in vain, go ahead without the lock: the process that holds it has stalled.
            if not held and not wait:
                return None, access
            if access is not None and not (access.may_read and access.folder.store.alive()):
                access = self._guard.access(source)
            found = None if access is None or not access.may_read else self._stored(source, access, key, argument)
            if found is not None and access is not None and not access.is_settled:
                found = found if self._guard.approves(source, access, [key], [argument], [found]) else None
                access = self._guard.access(source)
            if found is not None and (sample := self.sample_of(found, request.plan_for)) is not UNREADABLE:
                listening.pass_on(self._location.sources, found.sources)
                return Entry(found, sample, is_decoded=False), access
            return self._decode(request, access, key, argument, found), access

    def _stored(self, source: Source, access: Access, key: Key, argument: Any) -> Record | None:
        """A second look, under the entry's lock. Only this reports damage, which a slot being written looks like."""
        (found,) = self._copies(access.folder, [key])
        if isinstance(found, DamageError):
            self._location.report_damage(f"{found} ({source.describe(argument)})")
            return None
        if found is None or (source.is_current(argument, found) and self._location.sources.are_current(found.sources)):
            return found
        if self._location.manifest.kind != FILES:
            is_new = not found.stamp and not source.is_current(argument, found)
            what = "was not tracked when it was stored" if is_new else "has changed"
            message = f"A source file of {source.describe(argument)} {what}. Such samples are decoded again."
            self._shared.warn("source", StaleCacheWarning, message)
        return None

    def _decode(
        self, request: Request, access: Access | None, key: Key, argument: Any, unreadable: Record | None
    ) -> Entry:
        source = request.source
        stamp = source.stamp(argument)  # before decoding, so that a change meanwhile is seen later
        access = access if self.may_store(access) else None
        fresh, belongs = self._decoder.miss(source, argument, None if access is None else access.state)
        # Decoding may have imported the class that was missing, and then the stored entry is good after all.
        is_needed = unreadable is None or self.sample_of(unreadable) is UNREADABLE
        return self._keep(request, access if belongs and is_needed else None, key, argument, fresh, stamp)

    def _keep(
        self,
        request: Request,
        storing: Access | None,
        key: Key,
        argument: Any,
        fresh: Fresh,
        stamp: int,
        is_of_a_batch: bool = False,
    ) -> Entry:
        """Make a fresh sample's record, and store that under the access `storing`, if there is one."""
        source, location, sample = request.source, self._location, fresh.sample
        if location.options.lacks_write_permission:
            message = f"Samples that the cache at {location.path} lacks are not stored: {location.why_read_only()}"
            self._shared.warn("another's", CacheWarning, message)
        sources = b""
        if storing is not None:
            try:
                sources = self._sources_of(fresh.files.sources(), storing.folder, is_of_a_batch)
            except ChangedInUse as change:
                self._shared.warn("changed in use", StaleCacheWarning, change.message(source.name))
                storing = None
        writer, label = None if storing is None else storing.writer, source.label(key, argument)
        try:
            raw, entry = self.pack(
                key, sample, writer, stamp=stamp, label=label, sources=sources, plan_for=request.plan_for
            )
        except UncacheableError as error:
            message = f"{source.describe(argument)}: {error}"
            if request.is_strict:
                raise UncacheableError(message) from None
            self._shared.warn("uncacheable", CacheWarning, f"{message} Until then, such samples are not cached.")
            return Entry(None, sample, is_decoded=True)
        except MemoryError as error:
            location.report(error)
            return Entry(None, sample, is_decoded=True)
        if storing is not None:
            self._store(source, storing, key, raw)
        return entry

    def _sources_of(self, noted: Noted, folder: Folder, is_of_a_batch: bool) -> bytes:
        """Many files that entries have in common are stored once. Those of a batch count for each of its samples."""
        own, common = ([], noted.own + noted.common) if is_of_a_batch else noted
        if len(common) <= _MOST_FILES_REPEATED:
            return source_files.pack(own + common)
        packed = source_files.pack(common)
        reference = source_lists.reference_to(packed)
        if not isinstance(self._copies(folder, [reference.path])[0], Record):
            raw, _ = record.pack(
                reference.path, b"", [], seed=folder.seed, stamp=0, writer=0, label=b"", method=None, sources=packed
            )
            self.write(folder, reference.path, raw)
        return source_files.pack([*own, reference])

    def pack(
        self,
        key: Key,
        sample: Any,
        writer: int | None,
        *,
        stamp: int = 0,
        label: bytes = b"",
        sources: bytes = b"",
        plan_for: Planner | None = None,
    ) -> tuple[bytearray, Entry]:
        """The bytes to store, and the entry. With no `writer` they are not for storing. Raises UncacheableError."""
        layout, chunks = serialize(sample, allow_pickle=self._allow_pickle)
        seed = None if writer is None else self._location.manifest.seed
        method = None if writer is None else self._location.options.compression
        raw, body = record.pack(
            key, layout, chunks, seed=seed, stamp=stamp, writer=writer or 0, label=label, method=method, sources=sources
        )
        try:
            # A miss goes through the codec too, so that it cannot differ from a hit.
            sample = deserialize(layout, body, allow_pickle=self._allow_pickle, plan_for=plan_for)
        except (UnreadableError, DamageError) as error:
            raise UncacheableError(f"cannot cache the sample, because it does not come back: {error}") from error
        return raw, Entry(Record(layout, body, len(body), 0, stamp, writer or 0, label), sample, is_decoded=True)

    def _store(self, source: Source, access: Access, key: Key, raw: bytearray) -> None:
        for _ in range(3):
            if access.may_read and access.folder.store.alive():
                self.write(access.folder, key, raw)
                return
            try:
                first_write = functools.partial(self.write, access.folder, key, raw)
                if access.folder.store.alive() and self._guard.write_first_entry(access, first_write):
                    return
            except FAULTS as error:
                self._location.report(error)
            renewed = self._guard.access(source)
            if renewed is None or not renewed.may_write or renewed.state.changes != access.state.changes:
                return
            access = renewed

    def write(self, folder: Folder, key: Key, raw: bytearray, used: Callable[[], int] | None = None) -> bool:
        """Store a record if there is room. `used` says what counts against `max_size`. A failure is a warning."""
        store = folder.store
        try:
            self._budget.spend(folder, len(raw), used or store.size, lambda: store.write(key, raw))
        except NoRoom as refusal:
            self._location.report_full(str(refusal))
        except FAULTS as error:
            self._location.report(error)
        else:
            return True
        return False
