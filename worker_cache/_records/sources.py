"""Compares the files that entries were decoded from with those that are there now, each file once in a run.

An entry's *sources* are a packed list of files. Those that it has in common with other entries may be a further list,
which is stored once, as a record of its own.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence

from xxhash import xxh3_64_digest

from worker_cache._errors import DamageError
from worker_cache._records.compared import ComparedFiles
from worker_cache._records.disk import record, source_files
from worker_cache._records.disk.folder import Folder
from worker_cache._records.disk.source_files import SourceFile
from worker_cache._records.shared_state import SharedState
from worker_cache._records.stores.protocol import LIST_KEY_ENDING, Key, Store
from worker_cache._system.files import Buffer
from worker_cache._system.lazy import lazy
from worker_cache._system.waiting import Waiting

_USUAL_ENDING = 1024


class Sources:
    """Those of one cache's entries."""

    def __init__(self, shared: SharedState, folder: weakref.WeakMethod[Callable[[], Folder | None]]) -> None:
        """A cycle through `folder` would keep the cache's files open."""
        self._shared, self._folder = shared, folder

    @lazy
    def compared(self) -> ComparedFiles:
        return ComparedFiles(self._shared)

    def files_in(self, packed: bytes) -> list[SourceFile] | None:
        """None if they cannot be known, because of damage."""
        with contextlib.suppress(OSError, DamageError):
            return [file for each in source_files.unpack(packed) for file in self._expanded(each)]
        return None

    def _expanded(self, file: SourceFile) -> list[SourceFile]:
        if file.size != source_files.LIST:
            return [file]
        find_folder = self._folder()
        return source_files.unpack(stored_list(find_folder() if find_folder else None, file.path))

    def are_current(self, packed: bytes) -> bool:
        return not packed or packed in self.compared or not outdated([(self, packed)])

    def are_copies(self, packed: bytes, stamp: int) -> bool:
        """Whether files that have got this new stamp are known to have all of their old content."""
        finding = stamp.to_bytes(8, "little") + packed
        if finding not in self.compared:
            files = self.files_in(packed)
            if not files or any(file.size > source_files.LARGEST_HASHED or file.has_changed() for file in files):
                return False
            self.compared.add(finding)
        return True

    def unknown_in(self, packed: bytes) -> tuple[list[SourceFile], list[SourceFile]]:
        """The items that the run has not found unchanged, and the files that they stand for."""
        items = source_files.unpack(packed)
        if len(items) > 1 or items[0].size == source_files.LIST:
            items = [each for each in items if each.packed() not in self.compared]
        return items, [file for each in items for file in self._expanded(each)]


def outdated(entries: Sequence[tuple[Sources, bytes]]) -> list[int]:
    """The places of the entries that have a changed file. On a slow file system, many files are asked at once."""
    places, unknown = [], {}
    for place, (sources, packed) in enumerate(entries):
        try:
            if packed and packed not in sources.compared:
                unknown[place] = sources.unknown_in(packed)
        except (OSError, DamageError):
            places.append(place)
    files = list({file: None for _, own_files in unknown.values() for file in own_files})
    changed = {file for file, has_changed in zip(files, _comparisons().map(files), strict=True) if has_changed}
    for place, (items, own_files) in unknown.items():
        sources, packed = entries[place]
        if not changed.isdisjoint(own_files):
            places.append(place)
            continue
        for each in {packed, *map(SourceFile.packed, items)}:
            sources.compared.add(each)
    return places


@functools.cache
def _comparisons() -> Waiting[SourceFile, bool]:
    return Waiting(SourceFile.has_changed)


def stored_with(store: Store, keys: Sequence[Key]) -> list[bytes]:
    """The sources of these entries, with no checksum, and without reading the rest. Raises what the store raises."""
    extents = [extent or (0, 0) for extent in store.locate(keys)]
    ranges = [(offset + max(length - _USUAL_ENDING, 0), min(length, _USUAL_ENDING)) for offset, length in extents]
    for each in ranges:
        store.data.will_need(*each)  # so that a cold disk is asked for many at once
    found = []
    for key, each in zip(keys, ranges, strict=True):
        ending: Buffer = store.data.read(*each)
        if not ending or record.size_of_ending(ending) > len(ending):
            ending = store.read([key])[0] or b""
        found.append(record.sources_in(ending))
    return found


def reference_to(packed: bytes) -> SourceFile:
    """The item that stands for a further list. Its path is that list's key."""
    key = bytearray(xxh3_64_digest(packed) + LIST_KEY_ENDING)
    key[7] |= 0x80  # as in every named key
    return SourceFile(bytes(key), source_files.LIST)


def stored_list(folder: Folder | None, key: bytes) -> bytes:
    """Raises DamageError if it is not there."""
    raw = None if folder is None or len(key) != 16 else folder.store.read([key])[0]
    if folder is None or raw is None:
        raise DamageError("a list of source files is missing")
    return record.parse(raw, key, folder.seed).sources
