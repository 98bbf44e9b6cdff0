"""What filling costs beside an uncached epoch, and how `warm()` scales."""

from __future__ import annotations

import functools
import tempfile

import torch

from benchmarks.photos import JpegFolder, cut_jpegs
from benchmarks.timing import consume, race, report
from worker_cache import CachedDataset, DataLoader

PHOTOS = 2_000


def uncached(source: JpegFolder, loader: type[torch.utils.data.DataLoader]) -> None:
    consume(loader(source, 64, shuffle=True, num_workers=2))


def filling(source: JpegFolder, backend: str) -> None:
    with CachedDataset(source, backend=backend) as dataset:
        consume(DataLoader(dataset, 64, shuffle=True, num_workers=2))


def warm(source: JpegFolder, workers: int) -> None:
    with CachedDataset(source) as dataset:
        dataset.warm(workers, progress=False)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cut_jpegs(folder, PHOTOS, 224)
        source = JpegFolder(folder)
        contestants = {
            "uncached, torch's loader": functools.partial(uncached, source, torch.utils.data.DataLoader),
            "uncached, our loader": functools.partial(uncached, source, DataLoader),
            "filling, mmap": functools.partial(filling, source, "mmap"),
            "filling, lmdb": functools.partial(filling, source, "lmdb"),
        }
        report(f"One epoch over {PHOTOS:,} JPEGs of 224 px, 2 workers", race(contestants, 7), PHOTOS)
    with tempfile.TemporaryDirectory() as folder:
        cut_jpegs(folder, 400, 1024)
        scaling = {f"warm({count})": functools.partial(warm, JpegFolder(folder), count) for count in (1, 2)}
        report("warm() over 400 JPEGs of 1024 px", race(scaling, 3), 400)


if __name__ == "__main__":
    main()
