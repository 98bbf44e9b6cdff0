"""diskcache, holding NumPy arrays pickled with protocol 5, with no eviction and SQLite's whole file mapped."""

from __future__ import annotations

from pathlib import Path

from diskcache import Cache

from ..decoded import Decoded, to_sample
from ..workloads import Sample
from .base import Contestant


class DiskCache(Contestant):
    def fill(self, decoded: Decoded, folder: Path) -> None:
        self.cache = Cache(str(folder), eviction_policy="none", disk_pickle_protocol=5, sqlite_mmap_size=2**30)
        with self.cache.transact():
            for index, values in enumerate(decoded.all_arrays()):
                self.cache[index] = values
        # Closing folds the write-ahead log into the database. The next read opens it again.
        self.cache.close()

    def read(self, index: int) -> Sample:
        return to_sample(self.cache[index], self.workload)
