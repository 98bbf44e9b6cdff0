"""The manifest that a wrapped dataset or function is cached under, and the keys that stand for its samples."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

from worker_cache._compat import folders
from worker_cache._errors import CacheError
from worker_cache._records.disk import manifest as manifests
from worker_cache._records.disk.manifest import KEYED, NO_DRAWS, Manifest
from worker_cache._records.options import Options
from worker_cache._records.sample_keys import SampleKeys
from worker_cache._torch.datasets import length_of
from worker_cache._validity.change.tables import RowHasher
from worker_cache._validity.change.watch import Watch
from worker_cache._validity.identity.parts import batched_parts, dataset_parts
from worker_cache._validity.identity.sample_tables import SampleTables

#: From the ids of the generators that count, or None for all, to the parts and whether any generator was left out.
PartsFinder = Callable[[Container[int] | None], tuple[dict[str, str], bool]]


def manifest_for(
    kind: str,
    name: str,
    length: int | None,
    options: Options,
    watch: Watch,
    find_parts: PartsFinder,
    batched: Mapping[str, str] | None = None,
) -> Manifest:
    """Only the generators that decoding may depend on count. `batched` has the code of `__getitems__`."""
    manifest_of = functools.partial(Manifest.of, kind, name, options.backend, length)
    parts, dropped_a_generator = find_parts(watch.generators.depended_on)
    if dropped_a_generator or batched:
        earlier = folders.earlier_parts(parts, (lambda: find_parts(None)[0]) if dropped_a_generator else None)
        for manifest in map(manifest_of, earlier):
            if exists(options.cache_dir, manifest):
                return manifest
    return manifest_of({**parts, **(batched or {})})


def of_dataset(kind: str, dataset: Any, watch: Watch, options: Options, more_parts: dict[str, str]) -> Manifest:
    """`kind` is "dataset" or "stream"."""
    tables = SampleTables(dataset, watch.code) if kind == "dataset" else None
    length, left_out = length_of(dataset) if kind == "dataset" else None, None
    if options.key is not None:
        length, left_out, more_parts = None, tables, {**more_parts, KEYED: "from key="}

    def find_parts(generators: Container[int] | None) -> tuple[dict[str, str], bool]:
        if options.fingerprint is not None:
            return {"fingerprint": options.fingerprint, **more_parts}, False
        parts, dropped_a_generator = dataset_parts(dataset, generators, left_out)
        return {**parts, **more_parts}, dropped_a_generator

    batched = batched_parts(dataset, left_out) if kind == "dataset" and options.fingerprint is None else {}
    manifest = manifest_for(kind, type(dataset).__name__, length, options, watch, find_parts, batched)
    if tables is None or options.key is not None:
        return manifest
    return dataclasses.replace(manifest, tables=frozenset(tables.names))


def keys_of(dataset: Any, key: Callable[[Any], Any]) -> SampleKeys:
    def describe_rows(positions: list[int]) -> list[bytes]:
        rows, hasher = SampleTables(dataset, Watch(dataset).code).rows_at(positions), RowHasher(lambda _: set())
        return [hasher.digest(row).encode() for row in rows]

    return SampleKeys(key, length_of(dataset), describe_rows)


def exists(cache_dir: Path | None, manifest: Manifest) -> bool:
    return cache_dir is not None and any(cache_dir.glob(f"{manifest.folder_name}*"))


def may_hold_draws(cache_dir: Path | None, manifest: Manifest) -> bool:
    return any(mark != NO_DRAWS for mark in _marks(cache_dir, manifest))


def is_unwatched(cache_dir: Path | None, manifest: Manifest) -> bool:
    """Whether a cache of this identity exists that does not say whether it holds draws."""
    return "" in _marks(cache_dir, manifest)


def _marks(cache_dir: Path | None, manifest: Manifest) -> list[str]:
    marks = []
    for path in () if cache_dir is None else cache_dir.glob(f"{manifest.folder_name}*"):
        marks.append("")
        with contextlib.suppress(OSError, CacheError):
            marks[-1] = manifests.read(path).draws
    return marks
