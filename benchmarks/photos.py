"""JPEG files cut from real photographs, and a dataset that decodes any folder of images."""

from __future__ import annotations

import os
import random
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset

# The colour photographs inside scikit-image's wheel. Its other images are grey, drawn, or downloaded on first use.
_PHOTOGRAPHS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "retina.jpg",
    "rocket.jpg",
)
_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})


def _photographs(folder: str | os.PathLike[str]) -> list[tuple[Path, Image.Image]]:
    """Each photograph, with the sub-folder for its class."""
    photos = []
    for name in _PHOTOGRAPHS:
        with (files("skimage") / "data" / name).open("rb") as file:
            photos.append((Path(folder, Path(name).stem), Image.open(file).convert("RGB")))
    return photos


def cut_like_imagenet(folder: str | os.PathLike[str], count: int) -> None:
    """Write seeded JPEGs of about 500x375 pixels, all of different sizes, and a quarter of them upright."""
    photos, rng = _photographs(folder), random.Random(0)
    for number in range(count):
        class_folder, photo = photos[number % len(photos)]
        size = (rng.randint(460, 540), rng.randint(335, 415))[:: -1 if rng.random() < 0.25 else 1]
        crop = ImageOps.fit(photo, size, bleed=rng.uniform(0, 0.1), centering=(rng.random(), rng.random()))
        class_folder.mkdir(parents=True, exist_ok=True)
        crop.save(class_folder / f"{number:07d}.jpg", quality=90)


def cut_jpegs(folder: str | os.PathLike[str], count: int, size: int) -> list[Path]:
    """Write `count` square JPEGs of `size` pixels, in one sub-folder per photograph, and return their paths.

    The crops are seeded, so the same arguments give the same files.
    """
    photos, rng = _photographs(folder), random.Random(0)
    paths = []
    for number in range(count):
        class_folder, photo = photos[number % len(photos)]
        # Near the output size, a crop keeps the photograph's detail, which is what a JPEG costs to decode.
        longest = min(*photo.size, 2 * size)
        side = rng.randint(min(size, longest * 3 // 4), longest)
        left, top = rng.randint(0, photo.width - side), rng.randint(0, photo.height - side)
        crop = photo.resize((size, size), Image.Resampling.BILINEAR, box=(left, top, left + side, top + side))
        class_folder.mkdir(parents=True, exist_ok=True)
        path = class_folder / f"{number:07d}.jpg"
        crop.save(path, quality=90)
        paths.append(path)
    return paths


class JpegFolder(Dataset[tuple[torch.Tensor, int]]):
    """Every image under `folder`, in sorted order, as (uint8 tensor of 3 x `size` x `size`, label).

    The label is the index in `classes` of the sub-folder that holds the image.
    """

    def __init__(self, folder: str | os.PathLike[str], size: int = 224) -> None:
        root = Path(folder)
        paths = sorted(path for path in root.rglob("*") if path.suffix.lower() in _SUFFIXES and path.is_file())
        if not paths:
            raise FileNotFoundError(f"no images under {root}")
        names = [path.parent.relative_to(root).as_posix() for path in paths]
        self.size = size
        self.paths = [str(path) for path in paths]
        self.classes = sorted(set(names))
        label_of = {name: label for label, name in enumerate(self.classes)}
        self.labels = [label_of[name] for name in names]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self.paths[index]) as file:
            image = ImageOps.fit(file.convert("RGB"), (self.size, self.size), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy()), self.labels[index]
