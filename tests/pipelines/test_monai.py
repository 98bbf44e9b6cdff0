"""MONAI's pipelines, its loader and its inverse transforms, over NIfTI files."""

import monai.data
import nibabel
import numpy as np
import pytest
import torch
from monai import transforms
from support import LOADERS, assert_same, filled, seeded_epochs

from worker_cache import CachedDataset

KEYS = ["image", "label"]
seeded_as_uncached = pytest.mark.skipif(
    monai.__version__.startswith("1.5."), reason="its loader seeds a wrapped dataset twice, which gives other draws"
)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("scans"), []
    for index in range(8):
        volume = np.random.default_rng(index).random((10, 12, 14), np.float32)
        rows.append({key: str(folder / f"{key}{index}.nii.gz") for key in KEYS})
        for key, voxels in zip(KEYS, (volume, (volume > 0.5).astype(np.uint8)), strict=True):
            nibabel.save(nibabel.Nifti1Image(voxels, np.diag([-1.0, 1.5, 2.0, 1.0])), rows[-1][key])
    return rows


def pipeline(*live):
    steady = [
        transforms.LoadImaged(KEYS, ensure_channel_first=True),
        transforms.Orientationd(KEYS, "RAS"),
        transforms.Spacingd(KEYS, (1, 1, 1), mode=("bilinear", "nearest")),
    ]
    return transforms.Compose([*steady, *live]).set_random_state(0)


def augmented(scans):
    crop = transforms.RandSpatialCropd(KEYS, (6, 6, 6))
    return monai.data.Dataset(scans, pipeline(crop, transforms.RandFlipd(KEYS, 0.5, 0)))


def patches(scans):
    return monai.data.Dataset(
        scans, pipeline(transforms.RandCropByPosNegLabeld(KEYS, "label", (4,) * 3, num_samples=2))
    )


def contents(epochs):
    fields = (batch[key] for epoch in epochs for batch in epoch for key in KEYS)
    return [(field.as_tensor(), field.affine, field.meta["filename_or_obj"]) for field in fields]


@seeded_as_uncached
@pytest.mark.parametrize("make", [augmented, patches])
@pytest.mark.parametrize("workers", [0, 2])
def test_monais_loader_gives_the_uncached_batches(scans, make, workers):
    dataset = CachedDataset(make(scans))
    got, want = (
        contents(seeded_epochs(each, monai.data.DataLoader, num_workers=workers)) for each in (dataset, make(scans))
    )
    assert_same(got, want)
    assert dataset.stats().hits == 8 and "cached: LoadImaged, Orientationd, Spacingd; live: Rand" in repr(dataset)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("workers", [0, 2])
def test_other_loaders_give_the_uncached_batches(scans, loader, workers):
    options = {"num_workers": workers, "collate_fn": monai.data.list_data_collate}
    got = seeded_epochs(CachedDataset(augmented(scans)), loader, **options)
    assert_same(contents(got), contents(seeded_epochs(augmented(scans), **options)))


def test_monais_workers_draw_afresh_in_each_epoch(scans):
    loader = monai.data.DataLoader(filled(augmented(scans)), batch_size=8, num_workers=1)
    assert not torch.equal(*(next(iter(loader))["image"] for _ in range(2)))


@pytest.mark.parametrize("make", [augmented, lambda scans: monai.data.Dataset(scans, pipeline())])
def test_the_next_run_finds_the_cache_and_can_invert_its_samples(scans, cache_dir, make):
    first = make(scans)
    first.transform.set_random_state(1)
    path = filled(first, cache_dir).path
    again, plain = CachedDataset(make(scans), cache_dir), make(scans)
    got, want = again.dataset.transform.inverse(again[3]), plain.transform.inverse(plain[3])
    assert torch.equal(got["image"], want["image"]) and torch.equal(got["image"].affine, want["image"].affine)
    assert got["image"].shape == (1, 10, 12, 14) and again.path == path and again.stats().misses == 0


@seeded_as_uncached
def test_lazy_steps_stay_with_the_random_ones_that_they_are_merged_with(scans):
    def lazy():
        dataset = augmented(scans)
        dataset.transform.lazy = True
        return dataset

    dataset = CachedDataset(lazy())
    assert_same(*(contents(seeded_epochs(each, monai.data.DataLoader)) for each in (dataset, lazy())))
    assert "cached: LoadImaged; live: Orientationd" in repr(dataset) and dataset.stats().hits == 8


@seeded_as_uncached
def test_metadata_from_monais_workers_is_whole_and_holds_no_shared_memory(scans):
    datasets = (CachedDataset(augmented(scans)), augmented(scans))
    got, want = (seeded_epochs(each, monai.data.DataLoader, num_workers=2)[1][0]["image"] for each in datasets)
    assert_same({key: got.meta[key] for key in want.meta}, want.meta)
    assert got.is_batch and len(got.applied_operations) == 4
    assert want.meta["dim"].is_shared() and not got.meta["dim"].is_shared()
