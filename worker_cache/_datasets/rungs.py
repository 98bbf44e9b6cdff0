"""Decides how much of a dataset to cache at first: its samples, the start of its pipelines, or only calls.

Reading may send it further down, but never up.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from worker_cache._batching.fused.recipes import Fuser
from worker_cache._datasets import identities
from worker_cache._records.disk.manifest import Manifest
from worker_cache._records.options import Options
from worker_cache._source import live, steps
from worker_cache._source.calls import only
from worker_cache._source.split import Split
from worker_cache._source.split_source import SplitSource, Unsplit
from worker_cache._source.whole import DatasetSource
from worker_cache._validity.source import Source


class Rung(NamedTuple):
    #: None for a dataset that runs live.
    source: Source | None
    manifest: Manifest


def of_named_calls(dataset: Any, options: Options) -> Rung:
    parts = only.parts_of(options.only, dataset, options.fingerprint)
    return Rung(None, Manifest.of("function", type(dataset).__name__, options.backend, None, parts))


def of_whole_samples(whole: Rung, options: Options, preferred: Iterable[Rung] = ()) -> Rung:
    """The `preferred` rungs do not freeze any draw."""
    frozen = whole._replace(manifest=whole.manifest.frozen())
    if options.freeze_random:
        # A cache that was never watched for draws may hold them already.
        may_hold_draws = identities.may_hold_draws(options.cache_dir, whole.manifest)
        rungs = [whole] if may_hold_draws and not _exists(frozen, options) else [frozen, whole]
    else:
        rungs = [*preferred, whole, frozen, Rung(None, live.manifest_of_files(options.backend))]
    # With nothing to write to, any of these caches is better than none.
    return next((each for each in rungs if options.read_only and _exists(each, options)), rungs[0])


def of_dataset(dataset: Any, options: Options, files: Callable[[Any], Any] | None) -> Rung:
    source = DatasetSource(dataset, files, None, options)
    whole = Rung(source, identities.of_dataset("dataset", dataset, source.watch, options, {}))

    def rung_of(split: Split) -> Rung:
        if not split.cuts:
            return whole
        cut = SplitSource(split, files, None, Unsplit(source, whole.manifest), options)
        parts = {"cached steps": split.cached_steps()}
        manifest = identities.of_dataset("dataset", split.copy, cut.watch, options, parts)
        return Rung(cut, dataclasses.replace(manifest, steps=split.describe()))

    fuser = Fuser() if options.fuse else None
    split = Split(dataset, fuser=fuser)
    if options.freeze_random:
        return of_whole_samples(whole, options)
    # A cache that holds the results of steps which we do not know stays in use, and the spot check judges it.
    if any(steps.is_unknown(step) for cut in split.cuts.values() for step in cut.live_steps):
        trusting = rung_of(Split(dataset, fuser=fuser, trusts_unknown_steps=True))
        if identities.is_unwatched(options.cache_dir, trusting.manifest):
            return trusting
    return of_whole_samples(whole, options, [rung_of(split)])


def _exists(rung: Rung, options: Options) -> bool:
    return identities.exists(options.cache_dir, rung.manifest)
