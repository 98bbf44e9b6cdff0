"""litdata: uncompressed local chunks of tensors, under its own loader.

It keeps its default shuffle, of chunks and of blocks inside them, which is weaker and cheaper than everyone else's.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from pathlib import Path

from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache

from ..augment import Augment
from ..decoded import Decoded
from ..workloads import Batch
from .base import Contestant

# litdata wraps the bytes that it read in tensors, and nothing here writes to them.
warnings.filterwarnings("ignore", "The given buffer is not writable")

# A worker reads whole chunks, so there have to be enough to share out evenly.
_CHUNKS = 8


class LitData(Contestant):
    def fill(self, decoded: Decoded, folder: Path) -> None:
        self.folder = folder
        # The writer behind `litdata.optimize`, without the processes that it would spawn.
        cache = Cache(str(folder), chunk_size=len(decoded) // _CHUNKS)
        for index in range(len(decoded)):
            cache[index] = decoded[index]
        cache.done()
        cache.merge()

    def loader(self, workers: int, augment: Augment | None) -> Iterable[Batch]:
        transform = {"transform": augment} if augment else {}
        # By default it deserialises a window of rows around each one, which under a shuffle is mostly wasted.
        dataset = StreamingDataset(str(self.folder), shuffle=True, batch_decode=0, **transform)
        return StreamingDataLoader(dataset, **self.arguments(workers, augment))
