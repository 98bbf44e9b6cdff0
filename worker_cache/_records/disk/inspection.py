"""Looks at a cache from the outside, with no dataset at hand and without importing torch."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from worker_cache._codec import compression, layout
from worker_cache._errors import CacheError, DamageError
from worker_cache._records.disk import folder as folders
from worker_cache._records.disk import manifest as manifests
from worker_cache._records.disk import record, recordings
from worker_cache._records.disk.manifest import Manifest
from worker_cache._records.disk.recordings import Shard
from worker_cache._records.stores import lmdb_store, mmap_store
from worker_cache._records.stores.protocol import Key, Store
from worker_cache._system.locks import Locks

_SAMPLED = 200


@dataclasses.dataclass
class Summary:
    path: Path
    size: int
    last_used: float
    in_use: bool
    manifest: Manifest | None = None
    entries: int = 0
    complete: bool = False
    problem: str | None = None
    #: The next three come from a sample of the entries.
    layouts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    methods: set[str] = dataclasses.field(default_factory=set)
    raw_and_stored: tuple[int, int] = (0, 0)


@dataclasses.dataclass
class Findings:
    checked: int = 0
    length: int | None = None
    damaged: list[str] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def _opened(path: Path, backend: str, *, writable: bool = False) -> Iterator[Store]:
    locks = Locks.at(path / folders.LOCK_FILE) if writable else None
    store: Store
    if backend == "lmdb":
        store = lmdb_store.LmdbStore(path, locks, beside_writers=folders.in_use(path))
    else:
        store = mmap_store.MmapStore(path, locks)
    try:
        yield store
    finally:
        store.close()


def summarize(path: Path, *, sample: bool = False) -> Summary:
    """Never raises for a fault of the cache: that goes into `problem`."""
    found = Summary(path, folders.size_of(path), folders.last_used(path), folders.in_use(path))
    try:
        found.manifest = manifests.read(path)
        endings = {}
        for part in folders.recordings_in(path) or [path]:
            with _opened(part, found.manifest.backend) as store:
                dense = store.dense_keys()
                named = [key for key in store.named_keys().tolist() if key != recordings.END]
                found.entries += len(dense) + len(named)
                if part != path:
                    endings[Shard.named(part.name)] = recordings.read_ending(store, found.manifest.seed)
                elif found.manifest.length is not None:
                    found.complete = (len(dense) or len(named)) >= found.manifest.length
                if sample:
                    keys = dense if len(dense) else named
                    picked = keys[:: -(-len(keys) // _SAMPLED) or 1]
                    _sample(found, store, picked if isinstance(picked, list) else picked.tolist(), found.manifest.seed)
        found.complete |= recordings.any_whole(endings)
    except FileNotFoundError as error:
        found.problem = f"{Path(error.filename or 'a file').name} is missing, and is written again at the next use"
    except (OSError, CacheError) as error:
        found.problem = str(error)
    return found


def _sample(found: Summary, store: Store, keys: list[Key] | list[bytes], seed: int) -> None:
    for key in keys:
        with contextlib.suppress(DamageError):
            entry = record.parse(store.read([key])[0] or memoryview(b""), key, seed)
            found.layouts[layout.describe(entry.layout)] += 1
            found.methods.update(filter(None, [compression.METHODS[entry.method]]))
            raw, stored = found.raw_and_stored
            found.raw_and_stored = (raw + entry.size, stored + len(entry.stored))


def verify(path: Path, *, repair: bool) -> Findings:
    """Check the manifest and every entry. Repairing drops what is damaged. Raises for a newer format."""
    findings = Findings()
    seed = int(path.name.partition(".")[0][-16:], 16)  # from the name, because the manifest may be damaged
    for part in (path, *folders.recordings_in(path)):
        backend = "lmdb" if (part / "data.mdb").exists() else "mmap"
        try:
            with contextlib.suppress(FileNotFoundError):
                manifest = manifests.read(part)
                backend, findings.length = manifest.backend, manifest.length
        except DamageError as error:
            findings.damaged.append(str(error))
            if repair:
                (part / manifests.NAME).unlink()
        names = lmdb_store.FILES[:1] if backend == "lmdb" else mmap_store.FILES
        missing = [name for name in names if not (part / name).exists()]
        if folders.is_cache(path):  # unless it has just been cleared
            findings.damaged += [f"the file {name} is missing" for name in missing]
        try:
            with contextlib.suppress(FileNotFoundError), _opened(part, backend, writable=repair) as store:
                _verify_entries(store, seed, findings, repair)
        except DamageError as error:
            findings.damaged.append(str(error))
            if repair:  # the store has dropped its file, and opening it makes an empty one
                with _opened(part, backend, writable=True):
                    pass
    return findings


def _verify_entries(store: Store, seed: int, findings: Findings, repair: bool) -> None:
    for key in (*store.dense_keys().tolist(), *store.named_keys().tolist(), *store.broken_keys()):
        # Twice: a slot that is being written looks like damage for a moment.
        problem = _problem(store, key, seed) and _problem(store, key, seed)
        findings.checked += key != recordings.END
        if problem:
            findings.damaged.append(f"entry {key if isinstance(key, int) else key.hex()}: {problem}")
            if repair:
                store.write(key, b"")


def _problem(store: Store, key: Key, seed: int) -> str | None:
    raw = store.read([key])[0]
    try:
        if raw is not None:
            record.parse(raw, key, seed)
    except DamageError as error:
        return str(error)
    return None
