"""pfio's MultiprocessFileCache, holding NumPy arrays pickled with protocol 5."""

from __future__ import annotations

import pickle
from pathlib import Path
from unittest import mock

from pfio.cache import MultiprocessFileCache

from ..decoded import Decoded, to_sample
from ..workloads import Sample
from .base import Contestant


class Pfio(Contestant):
    def fill(self, decoded: Decoded, folder: Path) -> None:
        self.cache = MultiprocessFileCache(len(decoded), dir=str(folder))
        # pfio syncs after every sample, which only makes the untimed fill long.
        with mock.patch("os.fsync", lambda descriptor: None):
            for index, values in enumerate(decoded.all_arrays()):
                self.cache.put(index, pickle.dumps(values, protocol=5))

    def read(self, index: int) -> Sample:
        return to_sample(pickle.loads(self.cache.get(index)), self.workload)
