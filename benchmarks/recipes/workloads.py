"""Each recipe's data and its steps, in the spelling of torchvision's v1 and v2."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

JPEGS = 2048
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Cifar(Dataset[tuple[Any, int]]):
    """Noise, held and served as torchvision's CIFAR10 holds and serves its images."""

    def __init__(self, transform: Callable[[Any], Any] | None) -> None:
        self.data = np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8)
        self.targets = [index % 10 for index in range(len(self.data))]
        self.transform = transform

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = Image.fromarray(self.data[index])
        return image if self.transform is None else self.transform(image), self.targets[index]


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    batch_size: int
    #: Given `transforms` or `transforms.v2`, the steps before the conversion to floats.
    first_steps: Callable[[ModuleType], list[Any]]
    reads_jpegs: bool = True

    def dataset(self, jpegs: Path, transform: Callable[[Any], Any] | None) -> Any:
        return ImageFolder(jpegs, transform) if self.reads_jpegs else Cifar(transform)

    def with_steps(self, jpegs: Path) -> Any:
        """The dataset with the whole recipe, as v1 spells it."""
        floats = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
        return self.dataset(jpegs, v1.Compose([*self.first_steps(v1), *floats]))


WORKLOADS = {
    "imagenet": Workload("ImageNet recipe", 64, lambda t: [t.RandomResizedCrop(224), t.RandomHorizontalFlip()]),
    "cifar": Workload(
        "CIFAR recipe", 256, lambda t: [t.RandomCrop(32, padding=4), t.RandomHorizontalFlip()], reads_jpegs=False
    ),
    "validation": Workload("Validation recipe", 64, lambda t: [t.Resize(256), t.CenterCrop(224)]),
}
