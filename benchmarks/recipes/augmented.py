"""Today's recipes: policies, erasing, MixUp, two views and masks. Warm shuffled epochs, against no cache."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm.data
import torch
from PIL import Image
from torch.utils.data import Dataset, default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.photos import cut_like_imagenet
from benchmarks.recipes import chart, epochs
from benchmarks.recipes.workloads import JPEGS, MEAN, STD
from benchmarks.timing import race, report
from worker_cache import CachedDataset, DataLoader

BATCH_SIZE, CLASSES = 64, 1000
NO_CACHE, FUSED, FFCV = "No cache", "worker_cache, fuse=True", "FFCV, raw pixels"


def timms(jpegs: Path) -> Any:
    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return ImageFolder(jpegs, timm.data.create_transform(224, is_training=True, interpolation="bicubic", **policy))


def torchvisions(jpegs: Path) -> Any:
    policy = v1.TrivialAugmentWide(interpolation=v1.InterpolationMode.BILINEAR)
    floats = [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.Normalize(MEAN, STD)]
    steps = [v1.RandomResizedCrop(176), v1.RandomHorizontalFlip(), policy, *floats, v1.RandomErasing(0.1)]
    return ImageFolder(jpegs, v1.Compose(steps))


_MIXING = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=CLASSES), v2.CutMix(alpha=1.0, num_classes=CLASSES)])


def mixed(samples: list[Any]) -> Any:
    return _MIXING(*default_collate(samples))


class TwoViews:
    def __init__(self, steps: Callable[[Any], Any]) -> None:
        self.steps = steps

    def __call__(self, image: Any) -> list[Any]:
        return [self.steps(image), self.steps(image)]


def simclr(jpegs: Path) -> Any:
    colour = [v1.RandomApply([v1.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8), v1.RandomGrayscale(0.2)]
    blur, floats = v1.RandomApply([v1.GaussianBlur(23)], 0.5), [v1.ToTensor(), v1.Normalize(MEAN, STD)]
    steps = v1.Compose([v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), *colour, blur, *floats])
    return ImageFolder(jpegs, TwoViews(steps))


class Segments(Dataset[Any]):
    """Each photograph with a PNG of 21 classes, which are bands of its brightness."""

    def __init__(self, jpegs: Path) -> None:
        self.paths = sorted(jpegs.rglob("*.jpg"))
        self.masks = jpegs.with_name("masks")
        self.masks.mkdir(exist_ok=True)
        for path in self.paths:
            with Image.open(path) as photo:
                coarse = photo.convert("L").reduce(16).resize(photo.size, Image.Resampling.BICUBIC)
            Image.fromarray(np.asarray(coarse) // 12).save(self.masks / f"{path.stem}.png")
        floats = v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True)
        steps = [v2.ToImage(), v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), floats, v2.Normalize(MEAN, STD)]
        self.transforms = v2.Compose(steps)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        path = self.paths[index]
        mask = tv_tensors.Mask(Image.open(self.masks / f"{path.stem}.png"))
        return self.transforms(Image.open(path).convert("RGB"), mask)


def jitter(jpegs: Path) -> Any:
    """The richest recipe for which FFCV has all the steps."""
    cutout = v1.RandomErasing(1, scale=(64**2 / 224**2,) * 2, ratio=(1, 1))
    steps = [v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), v1.ColorJitter(0.4, 0.4, 0.4)]
    return ImageFolder(jpegs, v1.Compose([*steps, v1.ToTensor(), cutout, v1.Normalize(MEAN, STD)]))


@dataclasses.dataclass(frozen=True)
class Recipe:
    title: str
    dataset: Callable[[Path], Any]
    #: The ratio to no cache.
    wanted: float | None
    collate_fn: Callable[[list[Any]], Any] | None = None


RECIPES = {
    "timm": Recipe("timm: bicubic, rand-m9-mstd0.5-inc1, erasing", timms, 6),
    "torchvision": Recipe("torchvision: 176 px, TrivialAugmentWide, erasing, MixUp or CutMix", torchvisions, 6, mixed),
    "simclr": Recipe("SimCLR: two views with jitter, grayscale and blur", simclr, 10),
    "segmentation": Recipe("Segmentation: v2's crop and flip of an image and its mask", Segments, 6),
    "jitter": Recipe("Brightness, contrast, saturation and cutout", jitter, None),
}


def read(loader: Any, length: int) -> None:
    served = sum(len(targets) for _, targets in loader)
    if served != length:
        raise SystemExit(f"a loader gave {served} of {length} samples")


def measure(name: str, jpegs: Path, rounds: int) -> None:
    recipe = RECIPES[name]
    dataset, options = recipe.dataset(jpegs), {**epochs.loader_options(BATCH_SIZE), "collate_fn": recipe.collate_fn}
    with tempfile.TemporaryDirectory() as scratch, CachedDataset(dataset, Path(scratch, "ours"), fuse=True) as cached:
        cached.warm(progress=False)
        loaders = {NO_CACHE: torch.utils.data.DataLoader(dataset, **options), FUSED: DataLoader(cached, **options)}
        if name == "jitter":
            from benchmarks.recipes import with_ffcv

            bare = ImageFolder(jpegs)
            loaders[FFCV] = with_ffcv.loader(name, bare, Path(scratch, "ffcv"), BATCH_SIZE, epochs.WORKERS)
        seconds = race({label: functools.partial(read, each, len(dataset)) for label, each in loaders.items()}, rounds)
        report(f"{recipe.title} (route: {loaders[FUSED].stats().route})", seconds, len(dataset))
    chart.save(name, seconds, len(dataset))
    if recipe.wanted is not None:
        ratio = statistics.median(np.divide(seconds[NO_CACHE], seconds[FUSED]))
        print(f"  wanted {recipe.wanted}x: {'met' if ratio >= recipe.wanted else 'MISSED'}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes.augmented", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cut_like_imagenet(Path(folder, "photos"), JPEGS)
        for name in arguments.only:
            measure(name, Path(folder, "photos"), arguments.rounds)


if __name__ == "__main__":
    main()
