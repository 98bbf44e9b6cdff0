"""The ImageNet recipe as TurboLoader's own examples write it, from an archive of the JPEGs and over raw pixels."""

from __future__ import annotations

import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import turboloader

#: Its raw files hold squares of one size. These have as many pixels as a photograph of 500x375.
_RAW_SIDE = 433


class Epochs:
    """It has no labels, so those are looked up by the indices that it gives."""

    def __init__(self, path: Path, labels: list[int], batch_size: int, workers: int, **options: Any) -> None:
        self._labels, self._epoch = torch.tensor(labels), 0
        self._loader = turboloader.DataLoader(
            str(path),
            batch_size=batch_size,
            num_workers=workers,
            image_size=224,
            output_format="pytorch",
            transform=turboloader.ImageNetNormalize(),
            shuffle=True,
            train_aug=True,
            **options,
        )

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        self._epoch += 1
        self._loader.set_epoch(self._epoch)
        for images, details in self._loader:
            yield torch.as_tensor(images), self._labels[torch.as_tensor(details["indices"], dtype=torch.int64)]


def loaders(photos: Any, folder: Path, batch_size: int, workers: int) -> dict[str, Epochs]:
    """`photos` is an `ImageFolder`."""
    archive, raw = folder / "photos.tar", folder / "photos.tbl"
    with tarfile.open(archive, "w") as files:
        for number, (path, _) in enumerate(photos.samples):
            files.add(path, f"{number:07d}.jpg")
    turboloader.preprocess_to_tbl(str(archive), raw, _RAW_SIDE, num_workers=workers)
    return {
        "TurboLoader, raw pixels": Epochs(raw, photos.targets, batch_size, workers),
        "TurboLoader, from JPEG": Epochs(archive, photos.targets, batch_size, workers),
        "TurboLoader, JPEG, antialiased": Epochs(archive, photos.targets, batch_size, workers, antialias=True),
    }
