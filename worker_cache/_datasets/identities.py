"""The manifest that a wrapped dataset or function is cached under."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Mapping
from pathlib import Path

from worker_cache._compat import folders
from worker_cache._errors import CacheError
from worker_cache._records.disk import manifest as manifests
from worker_cache._records.disk.manifest import NO_DRAWS, Manifest
from worker_cache._records.options import Options
from worker_cache._validity.change.watch import Watch

#: From the ids of the generators that count, or None for all, to the parts and whether any generator was left out.
PartsFinder = Callable[[Container[int] | None], tuple[dict[str, str], bool]]


def manifest_for(
    kind: str,
    name: str,
    length: int | None,
    options: Options,
    watch: Watch,
    find_parts: PartsFinder,
    batched_parts: Mapping[str, str] | None = None,
) -> Manifest:
    """Only the generators that decoding may depend on count. `batched_parts` has the code of `__getitems__`."""
    manifest_of = functools.partial(Manifest.of, kind, name, options.backend, length)
    parts, dropped_a_generator = find_parts(watch.generators.depended_on)
    if dropped_a_generator or batched_parts:
        earlier = folders.earlier_parts(parts, (lambda: find_parts(None)[0]) if dropped_a_generator else None)
        for manifest in map(manifest_of, earlier):
            if exists(options.cache_dir, manifest):
                return manifest
    return manifest_of({**parts, **(batched_parts or {})})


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
