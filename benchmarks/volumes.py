"""Warm epochs over small NIfTI volumes with a crop and a flip, against MONAI's PersistentDataset with one Compose."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import monai.data
import nibabel
import numpy as np
import torch
from monai import transforms

from benchmarks.timing import race, report
from worker_cache import CachedDataset, DataLoader

KEYS = ["image", "label"]
LENGTH, SIDE, CROP = 96, 48, 32


def write_scans(folder: Path) -> list[dict[str, str]]:
    rows = [{key: str(folder / f"{key}{index}.nii.gz") for key in KEYS} for index in range(LENGTH)]
    for index, row in enumerate(rows):
        volume = np.random.default_rng(index).random((SIDE,) * 3, np.float32)
        nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), row["image"])
        nibabel.save(nibabel.Nifti1Image((volume > 0.5).astype(np.uint8), np.eye(4)), row["label"])
    return rows


def pipeline() -> transforms.Compose:
    steps = [
        transforms.LoadImaged(KEYS, ensure_channel_first=True),
        transforms.ScaleIntensityd("image"),
        transforms.RandSpatialCropd(KEYS, (CROP,) * 3),
        transforms.RandFlipd(KEYS, prob=0.5, spatial_axis=0),
    ]
    return transforms.Compose(steps).set_random_state(0)


def consume(batches: Iterable[Any]) -> int:
    return sum(len(batch["image"]) for batch in batches)


def main(folder: Path) -> None:
    rows = write_scans(folder)
    theirs = monai.data.PersistentDataset(rows, pipeline(), folder / "theirs")
    # By default it drops each volume's metadata, which is then neither copied by the live steps nor collated.
    whole = monai.data.PersistentDataset(rows, pipeline(), folder / "whole", track_meta=True, weights_only=False)
    # This hands over the samples that it keeps in RAM, so no cache that keeps the metadata can be faster.
    in_ram = monai.data.CacheDataset(rows, pipeline(), copy_cache=False, progress=False)
    ours = CachedDataset(monai.data.Dataset(rows, pipeline()), folder / "ours")
    if not all(torch.equal(theirs[index]["image"], ours[index]["image"]) for index in range(LENGTH)):
        raise SystemExit("the datasets gave different samples")
    for workers in (0, 2):
        options = {"batch_size": 4, "shuffle": True, "num_workers": workers, "persistent_workers": bool(workers)}
        loaders = {
            "PersistentDataset": monai.data.DataLoader(theirs, **options),
            "PersistentDataset with metadata": monai.data.DataLoader(whole, **options),
            "CacheDataset, in RAM": monai.data.DataLoader(in_ram, **options),
            "ours, MONAI's loader": monai.data.DataLoader(ours, **options),
            "ours, our loader": DataLoader(ours, collate_fn=monai.data.list_data_collate, **options),
        }
        contestants = {label: functools.partial(consume, loader) for label, loader in loaders.items()}
        report(f"{LENGTH} volumes of {SIDE}^3, batch 4, {workers} workers", race(contestants, 9), LENGTH)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
