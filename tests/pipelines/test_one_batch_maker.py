"""A batch is made in one piece, whichever of its samples are stored and whoever collates it."""

import pytest
import torch
from PIL import Image
from support import Images, Made, assert_same, cache_warnings, filled, image, seeded_epochs
from torch.utils.data import ConcatDataset, default_collate
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from worker_cache import CachedDataset, DataLoader
from worker_cache._batching.fused.programs import Program
from worker_cache._batching.fused.whole_batches import FusedSamples
from worker_cache._batching.view import CacheView
from worker_cache._loader.threads import Threads


def recipe():
    return v2.Compose([v2.RandomResizedCrop(16), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


def refuse(*_):
    raise AssertionError("the batch was made sample by sample")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("max_size", [1, 30_000])
def test_misses_are_fused_with_the_rest_even_if_they_may_not_be_stored(photos, backend, workers, max_size, monkeypatch):
    want = seeded_epochs(filled(ImageFolder(photos, recipe()), fuse=True), DataLoader)
    with cache_warnings():
        dataset = CachedDataset(ImageFolder(photos, recipe()), backend=backend, fuse=True, max_size=max_size)
        dataset[0]  # the first read proves the split, a sample at a time
        monkeypatch.setattr(CacheView, "finish", refuse)
        assert_same(seeded_epochs(dataset, DataLoader, num_workers=workers), want)
    assert dataset.stats().entries < 12


@pytest.mark.parametrize("workers", [0, 2])
def test_misses_are_gathered_with_the_rest_across_caches(backend, workers, monkeypatch):
    shards = [Images(10), Images(14)]
    want = seeded_epochs(ConcatDataset(shards), num_workers=workers)
    cached = [CachedDataset(shard, backend=backend) for shard in shards]
    cached[0].warm(0, indices=range(0, 10, 2), progress=False)
    monkeypatch.setattr(CacheView, "finish", refuse)
    assert_same(seeded_epochs(ConcatDataset(cached), DataLoader, num_workers=workers), want)


def mix_up(samples):
    return v2.MixUp(num_classes=2)(*default_collate(samples))


def test_a_collate_fn_gets_samples_that_were_fused_together(photos, monkeypatch):
    dataset = filled(ImageFolder(photos, recipe()), fuse=True)
    (plain,) = seeded_epochs(dataset, DataLoader, count=1)
    monkeypatch.setattr(CacheView, "finish", refuse)
    (mixed,) = seeded_epochs(dataset, DataLoader, count=1, num_workers=2, collate_fn=mix_up)
    for (images, labels), (mixed_images, mixed_labels) in zip(plain, mixed, strict=True):
        # MixUp blends each sample with the one before it, by one weight for the whole batch.
        apart = images - images.roll(1, 0)
        weight = ((mixed_images - images.roll(1, 0)) * apart).sum() / apart.square().sum()
        torch.testing.assert_close(mixed_images, images.roll(1, 0) + weight * apart)
        torch.testing.assert_close(mixed_labels[:, 1], weight * labels + (1 - weight) * labels.roll(1, 0))


def photo_with_metadata(index):
    picture = Image.fromarray(image(index, 40)[:, : 30 + index].permute(1, 2, 0).numpy())
    picture.info = [{}, {"dpi": (72, 72)}, {"comment": b"x" * index, "jfif": 257}][index % 3]
    return picture, index, f"photo {index}"


def test_photos_that_differ_only_in_their_metadata_are_read_a_field_at_a_time(backend, monkeypatch):
    dataset = filled(Made(photo_with_metadata, 12), transform=recipe(), backend=backend, fuse=True)
    want = seeded_epochs(dataset, DataLoader, collate_fn=lambda samples: default_collate(samples))
    monkeypatch.setattr(CacheView, "finish", refuse)
    monkeypatch.setattr(FusedSamples, "of", refuse)
    assert_same(seeded_epochs(dataset, DataLoader), want)


@pytest.mark.parametrize("steps", [recipe, lambda: v2.Compose([v2.RandomCrop(16), v2.RandAugment(), v2.ToImage()])])
def test_quick_batches_that_are_made_together_equal_those_made_apart(steps, backend, monkeypatch):
    dataset = filled(Made(photo_with_metadata, 12), transform=steps(), backend=backend, fuse=True)
    options = {"batch_sampler": [[3], [0, 1, 2, 7], [4, 4], [11, 5, 6], [8, 9]] * 3}
    want = (torch.manual_seed(0), list(DataLoader(dataset, **options)))[1]
    counts, real = [], Program.render

    def render(program, drawn, allocate):
        counts.append(len(drawn.batches))
        return real(program, drawn, allocate)

    monkeypatch.setattr(Program, "render", render)
    monkeypatch.setattr(Threads, "_job_size", lambda self, threads: 3)
    assert_same((torch.manual_seed(0), list(DataLoader(dataset, num_workers=1, prefetch_factor=6, **options)))[1], want)
    assert counts == [3] * 5


def test_an_empty_batch_among_quick_ones_raises_as_it_does_in_torch(monkeypatch):
    monkeypatch.setattr(Threads, "_job_size", lambda self, threads: 3)
    batches = iter(DataLoader(filled(Images(12)), batch_sampler=[range(10), [], [2]], num_workers=1, prefetch_factor=3))
    next(batches)
    with pytest.raises(IndexError):
        next(batches)
