"""What a complete cache would take, judging by a few samples."""

from __future__ import annotations

import collections
import functools
import math
import statistics
import time

import numpy as np

from worker_cache._batching.view import CacheView
from worker_cache._cache.stats import Estimate
from worker_cache._datasets.jobs import WorkerSetup, failure_in, run_one
from worker_cache._datasets.warming import prove
from worker_cache._errors import GoesLive, UncacheableError
from worker_cache._records.stores.protocol import Key
from worker_cache._reflection import generators
from worker_cache._source.calls.sample_read import Purpose
from worker_cache._system import processes
from worker_cache._transport.failures import Failure

_FEWEST_SAMPLES, _MOST_SAMPLES = 16, 256
#: Rare large samples show only among many. So sampling goes on for a moment even if all sizes are equal, and
#: otherwise up to this count, unless it takes too long.
_BRIEF_SECONDS, _FEWEST_OF_MIXED_SIZES, _ESTIMATE_SECONDS = 0.15, 128, 5.0
#: A range is given once it reaches this far from the estimate.
_WIDE = 0.15


def estimate(view: CacheView, setup: WorkerSetup, *, skips_errors: bool = False) -> Estimate:
    count = len(view.all_indices())
    if not count:
        return Estimate(0, 0.0)
    sizes, seconds, failure = run_one(
        prove(view, setup, range(count)), setup, functools.partial(_measure, skips_errors)
    )
    if failure is not None:
        failure.reraise()
    count = view.renewed().distinct_samples()
    size, margin = statistics.mean(sizes), _margin(sizes, count)
    likely = (round(max(size - margin, min(sizes)) * count), round((size + margin) * count))
    workers = max(min(setup.count, processes.usable_cpus()), 1)
    return Estimate(round(size * count), seconds * count / workers, likely if margin > _WIDE * size else None)


def _margin(sizes: list[float], count: int) -> float:
    """Three standard errors of the mean. That is more than usual, because a long tail makes them too small."""
    return 3 * float(np.std(sizes)) * math.sqrt(max(count - len(sizes), 0) / count / len(sizes))


def _is_enough(sizes: list[float], count: int, seconds: float, *, are_shared: bool) -> bool:
    if seconds > _ESTIMATE_SECONDS:
        return len(sizes) >= 4
    if max(sizes) <= 1.05 * min(sizes) and not are_shared:
        return len(sizes) >= _FEWEST_SAMPLES and seconds > _BRIEF_SECONDS
    return len(sizes) >= _FEWEST_OF_MIXED_SIZES and _margin(sizes, count) <= _WIDE * statistics.mean(sizes)


def _measure(skips_errors: bool, view: CacheView) -> tuple[list[float], float, Failure | None]:
    """The bytes of some samples, and the seconds for one. Nothing is stored."""
    try:
        return _measure_as_it_is(skips_errors, view)
    except GoesLive:
        return _measure_as_it_is(skips_errors, view.renewed())


def _measure_as_it_is(skips_errors: bool, view: CacheView) -> tuple[list[float], float, Failure | None]:
    cache, source, count = view.cache, view.source, len(view.all_indices())
    met: collections.Counter[Key] = collections.Counter()
    sizes: list[float] = []
    times: list[float] = []
    failure = None
    # Steps of the golden ratio cover a sorted dataset evenly wherever they stop, and match no period in it.
    places = (
        np.arange(count) if count <= _FEWEST_SAMPLES else (np.arange(_MOST_SAMPLES) * 0.6180339887 + 0.5) % 1 * count
    )
    with generators.preserved(source.watch.generators):
        for index in dict.fromkeys(places.astype(int).tolist()):
            (key,), (argument,) = view.keyed([index])
            start = time.monotonic()
            try:
                if view.live is None:
                    sizes.append(cache.size_if_stored(source, key, argument))
                else:
                    entries = view.live.rehearse(argument, Purpose.ESTIMATING).sizes
                    sizes.append(sum(entries.values()))
                    met.update(entries.keys())
            except GoesLive:
                raise
            except UncacheableError as error:
                return [], 0, Failure(UncacheableError(f"{source.describe(argument)}: {error}"))
            except Exception as error:
                failure = failure_in(error, index)
                if skips_errors:
                    continue
                return [], 0, failure
            times.append(time.monotonic() - start)
            if _is_enough(sizes, count, sum(times), are_shared=len(met) < met.total()):
                break
    if not sizes:
        return [], 0, failure
    share = _share_of_new_entries(met, len(sizes), count)
    # The first decode also pays for imports and for opening handles.
    return [size * share for size in sizes], statistics.mean(times[1:] or times), None


def _share_of_new_entries(met: collections.Counter[Key], sampled: int, count: int) -> float:
    """Of the entries that all samples of a live dataset need, the share that is distinct. Samples may share files."""
    if not met:
        return 1
    frequencies = collections.Counter(met.values())
    once, twice = frequencies[1], frequencies[2]
    # Chao's estimate of the entries that were not met, and of how many of those the other samples will meet.
    if once and twice:
        unmet = once * once / (2 * twice)
        more = unmet * (1 - (1 - once / (sampled * unmet + once)) ** (count - sampled))
    else:
        more = once / sampled * (count - sampled)
    return (len(met) + more) / (met.total() / sampled * count)
