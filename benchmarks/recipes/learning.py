"""Trains a small network on scikit-learn's handwritten digits, with and without `fuse`, and compares accuracies."""

from __future__ import annotations

import statistics
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset
from torchvision import transforms

from worker_cache import CachedDataset, DataLoader

SEEDS, EPOCHS, TRAINING_SAMPLES, SIDE = range(8), 15, 1200, 16
CROPS = [transforms.RandomResizedCrop(SIDE, scale=(0.6, 1)), transforms.RandomCrop(SIDE, padding=1)]
FLOATS = [transforms.ToTensor(), transforms.Normalize(0.3, 0.4)]
RECIPES = {
    "crops": [*CROPS, *FLOATS],
    "crops, RandAugment and erasing": [*CROPS, transforms.RandAugment(), *FLOATS, transforms.RandomErasing(0.25)],
}


class Digits(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, part: slice, steps: list[Any]) -> None:
        digits = load_digits()
        self.images, self.labels = (digits.images[part] * 255 / 16).astype(np.uint8), digits.target[part].tolist()
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def accuracy(steps: list[Any], seed: int, *, fuse: bool) -> float:
    """Both networks are tested on torchvision's own pixels."""
    torch.manual_seed(seed)
    blocks = [(nn.Conv2d(*channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for channels in ((1, 16), (16, 32))]
    network = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(32 * (SIDE // 4) ** 2, 10))
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    with CachedDataset(Digits(slice(TRAINING_SAMPLES), steps), fuse=fuse) as train:
        loader = DataLoader(train, batch_size=50, shuffle=True)
        for _ in range(EPOCHS):
            for images, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(network(images), labels).backward()
                optimizer.step()
            schedule.step()
        if fuse and loader.stats().route != "fused":
            raise SystemExit(f"the recipe was not fused: {loader.stats().reason}")
    test = Digits(slice(TRAINING_SAMPLES, None), [transforms.Resize(SIDE), *FLOATS])
    images, labels = next(iter(DataLoader(test, batch_size=len(test))))
    return float((network(images).argmax(1) == labels).float().mean())


def main() -> None:
    for name, steps in RECIPES.items():
        for fuse in (False, True):
            scores = [accuracy(steps, seed, fuse=fuse) for seed in SEEDS]
            print(f"{name}, fuse={fuse}: {statistics.mean(scores):.1%} ({min(scores):.1%}-{max(scores):.1%})")


if __name__ == "__main__":
    main()
