"""Filling a cache with a frozen encoder's features, against a plain batched pass."""

from __future__ import annotations

import tempfile

import torch

from benchmarks.photos import JpegFolder, cut_jpegs
from benchmarks.timing import race, report
from examples.frozen_encoder import BATCH_SIZE, PHOTOS, SIZE, Features
from worker_cache import CachedDataset, DataLoader


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cut_jpegs(folder, PHOTOS, SIZE)
        source = Features(JpegFolder(folder, SIZE), pretrained=False)

        def fill(*, by_warming: bool) -> None:
            with CachedDataset(source, decode_batch=BATCH_SIZE) as features:
                if by_warming:
                    features.warm(0, progress=False)
                else:
                    list(DataLoader(features, batch_size=BATCH_SIZE))

        contestants = {
            "a plain batched pass": lambda: list(torch.utils.data.DataLoader(source, batch_size=BATCH_SIZE)),
            "wrapping and warm(0)": lambda: fill(by_warming=True),
            "wrapping and a first epoch": lambda: fill(by_warming=False),
        }
        report(f"ResNet-18 on {PHOTOS:,} JPEGs of {SIZE} px, batch {BATCH_SIZE}", race(contestants, 7), PHOTOS)


if __name__ == "__main__":
    main()
