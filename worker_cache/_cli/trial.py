"""The program that `doctor` runs: it fills a tiny cache in the given folder, and reads it back in both ways."""

from __future__ import annotations

import sys

import torch

from worker_cache._datasets.map_style import CachedDataset
from worker_cache._loader.data_loader import DataLoader

_SAMPLES = 8


class Squares:
    """A batch of these is large enough to travel through shared memory."""

    def __len__(self) -> int:
        return _SAMPLES

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((64, 64), index)


def main(cache_dir: str) -> None:
    expected = torch.stack([Squares()[index] for index in range(_SAMPLES)])
    with CachedDataset[torch.Tensor](Squares(), cache_dir) as dataset:
        dataset.warm(1, progress=False)
        # With a transform the batches come through a worker, and without one straight from the cache.
        for dataset.transform in (torch.clone, None):
            batches = list(DataLoader(dataset, batch_size=4, num_workers=1))
            if not torch.equal(torch.cat(batches), expected):
                sys.exit("the samples came back wrong")
        if dataset.stats().misses:
            sys.exit("the samples were not stored")


if __name__ == "__main__":
    main(sys.argv[1])
