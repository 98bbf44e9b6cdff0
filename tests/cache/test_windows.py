"""A small part of a large sample is read, and held, at the cost of that part."""

import io
import itertools
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import LOADERS, Made, assert_as_uncached, assert_same, cache_warnings, filled, flip
from torchvision.transforms import v2
from transformers import BatchFeature

from worker_cache import DataLoader
from worker_cache._system import files, limits


def video(index):
    return np.random.default_rng(index).integers(0, 256, (64, 3, 128, 128), np.uint8)


def scan(index):
    frames = torch.from_numpy(video(index))
    return {"image": frames.float().permute(1, 0, 2, 3), "mask": frames[:, 0].clone(), "name": str(index)}


def patch(sample):
    return {**sample, "image": sample["image"][:, 3:9, :16], "mask": [sample["mask"][3:9, :16].numpy()]}


def settled(*args, **options):
    dataset = filled(*args, **options)
    time.sleep(0.05)  # a file that has just been written is checked on every read
    return dataset


def private_mappings(dataset):
    return [
        line
        for line in Path("/proc/self/maps").read_text().splitlines()
        if str(dataset.path) in line and "rw-p" in line
    ]


def test_a_window_equals_the_uncached_one_and_holds_only_itself(backend, checksummed):
    dataset = settled(Made(scan, 2), transform=patch, backend=backend)
    for _ in range(2):
        sample = dataset[1]
        assert_same(sample, patch(scan(1)))
    saved = io.BytesIO()
    torch.save(sample, saved)
    assert saved.tell() < 300_000 and sample["mask"][0].base is None
    assert not private_mappings(dataset) and checksummed.take() == [1]


@pytest.mark.parametrize("loader", LOADERS)
def test_a_run_checks_each_record_once_whichever_worker_reads_it(loader, backend, checksummed):
    dataset = settled(Made(video, 4), transform=lambda frames: frames[5:7], backend=backend)
    for _ in range(3):
        assert_same(
            torch.cat(list(loader(dataset, 2, num_workers=2))).numpy(), np.stack([video(i)[5:7] for i in range(4)])
        )
    assert sorted(checksummed.take()) == [0, 1, 2, 3]


def test_a_live_step_gets_a_window_too(checksummed):
    class Clips(Made):
        def __getitem__(self, index):
            return self.transform(torch.from_numpy(video(index))), index

    source = Clips(None, 4)
    source.transform = v2.RandomCrop(16)
    assert_as_uncached(settled(source), DataLoader)
    assert checksummed.take()


def test_a_transform_may_edit_the_sample_in_place(backend):
    def erased(frames):
        frames[:8] += 1
        return frames[4:12]

    dataset = settled(Made(video, 1), transform=erased, backend=backend)
    for _ in range(3):
        dataset[0][:] = 0
        assert_same(dataset[0], erased(video(0)))


def test_a_view_that_is_hidden_in_a_closure_does_not_follow_the_file():
    dataset = settled(Made(video, 1), transform=lambda frames: lambda: frames[:2])
    kept = dataset[0]
    flip(dataset.path / "data", 100)
    assert_same(kept(), video(0)[:2])


def test_damage_after_the_check_is_noticed():
    dataset = settled(Made(video, 1), transform=lambda frames: frames[:2])
    dataset[0], dataset[0]
    flip(dataset.path / "data", 100)
    time.sleep(0.05)
    with cache_warnings() as warned:
        assert_same(dataset[0], video(0)[:2])
    assert "checksum" in str(warned)


def test_pages_that_come_from_the_disk_again_are_checked_again(monkeypatch):
    dataset = settled(Made(video, 1), transform=lambda frames: frames[:2])
    # The disk gives other bytes than it was given, with no write to the file.
    monkeypatch.setattr(files, "revision", lambda stat: 1)
    dataset[0]
    flip(dataset.path / "data", 100)
    monkeypatch.setattr(limits, "blocks_read", itertools.count().__next__)
    with cache_warnings():
        assert_same(dataset[0], video(0)[:2])


def test_windows_inside_objects_of_any_class_hold_only_themselves():
    def wrapped(frames):
        return BatchFeature({"frames": frames[:2]}), types.SimpleNamespace(picture=Image.fromarray(frames[9, 0]))

    dataset = settled(Made(video, 1), transform=wrapped)
    features, holder = dataset[0]
    assert not private_mappings(dataset)
    assert_same((features["frames"], np.array(holder.picture)), (video(0)[:2], video(0)[9, 0]))
