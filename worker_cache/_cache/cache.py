"""One cache, as the wrappers and the loader see it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker_cache._cache.filling import Filler, Request
from worker_cache._errors import CacheError
from worker_cache._records import sources
from worker_cache._records.disk.folder import size_of
from worker_cache._records.disk.manifest import FILES, Manifest
from worker_cache._records.fetch import Records
from worker_cache._records.location import FAULTS, Location
from worker_cache._records.options import Options
from worker_cache._records.shared_state import SharedState
from worker_cache._records.stores import lmdb_store
from worker_cache._records.stores.protocol import NAMED_KEYS, Key
from worker_cache._system import processes
from worker_cache._validity.decoder import Decoder
from worker_cache._validity.guard import Guard
from worker_cache._validity.source import Source

_INDEX_SLOT_SIZE = 16


class Contents(NamedTuple):
    dense: NDArray[np.int64]
    named: NDArray[np.void]
    #: Bytes on disk.
    size: int

    @property
    def entries(self) -> int:
        return len(self.dense) + len(self.named)


class Cache:
    """The wrappers and the loader use only its methods. Its parts are for the layers between them and it."""

    # As for `Source`, this keeps code that walks a dataset's attributes out.
    __slots__ = ("decoder", "filler", "guard", "location", "records", "shared")

    def __init__(self, location: Location) -> None:
        self.location, self.shared = location, location.shared
        self.decoder = Decoder(location)
        self.guard = Guard(location, self.decoder)
        self.filler = Filler(location, self.guard, self.decoder)
        self.records = Records([location])

    @classmethod
    def open(
        cls, options: Options, manifest: Manifest, code: object, shared: SharedState, root: Path | None = None
    ) -> Cache:
        """Open it for the first time in a run. `code` is the dataset's class, or the function."""
        location = Location(options, manifest, shared, root)
        location.establish(code)
        return cls(location)

    def replaced_by(self, manifest: Manifest, code: object) -> Cache:
        """The cache of another identity, for the rest of this run. This one is removed if it is empty."""
        cache = Cache.open(self.options, manifest, code, self.shared, self.location.root)
        with self.shared.editing() as facts:
            facts.abandoned.add(self.location.manifest.identity)
        self.location.remove_if_empty()
        self.location.let_go()
        self.records.unmap()
        return cache

    def copy(self) -> Cache:
        """The same cache and run, to be closed separately."""
        return Cache(self.location.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.location,)

    @property
    def options(self) -> Options:
        return self.location.options

    @property
    def name(self) -> str:
        return self.location.manifest.name

    @property
    def holds_calls(self) -> bool:
        """Whether it is that of a dataset which runs live."""
        return bool(self.options.only) or self.location.manifest.kind == FILES

    @property
    def is_closed(self) -> bool:
        return self.location.closed

    @property
    def path(self) -> Path:
        """The folder of the dataset as it was last seen."""
        return self.location.path

    def follow(self, source: Source) -> None:
        """Point `path`, `contents` and `clear` at the folder of the dataset as it is now."""
        self.location.changes = 0 if self.holds_calls else source.watch.state().changes

    def has_other_variants(self) -> bool:
        """Whether only a spot check can tell which of several folders is the dataset's."""
        return self.location.has_other_variants()

    def warn(self, topic: str, category: type[Warning], message: str) -> None:
        """Warn about each topic once in the run."""
        self.shared.warn(topic, category, message)

    def topics_warned_of(self) -> set[str]:
        return self.shared.facts.warned

    def deliver_warnings(self) -> None:
        self.shared.deliver_warnings()

    def is_random(self, source: Source) -> bool:
        """Whether any process of the run has seen this code draw, where the user has not asked to keep the draws."""
        return self.decoder.must_not_cache(source) and not self.is_closed

    def counts(self) -> tuple[int, int]:
        """The hits and misses of this run."""
        return self.shared.counts()

    def settle(self, source: Source) -> bool:
        """Make all the checks that are due, and say whether the cache may be used. This decodes."""
        return self.guard.access(source, settle=True) is not None

    def is_in_use(self, source: Source) -> bool:
        """Whether nothing is known against using it."""
        return self.guard.access(source, may_decode=False) is not None

    def settled_generation(self, source: Source) -> Hashable:
        """The generation of the folder that may be read with no further check, or None. This does not decode."""
        access = self.guard.access(source, may_decode=False)
        return access.folder.generation if access is not None and access.is_settled else None

    def generation(self) -> Hashable:
        """Stands for the files that the cache has now, whether or not they may be read. A clear changes it."""
        folder = self.location.folder()
        return None if folder is None else folder.generation

    def begin_epoch(self, source: Source) -> None:
        """Make the checks for changes that are too slow for every batch, and those that workers leave out."""
        source.watch.begin_epoch()
        if self.shared.facts.is_checked_in_main_process and not processes.is_helper():
            self.settle(source)

    def keep_checks_in_this_process(self) -> None:
        """From now on, workers leave out the spot checks that are not needed to open the cache."""
        with self.shared.editing() as facts:
            facts.is_checked_in_main_process = True

    def may_store(self, source: Source) -> bool:
        return self.filler.may_store(self.guard.access(source))

    def make_room_for(self, source: Source, size: int) -> bool:
        """Whether an entry of at least this size may be stored. This makes a folder that waits for its first one."""
        if self.location.opened is None and self.location.folder() is None and not self.options.read_only:
            self.location.create(self.location.variant())
        access = self.guard.access(source)
        return access is not None and self.filler.may_store(access) and self.filler.has_room(access.folder, size)

    def remove_if_unused(self) -> None:
        """Undo `make_room_for`, if no entry has come."""
        folder = self.location.opened
        if folder is not None and folder.is_new and folder.manifest.kind == FILES:
            folder.is_new = False
            self.location.remove_if_empty()

    def require_open(self) -> None:
        if self.is_closed:
            self.location.folder()  # this raises

    def note_warmed(self, *, is_whole: bool) -> None:
        """Say whether `warm` has stored all that a live dataset needs."""
        generation = self.generation() if is_whole else None
        with self.shared.editing() as facts:
            facts.warmed_whole = generation

    def is_warmed_whole(self) -> bool:
        generation = self.generation()
        return generation is not None and generation == self.shared.facts.warmed_whole

    def require_writable(self, verb: str) -> None:
        if self.options.read_only:
            raise CacheError(f"cannot {verb} {self.path}: {self.location.why_read_only()}")

    def store(self, source: Source, key: Key, argument: Any, *, wait: bool) -> bool:
        """Store one entry if it is missing. False if another process is decoding it. Raises UncacheableError."""
        return self.filler.fill(Request(source, is_strict=True), [key], [argument], wait=wait)[0] is not None

    def store_in_batches(self, source: Source, arguments: dict[Key, Any]) -> set[Key]:
        """The same for many, through `decode_many`. Returns the keys that were decoded."""
        return set(self.filler.fill_in_batches(Request(source, is_strict=True), arguments))

    def size_if_stored(self, source: Source, key: Key, argument: Any) -> float:
        """Decode a sample, and return the bytes that it would take. Raises UncacheableError and GoesLive."""
        return self.size_of_entry(key, self.decoder.miss(source, argument, None)[0].sample)

    def size_of_entry(self, key: Key, sample: Any) -> float:
        size = len(self.filler.pack(key, sample, writer=0)[0])
        return lmdb_store.footprint(size) if self.options.backend == "lmdb" else size + _INDEX_SLOT_SIZE

    def has_entries_for(self, keys: Sequence[Key]) -> bool:
        folder = self.location.folder()
        with contextlib.suppress(*FAULTS):  # reading them reports it
            return folder is not None and None not in folder.store.locate(keys)
        return False

    def compare_files_anew(self) -> None:
        self.location.sources.compared.forget_all()

    def have_records_checked_again(self) -> None:
        """A run goes on serving what has passed its checks, until the data file is written to or gets a new time."""
        with contextlib.suppress(OSError):
            if (folder := self.location.folder()) is not None:
                os.utime(folder.store.data.fd)

    def outdated(self, keys: Sequence[Key]) -> set[int]:
        """The places of those entries whose source files have changed, or of all if the store cannot tell."""
        folder, own = self.location.folder(), self.location.sources
        with contextlib.suppress(*FAULTS):  # reading them reports it
            stored = [] if folder is None else sources.stored_with(folder.store, keys)
            return sources.Comparison((place, own, packed) for place, packed in enumerate(stored)).outdated()
        return set(range(len(keys)))

    def contents(self) -> Contents:
        folder = self.location.folder()
        try:
            if folder is not None:
                keys = folder.store.dense_keys(), folder.store.named_keys()
                self.location.note_structure_checked(folder)
                return Contents(*keys, size_of(folder.path))
        except FAULTS as error:
            self.location.report(error)
        return Contents(np.empty(0, np.int64), np.empty(0, NAMED_KEYS), 0)

    def clear(self) -> None:
        self.location.folder()
        self.require_writable("clear")
        self.location.clear()
        self.records.unmap()
        self.filler.reset_budget()

    def close(self) -> None:
        self.location.close()
        self.records.unmap()
        self.deliver_warnings()


def _unpickled(location: Location | None) -> Cache | None:
    """None if the run that pickled it is over."""
    return None if location is None else Cache(location)
