"""The manifest that a wrapped dataset or function is cached under."""

from __future__ import annotations

from collections.abc import Callable, Container
from pathlib import Path

from worker_cache._cache.options import Options
from worker_cache._disk.manifest import Manifest
from worker_cache._identity.watch import Watch

#: From the ids of the generators that count, or None for all, to the parts and whether any generator was left out.
PartsFinder = Callable[[Container[int] | None], tuple[dict[str, str], bool]]


def manifest_for(
    kind: str, name: str, length: int | None, options: Options, watch: Watch, find_parts: PartsFinder
) -> Manifest:
    """Only generators that decoding may depend on count. Release 0.1.0 counted all, and its caches are still found."""
    parts, dropped_a_generator = find_parts(watch.generators.depended_on)
    manifest = Manifest.of(kind, name, options.backend, length, parts)
    if not dropped_a_generator or exists(options.cache_dir, manifest):
        return manifest
    released = Manifest.of(kind, name, options.backend, length, find_parts(None)[0])
    return released if exists(options.cache_dir, released) else manifest


def exists(cache_dir: Path | None, manifest: Manifest) -> bool:
    return cache_dir is not None and any(cache_dir.glob(f"{manifest.folder_name}*"))
