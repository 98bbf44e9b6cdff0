"""What filling costs beside an uncached epoch, and how `warm()` scales."""

from __future__ import annotations

import functools
import multiprocessing
import tempfile

import torch

from benchmarks.photos import JpegFolder, cut_jpegs
from benchmarks.timing import consume, race, report
from worker_cache import CachedDataset, DataLoader


def uncached(source: JpegFolder, loader: type[torch.utils.data.DataLoader]) -> None:
    consume(loader(source, 64, shuffle=True, num_workers=2))


def filling(dataset: CachedDataset) -> None:
    consume(DataLoader(dataset, 64, shuffle=True, num_workers=2))


def first_epoch(count: int, size: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        cut_jpegs(folder, count, size)
        source = JpegFolder(folder)
        mmap, lmdb = (CachedDataset(source, backend=backend) for backend in ("mmap", "lmdb"))
        contestants = {
            "uncached, torch's loader": functools.partial(uncached, source, torch.utils.data.DataLoader),
            "uncached, our loader": functools.partial(uncached, source, DataLoader),
            "filling, mmap": functools.partial(filling, mmap),
            "filling, lmdb": functools.partial(filling, lmdb),
        }
        seconds = race(contestants, 15, between=lambda: (mmap.clear(), lmdb.clear()))
        report(f"One epoch over {count:,} JPEGs of {size} px, decoded to 224 px, 2 workers", seconds, count)


def decode_share(source: JpegFolder, first: int, step: int) -> None:
    for index in range(first, len(source), step):
        source[index]


def only_decode(source: JpegFolder, count: int) -> None:
    processes = [multiprocessing.Process(target=decode_share, args=(source, first, count)) for first in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def warming(count: int, size: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        cut_jpegs(folder, count, size)
        dataset = CachedDataset(JpegFolder(folder))
        scaling = {f"warm({workers})": functools.partial(dataset.warm, workers, progress=False) for workers in (1, 2)}
        report(f"warm() over {count} JPEGs of {size} px", race(scaling, 7, between=dataset.clear), count)
        control = {f"{each} processes": functools.partial(only_decode, dataset.dataset, each) for each in (1, 2)}
        report("How the machine scales: the same decoding, with nothing stored or sent", race(control, 7), count)


if __name__ == "__main__":
    first_epoch(2_000, 224)
    first_epoch(640, 448)
    warming(400, 1024)
