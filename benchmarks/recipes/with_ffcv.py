"""The recipes as FFCV's own examples write them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from ffcv import DatasetWriter, Loader, fields, transforms
from ffcv.fields import decoders
from ffcv.loader import OrderOption

from benchmarks.recipes.workloads import MEAN, STD

FIRST_STEPS = {
    "imagenet": lambda: [decoders.RandomResizedCropRGBImageDecoder((224, 224)), transforms.RandomHorizontalFlip()],
    "cifar": lambda: [
        decoders.SimpleRGBImageDecoder(),
        transforms.RandomTranslate(4),
        transforms.RandomHorizontalFlip(),
    ],
    "validation": lambda: [decoders.CenterCropRGBImageDecoder((224, 224), 224 / 256)],
    "jitter": lambda: [
        *FIRST_STEPS["imagenet"](),
        transforms.RandomBrightness(0.4, p=1),
        transforms.RandomContrast(0.4, p=1),
        transforms.RandomSaturation(0.4, p=1),
        transforms.Cutout(64),
    ],
    "already cropped": lambda: [decoders.SimpleRGBImageDecoder()],
}


def loader(steps: str, dataset: Any, path: Path, batch_size: int, workers: int, stored_as: str = "raw") -> Any:
    """`stored_as` is "raw" for pixels, or "jpg"."""
    columns = {"image": fields.RGBImageField(write_mode=stored_as), "label": fields.IntField()}
    DatasetWriter(str(path), columns, num_workers=workers).from_indexed_dataset(dataset)
    normalize = transforms.NormalizeImage(np.array(MEAN) * 255, np.array(STD) * 255, np.float32)
    pipelines = {
        "image": [*FIRST_STEPS[steps](), normalize, transforms.ToTensor(), transforms.ToTorchImage()],
        "label": [decoders.IntDecoder(), transforms.ToTensor()],
    }
    options = {"order": OrderOption.RANDOM, "os_cache": True, "drop_last": False}
    return Loader(str(path), batch_size, num_workers=workers, pipelines=pipelines, **options)
