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


def filling(dataset: CachedDataset) -> None:
    consume(DataLoader(dataset, 64, shuffle=True, num_workers=2))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cut_jpegs(folder, PHOTOS, 224)
        source = JpegFolder(folder)
        mmap, lmdb = (CachedDataset(source, backend=backend) for backend in ("mmap", "lmdb"))
        contestants = {
            "uncached, torch's loader": functools.partial(uncached, source, torch.utils.data.DataLoader),
            "uncached, our loader": functools.partial(uncached, source, DataLoader),
            "filling, mmap": functools.partial(filling, mmap),
            "filling, lmdb": functools.partial(filling, lmdb),
        }
        seconds = race(contestants, 9, between=lambda: (mmap.clear(), lmdb.clear()))
        report(f"One epoch over {PHOTOS:,} JPEGs of 224 px, 2 workers", seconds, PHOTOS)
    with tempfile.TemporaryDirectory() as folder:
        cut_jpegs(folder, 400, 1024)
        slow = CachedDataset(JpegFolder(folder))
        scaling = {f"warm({count})": functools.partial(slow.warm, count, progress=False) for count in (1, 2)}
        report("warm() over 400 JPEGs of 1024 px", race(scaling, 5, between=slow.clear), 400)


if __name__ == "__main__":
    main()
