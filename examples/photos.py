"""Time epochs over JPEG photographs, or over your own folder of images, without and with the cache.

Run it from the root of the repository:

    python -m examples.photos [FOLDER]
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import Dataset

from benchmarks.photos import JpegFolder, cut_jpegs
from worker_cache import CachedDataset, DataLoader

PHOTOS, SIZE, BATCH_SIZE, WORKERS = 1024, 224, 64, 2


def loader_for(kind: type[torch.utils.data.DataLoader], dataset: Dataset) -> torch.utils.data.DataLoader:
    order = torch.Generator().manual_seed(0)
    return kind(dataset, batch_size=BATCH_SIZE, shuffle=True, num_workers=WORKERS, generator=order)


def seconds_for(loader: torch.utils.data.DataLoader) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def compare(photos: JpegFolder) -> None:
    print(f"{len(photos)} images at {SIZE} x {SIZE}, batches of {BATCH_SIZE}, {WORKERS} workers\n")
    with CachedDataset(photos) as cached:
        plain, fast = loader_for(torch.utils.data.DataLoader, photos), loader_for(DataLoader, cached)
        print(f"{'epoch':<10}{'seconds':>9}{'samples/s':>12}{'speed-up':>10}")
        times = []
        for name, loader in (("uncached", plain), ("filling", fast), ("warm", fast), ("warm", fast)):
            times.append(seconds := seconds_for(loader))
            print(f"{name:<10}{seconds:>9.3f}{len(photos) / seconds:>12,.0f}{times[0] / seconds:>9.1f}x")
        print(f"\n{cached.stats()}")

        # A pass of its own, so that comparing is not timed and a large folder need not fit in memory.
        plain, fast = loader_for(torch.utils.data.DataLoader, photos), loader_for(DataLoader, cached)
        for expected, batch in zip(plain, fast, strict=True):
            if not all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(expected, batch, strict=True)):
                sys.exit("FAILED: cached batches equal uncached ones")
        print("ok: cached batches equal uncached ones")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.photos", description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="your own images; sub-folders are searched too")
    folder = parser.parse_args().folder
    if folder is None:
        with tempfile.TemporaryDirectory() as scratch:
            cut_jpegs(scratch, PHOTOS, SIZE)
            compare(JpegFolder(scratch, SIZE))
        return
    if not folder.is_dir():
        sys.exit(f"error: {folder} is not a folder" if folder.exists() else f"error: {folder} does not exist")
    try:
        photos = JpegFolder(folder, SIZE)
    except FileNotFoundError as error:
        sys.exit(f"error: {error}")
    compare(photos)


if __name__ == "__main__":
    main()
