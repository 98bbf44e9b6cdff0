"""Compares the files that entries were decoded from with those that are there now, each file once in a run.

An entry's *sources* are a packed list of files. Those that it has in common with other entries may be a further list,
which is stored once, as a record of its own.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence

from xxhash import xxh3_64_digest

from worker_cache._errors import DamageError
from worker_cache._records.compared import ComparedFiles
from worker_cache._records.disk import record, source_files
from worker_cache._records.disk.folder import Folder
from worker_cache._records.disk.source_files import SourceFile
from worker_cache._records.shared_state import SharedState
from worker_cache._records.stores.protocol import LIST_KEY_ENDING, Key, Store
from worker_cache._system.lazy import lazy
from worker_cache._system.waiting import Waiting

_USUAL_ENDING = 1024


class Sources:
    """Those of one cache's entries."""

    def __init__(
        self, shared: SharedState, length: int, folder: weakref.WeakMethod[Callable[[], Folder | None]]
    ) -> None:
        """A cycle through `folder` would keep the cache's files open."""
        self._shared, self._length, self._folder = shared, length, folder

    @lazy
    def compared(self) -> ComparedFiles:
        return ComparedFiles(self._shared, self._length)

    def files_in(self, packed: bytes) -> list[SourceFile] | None:
        """None if they cannot be known, because of damage."""
        with contextlib.suppress(OSError, DamageError):
            return list(map(source_files.unpacked, self._expanded(source_files.split(packed))))
        return None

    def _expanded(self, items: list[bytes]) -> list[bytes]:
        """With the files of each further list in its place."""
        if not any(map(source_files.is_list, items)):
            return items
        return [file for each in items for file in (self._list(each) if source_files.is_list(each) else [each])]

    def _list(self, reference: bytes) -> list[bytes]:
        find_folder, key = self._folder(), source_files.unpacked(reference).path
        folder = find_folder() if find_folder else None
        raw = None if folder is None or len(key) != 16 else folder.store.read([key])[0]
        if folder is None or raw is None:
            raise DamageError("a list of source files is missing")
        return source_files.split(record.parse(raw, key, folder.seed).sources)

    def are_current(self, packed: bytes) -> bool:
        return not packed or packed in self.compared or not Comparison([(0, self, packed)]).outdated()

    def are_copies(self, packed: bytes, stamp: int) -> bool:
        """Whether files that have got this new stamp are known to have all of their old content."""
        finding = stamp.to_bytes(8, "little") + packed
        if finding not in self.compared:
            files = self.files_in(packed)
            if not files or any(file.size > source_files.LARGEST_HASHED or file.has_changed() for file in files):
                return False
            self.compared.add(finding)
        return True

    def unknown_in(self, packed: bytes) -> tuple[list[bytes], list[bytes]]:
        """The parts of a new list that the run has not found unchanged, and the files that they stand for."""
        if source_files.is_one_file(packed):
            return [packed], [packed]
        items = [each for each in source_files.split(packed) if each not in self.compared]
        return [packed, *items], self._expanded(items)


class Comparison:
    """Of the files of some entries. On a slow file system it asks for many at once, while the caller goes on."""

    def __init__(self, entries: Iterable[tuple[int, Sources, bytes]]) -> None:
        """Each entry is given by a number, its cache's sources and its own."""
        self._damaged, self._unknown = [], []
        for number, sources, packed in entries:
            try:
                if packed and packed not in sources.compared:
                    self._unknown.append((number, sources, *sources.unknown_in(packed)))
            except (OSError, DamageError):
                self._damaged.append(number)
        self._files = list({file: None for *_, files in self._unknown for file in files})
        self._answers = _comparisons().start(self._files) if self._files else list

    def outdated(self) -> set[int]:
        """The numbers of the entries that have a changed file. Call it once."""
        numbers, changed = set(self._damaged), set(itertools.compress(self._files, self._answers()))
        for number, sources, parts, files in self._unknown:
            if changed.isdisjoint(files):
                for part in parts:
                    sources.compared.add(part)
            else:
                numbers.add(number)
        return numbers


@functools.cache
def _comparisons() -> Waiting[bytes, bool]:
    return Waiting(source_files.has_changed)


def stored_with(store: Store, keys: Sequence[Key]) -> list[bytes]:
    """The sources of these entries, with no checksum, and without reading the rest. Raises what the store raises."""
    located, size = store.locate(keys), store.data.size()
    # After damage, an extent may lie anywhere.
    extents = [extent if extent and sum(extent) <= size else (0, 0) for extent in located]
    ranges = [(offset + max(length - _USUAL_ENDING, 0), min(length, _USUAL_ENDING)) for offset, length in extents]
    for each in ranges:
        store.data.will_need(*each)  # so that a cold disk is asked for many at once
    found = []
    for key, each in zip(keys, ranges, strict=True):
        packed = record.sources_in(store.data.read(*each))
        if packed is None:
            packed = record.sources_in(store.read([key])[0] or b"")
        found.append(packed or b"")
    return found


def reference_to(packed: bytes) -> SourceFile:
    """The item that stands for a further list. Its path is that list's key."""
    key = bytearray(xxh3_64_digest(packed) + LIST_KEY_ENDING)
    key[7] |= 0x80  # as in every named key
    return SourceFile(bytes(key), source_files.LIST)
