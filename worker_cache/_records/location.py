"""Where one identity's cache lives, and how this process reaches it."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import itertools
import os
import time
import weakref
from pathlib import Path
from typing import Any, Protocol

from worker_cache._errors import CacheError, CacheFullWarning, CacheWarning, DamageError, StaleCacheWarning
from worker_cache._records import new_caches, open_folders
from worker_cache._records.disk import folder as folders
from worker_cache._records.disk import manifest as manifests
from worker_cache._records.disk import temporary
from worker_cache._records.disk.folder import Folder
from worker_cache._records.disk.manifest import Manifest
from worker_cache._records.options import Options
from worker_cache._records.shared_state import SharedState
from worker_cache._records.sources import Sources
from worker_cache._system import processes, space
from worker_cache._system.locks import locked_folder
from worker_cache._system.shared_blocks import BlockAddress

#: What a store can raise. None of it may end a training run.
FAULTS = (OSError, DamageError, MemoryError)

#: Variants from this number up belong to datasets that were changed between their wrapping and their first read.
_FIRST_CHANGED_VARIANT = 10**12
_MOST_VARIANTS = 1000
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM)
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
_NOT_ALLOWED = (*_READ_ONLY, errno.ENOTDIR, errno.EEXIST, errno.ENOENT, errno.ELOOP)


class State(Protocol):
    """The digests of how a dataset differs from when it was wrapped."""

    @property
    def changes(self) -> int: ...
    @property
    def incidental(self) -> int: ...
    @property
    def earlier_digest(self) -> int: ...


class Location:
    """Datasets that have one identity but other samples each get a *variant*: a folder with a number at its end.

    Methods that take `changes` are about the dataset with those changes since its wrapping, as a `State` digests them.
    """

    def __init__(self, options: Options, manifest: Manifest, shared: SharedState, root: Path | None = None) -> None:
        self.options, self.manifest, self.shared = options, manifest, shared
        self.root = root or options.cache_dir or temporary.directory(manifest.identity)
        self._lease: temporary.Lease | None = None
        #: The folder as it was last opened. `folder()` also checks that it is still the right one.
        self.opened: Folder | None = None
        #: What `Guard` has found about that folder. It is kept here so that it does not keep the folder open.
        self.settled: Any = None
        #: Keeps `prune` away while the folder is closed to save descriptors.
        self._claim: object = None
        self._wrapping: new_caches.Wrapping | None = None
        self._opened_paths: dict[int, Path] = {}
        #: The dataset's changes as they were last seen, which decide the folder that is shown to the user.
        self.changes = 0
        self._retry_at = 0.0
        self.closed = False
        self.sources = Sources(shared, self.length or 0, weakref.WeakMethod(self.folder))

    @property
    def length(self) -> int | None:
        """That of the dataset, when it was wrapped. A keyed one has not told its manifest."""
        return self.manifest.length if self.options.keys is None else len(self.options.keys.table) or None

    @property
    def _waits_for_an_entry(self) -> bool:
        """Whether a folder that is absent stays so until `create` is called."""
        return self.manifest.kind == manifests.FILES or self.manifest.identity in self.shared.facts.abandoned

    def hold(self) -> None:
        """Keep a temporary cache in being for as long as this object lives."""
        if self.options.cache_dir is None and not processes.is_helper():
            self._lease = temporary.Lease(self.root)

    def establish(self, code: object) -> None:
        """Open the cache for the first time, and tell the user what they should know about it.

        `code` is the dataset's class, or the function.
        """
        options = self.options
        if self._waits_for_an_entry:
            return self.hold()
        if options.read_only and not self._numbers_on_disk():
            raise CacheError(new_caches.why_no_match(self.root, self.manifest))
        wrapping = self._wrapping = new_caches.Wrapping(self.root, self.manifest, code)
        variants = self.variants()
        with self.shared.editing() as facts:
            facts.variants.setdefault((self.manifest.identity, 0), variants[0] if variants else 0)
        if options.read_only and not variants:
            return None  # there are only the folders of changed datasets
        try:
            self.hold()
            folder = self._open_first()
        except OSError as error:
            if error.errno in _NOT_ALLOWED:
                raise CacheError(self._why_unusable(error)) from error
            return self.report(error)
        options = self.options
        if folder.is_new and not variants and not options.read_only and not wrapping.has_a_sibling:
            reason = new_caches.why_new(self.root, self.manifest, has_fingerprint=options.fingerprint is not None)
            if reason is not None:
                self.shared.warn("new", StaleCacheWarning, reason)
        if not options.read_only and space.is_network(kind := space.filesystem_type(self.root)):
            message = (
                f"{self.root} is on a network file system ({kind}), where locks and appends are slow and unreliable. "
                "Put cache_dir on a local disk, or open a finished cache there with read_only=True."
            )
            self.shared.warn("network", CacheWarning, message)
        if options.cache_dir is None and processes.is_rank_without_launcher():
            message = (
                "This process is one of several ranks, but their launcher cannot be found, so each will decode into "
                "a temporary cache of its own. Give them all the same cache_dir."
            )
            self.shared.warn("ranks", CacheWarning, message)

    def _why_unusable(self, error: OSError) -> str:
        if self.options.read_only:
            return f"cannot read the cache in {self.root}: {error}. Copy the whole folder, and check its permissions."
        setting = "WORKER_CACHE_DIR" if self.options.cache_dir is None else "cache_dir"
        if self.root.exists() and not self.root.is_dir():
            return f"{setting} {self.root} is a file. Give a folder."
        return (
            f"cannot write to {setting} {self.root}: {error.strerror}. "
            "Give a folder that you can write to, or open a finished cache with read_only=True."
        )

    def _open_first(self) -> Folder:
        """Another user's cache is opened read-only."""
        try:
            return self._open_variant(self.variant(0))
        except OSError as error:
            if error.errno not in _READ_ONLY or self.options.read_only or not folders.is_cache(self.path):
                raise
        self.options = dataclasses.replace(self.options, read_only=True, lacks_write_permission=True)
        return self._open_variant(self.variant(0))

    def why_read_only(self) -> str:
        if not self.options.lacks_write_permission:
            return "it was opened with read_only=True."
        return "you cannot write to it. Ask its owner to fill it or to let you write, or use a cache_dir of your own."

    def path_of(self, variant: int) -> Path:
        return self.root / (self.manifest.folder_name + (f".{variant + 1}" if variant else ""))

    @property
    def path(self) -> Path:
        return self.path_of(self.variant())

    def variant(self, changes: int | None = None) -> int:
        """By default, that of the dataset as it was last seen. Failing that, the first that the run used."""
        facts = self.shared.facts
        if changes is None:
            changes = self.changes if self.changes in facts.states else next(iter(facts.states), 0)
        return facts.variants.get((self.manifest.identity, changes), 0)

    def claim(self, state: State) -> bool:
        """Whether this state has a folder. A changed one gets it only if the run has not read in any other."""
        self.changes = state.changes
        if state.changes in self.shared.facts.states:
            return True
        if state.changes and self.shared.facts.states:
            return False
        variant = self._variant_for_changes(state) if state.changes else self.variant(0)
        if self.options.read_only and state.changes and not self.path_of(variant).exists():
            return False
        with self.shared.editing() as facts:
            if not (state.changes and facts.states):
                facts.states.setdefault(state.changes, state.incidental)
                facts.variants.setdefault((self.manifest.identity, state.changes), variant)
        return state.changes in facts.states

    def _variant_for_changes(self, state: State) -> int:
        # Keys were given to the samples as they were before the changes, so now they hold only in that order.
        order = 0 if self.options.keys is None else self.options.keys.digest
        own = (
            _FIRST_CHANGED_VARIANT
            + (state.changes ^ order) % (_FIRST_CHANGED_VARIANT // _MOST_VARIANTS) * _MOST_VARIANTS
        )
        earlier = _FIRST_CHANGED_VARIANT + state.earlier_digest % _FIRST_CHANGED_VARIANT
        may_be_earlier = state.earlier_digest and not order
        return next(iter(self.variants(own) or (self.variants(earlier) if may_be_earlier else ())), own)

    def _numbers_on_disk(self) -> list[int]:
        try:
            names = [name.partition(".") for name in os.listdir(self.root)]
        except OSError:
            return []
        ours = (number or "1" for stem, _, number in names if stem == self.manifest.folder_name)
        return [int(number) - 1 for number in ours if number.isdigit()]

    def variants(self, like: int = 0) -> list[int]:
        """Those that exist for the same state as the variant `like`, the last used first."""
        found = (each for each in self._numbers_on_disk() if _family_of(each) == _family_of(like))
        return sorted(found, key=lambda variant: -folders.last_used(self.path_of(variant)))

    def has_other_variants(self) -> bool:
        """Whether there are several variants, so that only a spot check can tell which is the dataset's."""
        return len(self.variants(self.variant())) > 1

    def unused_variant(self, like: int) -> int:
        taken = self.variants(like)
        return next(each for each in itertools.count(_family_of(like)) if each not in taken)

    def indices_that_differ(self) -> list[int]:
        """The indices at which variants are known to differ."""
        found = folders.readable_manifests(self.root).values()
        return [each.differs_at for each in found if each.seed == self.manifest.seed and each.differs_at is not None]

    def open(self, path: Path, manifest: Manifest | None = None) -> Folder:
        if self.options.cache_dir is None:
            temporary.make_private(self.root)
        checked = self.shared.facts.checked_stores.get(path.name, 0)
        folder = Folder.open(path, manifest or self.manifest, read_only=self.options.read_only, checked_inode=checked)
        if folder.damage is not None:
            damage, folder.damage = folder.damage, None
            self.report_damage(damage)
        if not self.manifest.parts and manifest is None:
            self.manifest = dataclasses.replace(self.manifest, parts=folder.manifest.parts)
        return folder

    def _open_variant(self, variant: int) -> Folder:
        open_folders.make_room_for(self)
        folder = self.open(self.path_of(variant))
        folder.touch()
        self._opened_paths[variant] = folder.path
        self.opened, self.settled, self._claim = folder, None, None
        return folder

    def let_go(self) -> None:
        self.opened = self.settled = self._claim = None

    def save_descriptors(self) -> None:
        if (folder := self.opened) is not None:
            self._claim = folders.claim(folder.path)
            self.opened = self.settled = None

    def last_opened(self) -> Folder | None:
        """The folder for reading, without the check that it is still the right one."""
        # LMDB opens more files when it is first read, which may be long after its folder was opened.
        if self.options.backend == "lmdb":
            open_folders.make_room()
        return self.opened

    def folder(self, changes: int | None = None) -> Folder | None:
        """The open cache, or None while it cannot be opened."""
        variant, folder = self.variant(changes), self.last_opened()
        if folder is not None and folder.path is self._opened_paths.get(variant) and folder.store.alive():
            return folder
        if self.closed:
            raise CacheError(f"This cache of {self.manifest.name} was closed. Wrap it again to go on reading.")
        self.opened = self.settled = None
        return None if self._waits_for_an_entry and not self.path_of(variant).exists() else self.create(variant)

    def create(self, variant: int = 0) -> Folder | None:
        """Open the folder, and make it if it is absent."""
        if time.monotonic() >= self._retry_at:
            try:
                return self._open_variant(variant)
            except OSError as error:
                self._retry_at = time.monotonic() + 1
                self.report(error)
        return None

    def serves_frozen_draws(self) -> bool:
        """Whether the user has asked for a cache that may hold draws."""
        options = self.options
        is_asked_read_only = options.read_only and not options.lacks_write_permission
        if options.freeze_random or not is_asked_read_only:
            return options.freeze_random
        folder = self.opened or self.folder()
        return folder is not None and folder.manifest.draws != manifests.NO_DRAWS

    def mark_as_frozen(self) -> None:
        """Call this before a draw is stored in a cache that has no mark."""
        folder = self.folder()
        if folder is not None and folder.locks is not None and folder.manifest.draws != manifests.FROZEN:
            with contextlib.suppress(OSError), locked_folder(folder.path):
                folder.manifest = dataclasses.replace(folder.manifest, draws=manifests.FROZEN)
                manifests.write(folder.path, folder.manifest)

    def note_structure_checked(self, folder: Folder) -> None:
        """The store has been read, so the other processes of the run need not check its structure again."""
        with self.shared.editing() as facts:
            facts.checked_stores[folder.path.name] = folder.generation[1]

    def report(self, error: Exception) -> None:
        """Warn of a failure that costs speed and nothing else."""
        if getattr(error, "errno", None) == errno.ESTALE:
            # Another host has replaced a file, which only opening it again mends.
            if (folder := self.opened) is not None:
                folder.store.close()
        elif isinstance(error, CacheError):
            self.report_damage(str(error))
        elif isinstance(error, MemoryError) or getattr(error, "errno", None) in _NO_SPACE:
            self.report_full(f"a write failed ({error}). Free some space, or move the cache")
        elif not isinstance(error, FileNotFoundError) or self.options.read_only:  # otherwise it was just cleared
            message = f"The cache at {self.path} could not be used ({error}). Samples are decoded until it can."
            self.shared.warn("failed", CacheWarning, message)

    def report_full(self, reason: str) -> None:
        message = f"The cache at {self.path} is full: {reason}. Samples that are not stored are decoded on every read."
        self.shared.warn("full", CacheFullWarning, message)

    def report_damage(self, what: str) -> None:
        cure = "Copy it again to repair it." if self.options.read_only else "That repairs it."
        message = f"The cache at {self.path} is damaged: {what}. Damaged entries are decoded again. {cure}"
        self.shared.warn("damage", StaleCacheWarning, message)

    def clear(self) -> None:
        folders.remove(self.path)
        self._retry_at = 0.0
        self.folder()

    def close(self) -> None:
        if self.opened is not None:
            self.opened.touch()
        self.closed, self._wrapping = True, None
        self.let_go()
        if self._lease is not None:
            self._lease.release()

    def remove_if_empty(self) -> None:
        with contextlib.suppress(*FAULTS):
            folder = self.folder()
            if folder is None or folder.locks is None or folders.recordings_in(folder.path):
                return
            if not len(folder.store.dense_keys()) and not len(folder.store.named_keys()):
                folders.remove(folder.path)

    def copy(self) -> Location:
        """The same cache and run, to be closed separately."""
        copy = Location(self.options, self.manifest, self.shared, self.root)
        copy.hold()
        return copy

    def __reduce__(self) -> tuple[object, ...]:
        return _rejoin, (self.options, self.manifest.without_parts(), self.shared.address, self.root)


def _family_of(variant: int) -> int:
    """The first variant that the same state of the dataset could have."""
    return 0 if variant < _FIRST_CHANGED_VARIANT else variant - variant % _MOST_VARIANTS


def _rejoin(options: Options, manifest: Manifest, address: BlockAddress, root: Path) -> Location | None:
    """The same location in another process, or None if its run is over."""
    shared = SharedState.join(address)
    return None if shared is None else Location(options, manifest, shared, root)
