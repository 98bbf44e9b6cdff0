"""What a complete cache would take, judging by a few samples."""

from __future__ import annotations

import statistics
import time

import numpy as np

from worker_cache._cache.cache import pack_sample
from worker_cache._cache.stats import Estimate
from worker_cache._datasets.jobs import WorkerSetup, failure_in, run_one
from worker_cache._datasets.view import CacheView
from worker_cache._datasets.warming import prove
from worker_cache._errors import UncacheableError
from worker_cache._identity import generators
from worker_cache._store import lmdb_store
from worker_cache._system import processes
from worker_cache._transport.failures import Failure

_FEWEST_SAMPLES, _MOST_SAMPLES = 16, 256
_ESTIMATE_SECONDS = 5.0


def estimate(view: CacheView, setup: WorkerSetup) -> Estimate:
    count = len(view.all_indices())
    if not count:
        return Estimate(0, 0.0)
    size, seconds, failure = run_one(prove(view, setup, range(count)), setup, _measure)
    if failure is not None:
        failure.reraise()
    return Estimate(round(size * count), seconds * count / max(min(setup.count, processes.usable_cpus()), 1))


def _measure(view: CacheView) -> tuple[float, float, Failure | None]:
    """Bytes and seconds for one sample. Nothing is stored."""
    cache, source, count = view.cache, view.source, len(view.all_indices())
    sizes: list[float] = []
    times: list[float] = []
    # Steps of the golden ratio cover a sorted dataset evenly wherever they stop, and match no period in it.
    places = (
        np.arange(count) if count <= _FEWEST_SAMPLES else (np.arange(_MOST_SAMPLES) * 0.6180339887 + 0.5) % 1 * count
    )
    with generators.preserved(source.watch.generators):
        for index in dict.fromkeys(places.astype(int).tolist()):
            (key,), (argument,) = view.keyed([index])
            start = time.monotonic()
            try:
                raw = pack_sample(cache.location, key, cache.decoder.call(source, argument))[0]
            except UncacheableError as error:
                return 0, 0, Failure(UncacheableError(f"{source.describe(argument)}: {error}"))
            except Exception as error:
                return 0, 0, failure_in(error, index)
            times.append(time.monotonic() - start)
            sizes.append(lmdb_store.footprint(len(raw)) if cache.location.options.backend == "lmdb" else len(raw) + 16)
            sure = (
                len(sizes) >= _FEWEST_SAMPLES
                and statistics.stdev(sizes) < 0.07 * statistics.mean(sizes) * len(sizes) ** 0.5
            )
            if sure or (len(sizes) >= 4 and sum(times) > _ESTIMATE_SECONDS):
                break
    # The first decode also pays for imports and for opening handles.
    return statistics.mean(sizes), statistics.mean(times[1:] or times), None
