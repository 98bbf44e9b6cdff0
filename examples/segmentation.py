"""Segmentation as research code writes it: `__getitem__` draws one crop and one flip for an image and its mask.

Nothing in the dataset changes. It runs on every read, and the PNG files that it opens are decoded only once.

    python -m examples.segmentation
"""

from __future__ import annotations

import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import Dataset
from torchvision.transforms import functional

from examples.comparison import compare
from worker_cache import CachedDataset, DataLoader

SCENES, WIDTH, HEIGHT, CROP, CLASSES = 48, 1024, 512, 256, 5


def write_scenes(folder: Path) -> None:
    rng = np.random.default_rng(0)
    colours = rng.integers(0, 224, (CLASSES, 3), np.uint8)
    for number in range(SCENES):
        mask = Image.new("L", (WIDTH, HEIGHT))
        for label in range(1, CLASSES):
            ImageDraw.Draw(mask).circle(tuple(rng.integers((WIDTH, HEIGHT)).tolist()), 150, label)
        pixels = colours[np.asarray(mask)] + rng.integers(0, 32, (HEIGHT, WIDTH, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}-image.png", compress_level=1)
        mask.save(folder / f"{number}-mask.png")


class Scenes(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __len__(self) -> int:
        return SCENES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = Image.open(self.folder / f"{index}-image.png").convert("RGB")
        mask = Image.open(self.folder / f"{index}-mask.png")
        top, left = random.randint(0, HEIGHT - CROP), random.randint(0, WIDTH - CROP)
        image, mask = (functional.crop(each, top, left, CROP, CROP) for each in (image, mask))
        if random.random() < 0.5:
            image, mask = functional.hflip(image), functional.hflip(mask)
        return functional.to_tensor(image), functional.pil_to_tensor(mask)[0].long()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(Path(folder))
        scenes = Scenes(Path(folder))
        options = {"batch_size": 8, "shuffle": True, "num_workers": 2}
        compare(DataLoader(scenes, **options), DataLoader(CachedDataset(scenes), **options))


if __name__ == "__main__":
    main()
