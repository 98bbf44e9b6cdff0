"""What following the data costs: comparing source files, finding entries by key, and resolving the keys."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils.data import ConcatDataset

from benchmarks.photos import cut_like_imagenet
from benchmarks.recipes import epochs
from benchmarks.recipes.workloads import JPEGS, WORKLOADS
from benchmarks.timing import SIZES, Noise, consume
from worker_cache import CachedDataset, DataLoader
from worker_cache._validity.files.noting import Noted, Noting

SLOW_STAT_SECONDS = 0.0005
SHARDS = 10
ROUTES = {
    "fused, on threads": functools.partial(DataLoader, num_workers=2),
    "fused, with no workers": DataLoader,
    "workers, with a collate_fn": functools.partial(DataLoader, num_workers=2, collate_fn=epochs.stack),
    "torch's loader": functools.partial(torch.utils.data.DataLoader, num_workers=2),
}

#: Starts a run, and returns its loader.
Run = Callable[[], Any]


def compare(title: str, plain: Run, other: Run, rounds: int) -> None:
    """Print the other's rate against the plain one's, in a run's first epoch and in its second."""
    seconds: dict[Run, list[list[float]]] = {plain: [], other: []}
    for turn in range(rounds + 1):
        for run in (plain, other) if turn % 2 else (other, plain):
            loader = run()
            seconds[run].append([timed(consume, loader) for _ in range(2)])
    shown = []
    for epoch in range(2):
        ratios = [
            theirs[epoch] / own[epoch] for theirs, own in zip(seconds[plain][1:], seconds[other][1:], strict=True)
        ]
        shown.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")
    print(f"  {title:<36}first epoch {shown[0]}, second {shown[1]}", flush=True)


def timed(function: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


@contextlib.contextmanager
def slow_stat(folder: Path) -> Iterator[None]:
    """As on a network file system, a `stat` of these files waits, and lets other threads run meanwhile."""
    real, prefix = os.stat, os.fsencode(folder)

    def stat(path: Any, **options: Any) -> os.stat_result:
        if not isinstance(path, int) and os.fsencode(path).startswith(prefix):
            time.sleep(SLOW_STAT_SECONDS)
        return real(path, **options)

    with mock.patch("os.stat", stat):
        yield


def files(scratch: Path, rounds: int) -> None:
    workload = WORKLOADS["imagenet"]
    cut_like_imagenet(scratch / "photos", JPEGS)
    dataset = workload.with_steps(scratch / "photos")

    def run(route: Any, name: str) -> Any:
        return route(CachedDataset(dataset, scratch / name, fuse=True), workload.batch_size, shuffle=True)

    run(DataLoader, "noted").dataset.warm(progress=False)
    with mock.patch.object(Noting, "sources", lambda _: Noted([], [])):
        run(DataLoader, "plain").dataset.warm(progress=False, multiprocessing_context="fork")
    os.sync()
    for title, disk in (("a local disk", contextlib.nullcontext()), ("0.5 ms a stat", slow_stat(scratch / "photos"))):
        print(f"\n{workload.title}, {title}: rates against entries that list no files")
        with disk:
            for name, route in ROUTES.items():
                compare(name, functools.partial(run, route, "plain"), functools.partial(run, route, "noted"), rounds)


def keyed(scratch: Path, rounds: int) -> None:
    def race(title: str, datasets: list[Any], batch_size: int, **options: Any) -> None:
        def run(has_keys: bool) -> Any:
            key = (lambda index: (f"sample-{index}", index % 10)) if has_keys else None
            members = [
                CachedDataset(each, Path(folder, f"{has_keys}-{number}"), key=key, **options)
                for number, each in enumerate(datasets)
            ]
            whole = members[0] if len(members) == 1 else ConcatDataset(members)
            return DataLoader(whole, batch_size, shuffle=True, num_workers=2)

        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            for has_keys in (False, True):
                consume(run(has_keys))
            os.sync()
            compare(title, functools.partial(run, False), functools.partial(run, True), rounds)

    print("\nWith key=, on threads: rates against the same dataset without")
    for name, length, side, batch_size in SIZES:
        race(f"{name}, gathered", [Noise(length, side)], batch_size)
    race(f"{name}, from LMDB", [Noise(length, side)], batch_size, backend="lmdb")
    race(f"{name}, {SHARDS} shards", [Noise(length // SHARDS, side)] * SHARDS, batch_size)
    cut_like_imagenet(scratch / "photos", JPEGS)
    for workload in (WORKLOADS["imagenet"], WORKLOADS["cifar"]):
        race(f"{workload.title}, fused", [workload.with_steps(scratch / "photos")], workload.batch_size, fuse=True)


class Listed:
    """Lists its samples as an `ImageFolder` does."""

    def __init__(self, length: int) -> None:
        self.samples = [(f"/data/train/n{index % 1000:08}/{index}.JPEG", index % 1000) for index in range(length)]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> int:
        return self.samples[index][1]


def resolving(scratch: Path, rounds: int) -> None:
    print("\nWrapping a list of paths and labels")
    for length in (10**6, 10**7):
        dataset = Listed(length)
        plain = timed(CachedDataset, dataset, scratch / f"plain-{length}")
        with_keys = timed(CachedDataset, dataset, scratch / f"keyed-{length}", key=dataset.samples.__getitem__)
        print(f"  {length:>10,} samples: {with_keys:.1f} s with key=, {plain:.1f} s without")


def main() -> None:
    parts = {each.__name__: each for each in (files, keyed, resolving)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.changing", description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
