"""Time and memory as a cache grows, and as ranks and workers are added."""

from __future__ import annotations

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.cold import bytes_read
from benchmarks.timing import Noise, consume
from worker_cache import CachedDataset, DataLoader

#: Samples, side, batch size and store.
GROWTH = (
    (100_000, 32, 256, "mmap"),
    (1_000_000, 32, 256, "mmap"),
    (100_000, 8, 256, "lmdb"),
    (1_000_000, 8, 256, "lmdb"),
    (4_000, 224, 64, "mmap"),
    (40_000, 224, 64, "mmap"),
)


def apart(function: Callable[..., Any], *arguments: Any) -> None:
    """In a new interpreter, so that no earlier figure leaves memory or open caches behind."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def private_megabytes(pid: int | str = "self") -> float:
    """Anonymous memory: mapped pages of the cache are not private, whoever else has them at the moment."""
    match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) / 1000 if match else 0.0


def timed(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def fill(folder: str, length: int, side: int, backend: str) -> None:
    CachedDataset(Noise(length, side), folder, backend=backend).warm(progress=False, multiprocessing_context="fork")
    os.sync()  # or the write-back would run beside the timed epochs


def grow(folder: str, length: int, side: int, batch_size: int, backend: str) -> None:
    before, start = private_megabytes(), time.perf_counter()
    dataset = CachedDataset(Noise(length, side), folder, backend=backend)
    dataset[length - 1]
    opening = time.perf_counter() - start
    options = {"batch_size": batch_size, "shuffle": True, "num_workers": 2, "multiprocessing_context": "fork"}
    gathered = DataLoader(dataset, **options)
    read = bytes_read()
    first, *later = (timed(lambda: consume(gathered)) for _ in range(4))
    read = bytes_read() - read
    parent = private_megabytes() - before
    dataset.transform = tuple
    workers = DataLoader(dataset, persistent_workers=True, **{**options, "multiprocessing_context": "spawn"})
    through_workers = min(timed(lambda: consume(workers)) for _ in range(2))
    worker = max(private_megabytes(child.pid) for child in psutil.Process().children())
    micros = (f"{seconds / length * 1e6:6.2f} µs" for seconds in (first, statistics.median(later), through_workers))
    print(
        f"{backend} {length:>9,} of {side:>3} px {dataset.stats().size / 1e9:5.2f} GB  {opening:5.2f} s  "
        f"{'  '.join(micros)}  {parent:5.0f} MB  {worker:5.0f} MB  {read / 1e6:5.0f} MB"
    )


def rank(folder: str, ready: Any) -> None:
    dataset = CachedDataset(Noise(4_000, 224), folder)
    consume(DataLoader(dataset, 64, shuffle=True, num_workers=2))
    dataset.transform = tuple
    loader = DataLoader(dataset, 64, shuffle=True, num_workers=2, persistent_workers=True)
    consume(loader)
    ready.wait()
    ready.wait()


def ranks(folder: str) -> None:
    multiprocessing.set_start_method("fork", force=True)
    for count in (1, 4):
        ready = multiprocessing.Barrier(count + 1, timeout=300)
        processes = [multiprocessing.Process(target=rank, args=(folder, ready)) for _ in range(count)]
        for process in processes:
            process.start()
        ready.wait()
        maps = [each for child in psutil.Process().children(recursive=True) for each in child.memory_maps()]
        ready.wait()
        for process in processes:
            process.join()
        data = sum(each.pss for each in maps if each.path.startswith(folder))
        rest = sum(each.pss for each in maps) - data
        print(f"{count} ranks of 2 workers, PSS: cache {data / 1e6:.0f} MB, all else {rest / 1e6:.0f} MB")


class Paths(Noise):
    def __init__(self, make: Callable[[str], object]) -> None:
        super().__init__(1_000_000, 1)
        self.samples = [(make(f"/data/train/class{i % 1000}/image{i}.jpg"), i % 1000) for i in range(self.length)]


def wrapping() -> None:
    for kind in (str, Path):
        source = Paths(kind)
        print(f"wrapping a million ({kind.__name__}, label) pairs: {timed(lambda s=source: CachedDataset(s)):.2f} s")


def main() -> None:
    print("store, samples, size; open and read one; per sample: first epoch, later ones, through workers;")
    print("private memory: added to the trainer, and in a spawned worker; read from disk by the gathered epochs")
    for length, side, batch_size, backend in GROWTH:
        with tempfile.TemporaryDirectory() as folder:
            apart(fill, folder, length, side, backend)
            apart(grow, folder, length, side, batch_size, backend)
    with tempfile.TemporaryDirectory() as folder:
        apart(fill, folder, 4_000, 224, "mmap")
        apart(ranks, folder)
    apart(wrapping)


if __name__ == "__main__":
    main()
