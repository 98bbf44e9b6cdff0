"""A shuffled epoch with nothing in the page cache, against plain `preadv` in the same order."""

from __future__ import annotations

import ctypes
import functools
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.timing import SIZES, Noise, consume, report
from worker_cache import CachedDataset, DataLoader

_MADV_DONTNEED = 4


def evict(folder: Path) -> None:
    """Drop the folder's files from the page cache. Pages that this process maps have to be unmapped first."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(folder) in line and not line.endswith("lock.mdb"):
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), _MADV_DONTNEED)
    for path in folder.glob("*/*/*"):
        if not path.name.startswith("lock"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read() -> int:
    return 512 * sum(resource.getrusage(who).ru_inblock for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def plain(path: Path, order: list[int], batch_size: int) -> None:
    size = path.stat().st_size // len(order)
    with path.open("rb") as file:
        for start in range(0, len(order), batch_size):
            for row, index in zip(
                np.empty((batch_size, size), np.uint8), order[start : start + batch_size], strict=False
            ):
                os.preadv(file.fileno(), [row], index * size)


def measure(folder: Path, name: str, length: int, side: int, batch_size: int) -> None:
    order = np.random.default_rng(0).permutation(length).tolist()
    contestants: dict[str, Callable[[], object]] = {}
    kinds = (("mmap", "gathered", None), ("mmap", "through workers", tuple), ("lmdb", "gathered", None))
    for backend, how, transform in kinds:
        dataset = CachedDataset(
            Noise(length, side), folder / backend, backend=backend, transform=transform, fingerprint=name
        )
        dataset.warm(1, progress=False)
        contestants.setdefault("plain preadv", functools.partial(plain, dataset.path / "data", order, batch_size))
        loader = DataLoader(dataset, batch_size, sampler=order, num_workers=2)
        contestants[f"{backend}, {how}"] = functools.partial(consume, loader)
    seconds: dict[str, list[float]] = {label: [] for label in contestants}
    read: dict[str, list[int]] = {label: [] for label in contestants}
    for _ in range(5):
        for label, run in contestants.items():
            evict(folder)
            before, start = bytes_read(), time.perf_counter()
            run()
            seconds[label].append(time.perf_counter() - start)
            read[label].append(bytes_read() - before)
    report(f"{length:,} of {name}, cold page cache", seconds, length)
    for label, counts in read.items():
        print(f"  {label:<34}read {statistics.median(counts) / (length * 3 * side**2):.2f}x the bytes served")


def main() -> None:
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder).resolve(), *size)


if __name__ == "__main__":
    main()
