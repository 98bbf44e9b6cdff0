"""Tells the user why a dataset has no cache yet, when one like it does."""

from __future__ import annotations

import weakref
from pathlib import Path

from worker_cache._records.disk import folder as folders
from worker_cache._records.disk.manifest import FROZEN, KEYED, Manifest

#: The parts of an identity in which the shards of one dataset differ.
_DATA_PARTS = ("attribute ", "contents", "length", "fingerprint", "cached steps")
#: By folder and the `id` of its class, the latest wrapper that is still open.
_latest: weakref.WeakValueDictionary[tuple[Path, int], Wrapping] = weakref.WeakValueDictionary()


class Wrapping:
    """Keep this for as long as the wrapper is open."""

    def __init__(self, root: Path, manifest: Manifest, code: object) -> None:
        earlier = _latest.get((root, id(code)))
        self.manifest, self._code = manifest, code
        #: Whether this process has a dataset open that differs only in its data, as another shard or split does.
        self.has_a_sibling: bool = earlier is not None and all(
            phrase.startswith(_DATA_PARTS) for phrase in manifest.differences(earlier.manifest)
        )
        _latest[root, id(code)] = self


def nearest(root: Path, manifest: Manifest, *, same_name: bool) -> tuple[Path, Manifest] | None:
    others = [
        (path, found)
        for path, found in folders.readable_manifests(root).items()
        if found.identity != manifest.identity and (found.name == manifest.name or not same_name)
    ]
    return min(others, key=lambda pair: (len(manifest.differences(pair[1])), -pair[1].created), default=None)


def why_new(root: Path, manifest: Manifest, *, has_fingerprint: bool) -> str | None:
    other = nearest(root, manifest, same_name=True)
    # One dataset may make a cache of each form, of which it keeps only one.
    if other is None or _form(other[1]) != _form(manifest):
        return None
    message = (
        f"Starting a new cache for {manifest.name}, because it differs from {other[0]}: "
        f"{manifest.explain(other[1])}. That is as it should be for another split or version."
    )
    if manifest.differs_only_in_its_samples(other[1]):
        message += (
            " To share one cache between them, and decode only the samples that are new, pass key= with all that "
            "tells a sample from the others. For an ImageFolder that is key=dataset.samples.__getitem__."
        )
    elif not has_fingerprint:
        message += (
            " If the difference cannot affect the samples, or is new in every run (a UUID, a time), "
            'pass fingerprint="a-name-and-version" so that copies do not pile up.'
        )
    return f"{message} `worker-cache prune` removes old caches."


def _form(manifest: Manifest) -> tuple[str, bool, bool, bool]:
    return manifest.kind, bool(manifest.steps), manifest.draws == FROZEN, KEYED in manifest.parts


def why_no_match(root: Path, manifest: Manifest) -> str:
    other = nearest(root, manifest, same_name=True) or nearest(root, manifest, same_name=False)
    found = f"The nearest is {other[0].name}: {manifest.explain(other[1])}." if other else "It has none."
    return (
        f"read_only=True, but no cache in {root} matches this {manifest.name}. {found} "
        "Paths and package versions are part of the identity, so build and open a cache that is to be moved "
        "with the same fingerprint=."
    )
