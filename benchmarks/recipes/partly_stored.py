"""The ImageNet recipe with `fuse=True` where less is stored, or where workers have to help."""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import torch
from torchvision import transforms

from benchmarks.photos import cut_like_imagenet
from benchmarks.recipes import chart, epochs, with_ffcv, with_turboloader
from benchmarks.recipes.workloads import JPEGS, WORKLOADS
from benchmarks.timing import race, report

NO_CACHE, ALL, MOST, QUARTER = "No cache", "All stored", "90% stored", "25% stored"
FIRST, COLLATED = "The first epoch, which fills", "All stored, with a collate_fn"
RESIZED, HALF_RESIZED = "Resize(256), all stored", "Resize(256), 50% stored"
#: An epoch, what it is held against, and the ratio of rates that is wanted.
TARGETS = (
    (MOST, ALL, 0.55),
    (QUARTER, NO_CACHE, 2.3),
    (QUARTER, "TurboLoader, from JPEG", 1),
    (FIRST, NO_CACHE, 1.5),
    (COLLATED, NO_CACHE, 7),
)


def measure(scratch: Path, rounds: int) -> None:
    workload = WORKLOADS["imagenet"]
    cut_like_imagenet(scratch / "photos", JPEGS)
    dataset, size = workload.with_steps(scratch / "photos"), workload.batch_size
    resized = workload.dataset(scratch / "photos", transforms.Compose([transforms.Resize(256), dataset.transform]))
    bare = workload.dataset(scratch / "photos", None)
    first_epoch, clear = epochs.filling(dataset, scratch / "first", size)
    plain = torch.utils.data.DataLoader(dataset, **epochs.loader_options(size))
    contestants = {
        NO_CACHE: functools.partial(epochs.read, plain, JPEGS),
        ALL: epochs.stored(dataset, scratch / "all", size),
        COLLATED: epochs.stored(dataset, scratch / "all", size, collate_fn=epochs.stack),
        MOST: epochs.stored(dataset, scratch / "most", size, 0.9),
        QUARTER: epochs.stored(dataset, scratch / "quarter", size, 0.25),
        RESIZED: epochs.stored(resized, scratch / "resized", size),
        HALF_RESIZED: epochs.stored(resized, scratch / "half-resized", size, 0.5),
        FIRST: first_epoch,
    }
    peers = with_turboloader.loaders(dataset, scratch, size, epochs.WORKERS)
    peers["FFCV, from JPEG"] = with_ffcv.loader("imagenet", bare, scratch / "ffcv", size, epochs.WORKERS, "jpg")
    for name, loader in peers.items():
        contestants[name] = functools.partial(epochs.read, loader, JPEGS)
    seconds = race(contestants, rounds, between=clear)
    report(f"{workload.title}, batch {size}", seconds, JPEGS)
    chart.save("partly_stored", seconds, JPEGS)
    print()
    for folder in ("photos", "all", "most", "quarter", "resized", "half-resized"):
        used = sum(path.stat().st_size for path in (scratch / folder).rglob("*") if path.is_file())
        print(f"  {folder}: {used / JPEGS / 1e3:,.0f} kB for each photograph")
    for ours, other, wanted in TARGETS:
        ratio = statistics.median(theirs / own for own, theirs in zip(seconds[ours], seconds[other], strict=True))
        print(f"  {ours} against {other}: {ratio:.2f}, wanted {wanted}: {'met' if ratio >= wanted else 'MISSED'}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes.partly_stored", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), rounds)


if __name__ == "__main__":
    main()
