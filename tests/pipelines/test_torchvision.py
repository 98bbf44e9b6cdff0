"""Pipelines of torchvision and timm inside a dataset: what is cached, what stays live, and what cannot be split."""

import collections
import copy
import logging
import pickle
import random

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from support import (
    LOADERS,
    START_METHODS,
    assert_as_uncached,
    assert_same,
    cache_warnings,
    filled,
    seed_all,
    seeded_epochs,
)
from torch.utils.data import ConcatDataset, Dataset, Subset, random_split
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from worker_cache import CachedDataset, DataLoader, StaleCacheWarning
from worker_cache._cli.main import main


def classic(size=16, resize=24):
    return v1.Compose([v1.Resize(resize), v1.RandomResizedCrop(size), v1.RandomHorizontalFlip(), v1.ToTensor()])


def grey(picture):
    return picture.convert("L")


class SometimesTurned:
    def __call__(self, picture):
        return picture.rotate(90) if random.random() < 0.5 else picture


class Noise(torch.nn.Module):
    def forward(self, pixels):
        return pixels + torch.randn_like(pixels)


class TwoViews:
    def __init__(self, pipeline):
        self.pipeline = pipeline

    def __call__(self, picture):
        return [self.pipeline(picture), self.pipeline(picture)]


def numpy_noise(pixels):
    return pixels + np.random.normal()


def torch_noise(pixels):
    return pixels + torch.normal(0, 1, pixels.shape)


SQUARE = v1.Resize((16, 16))
#: Each pipeline, and the steps that it should have cached.
PIPELINES = {
    "v1": (classic, "Resize"),
    "v2": (
        lambda: v2.Compose([v2.ToImage(), v2.Resize(24), v2.RandomCrop(16), v2.ToDtype(torch.float32, scale=True)]),
        "ToImage, Resize",
    ),
    "timm": (lambda: timm.data.create_transform(16, is_training=True, auto_augment="rand-m9", re_prob=0.5), "only"),
    "nested": (
        lambda: v1.Compose([v1.Compose([grey, SQUARE]), v1.Compose([v1.Pad(2), v1.RandomCrop(16)]), v1.ToTensor()]),
        "grey, Resize, Pad",
    ),
    "sequential": (
        lambda: v1.Compose([v1.ToTensor(), torch.nn.Sequential(SQUARE, Noise(), v1.Normalize(0.5, 0.5))]),
        "ToTensor, Resize",
    ),
    "own class": (lambda: v1.Compose([SQUARE, SometimesTurned(), v1.ToTensor()]), "Resize"),
    "own function": (lambda: v1.Compose([SQUARE, v1.ToTensor(), v1.Lambda(numpy_noise)]), "Resize, ToTensor"),
    "torch.normal": (lambda: v1.Compose([SQUARE, v1.ToTensor(), torch_noise]), "Resize, ToTensor"),
    "no Random in the name": (lambda: v1.Compose([SQUARE, v1.ColorJitter(0.5), v1.ToTensor()]), "Resize"),
    "policy": (lambda: v2.Compose([SQUARE, v2.TrivialAugmentWide(), v2.PILToTensor()]), "Resize"),
    "choice": (lambda: v1.Compose([SQUARE, v1.RandomApply([v1.Grayscale(3)]), v1.ToTensor()]), "Resize"),
    "two views": (lambda: TwoViews(classic()), "Resize"),
    "two views as a step": (lambda: v1.Compose([grey, TwoViews(classic())]), "grey"),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_cut_comes_before_the_first_random_step(photos, name):
    make, cached_steps = PIPELINES[name]
    dataset = CachedDataset(ImageFolder(photos, make()))
    assert_as_uncached(dataset)
    assert f"cached: {cached_steps}{' decoding' * (cached_steps == 'only')}; live: " in repr(dataset)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("method", START_METHODS)
def test_batches_are_the_same_from_workers(photos, loader, method):
    dataset = CachedDataset(ImageFolder(photos, classic()))
    assert_as_uncached(dataset, loader, num_workers=1, persistent_workers=True, multiprocessing_context=method)


Item = collections.namedtuple("Item", "pixels name")


class Own(Dataset):
    def __init__(self, root, pipeline):
        self.paths, self.augment = sorted(root.rglob("*.png")), pipeline

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as picture:
            return {"item": Item(self.augment(picture), self.paths[index].name), "index": index}


class BySplit(Own):
    def __getitem__(self, index):
        picture = Image.open(self.paths[index])
        return self.augment["weak"](picture), self.augment["strong"](picture)


class Detection(Own):
    def __getitem__(self, index):
        picture = tv_tensors.Image(Image.open(self.paths[index]))
        target = {
            "boxes": tv_tensors.BoundingBoxes([[2, 3, 20, 25]], format="XYXY", canvas_size=picture.shape[1:]),
            "mask": tv_tensors.Mask(picture[0] > 128),
        }
        picture, target = self.augment(picture, target)
        return picture, target["boxes"], target["mask"]


class InPlace(Own):
    def __getitem__(self, index):
        pixels = v1.functional.to_tensor(SQUARE(Image.open(self.paths[index])))
        return self.augment(pixels), self.augment(pixels), pixels


class AsksForTheClass(Own):
    def __getitem__(self, index):
        picture = Image.open(self.paths[index])
        return self.augment(picture) if isinstance(self.augment, v1.Compose) else None


class Catches(Own):
    def __getitem__(self, index):
        try:
            return self.augment(Image.open(self.paths[index]))
        except ValueError:  # the picture is too small
            return torch.zeros(3, 32, 32)


class OnTop(Dataset):
    """The usual way to give a split its own transform."""

    def __init__(self, subset, transform):
        self.subset, self.transform = subset, transform

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        picture, label = self.subset[index]
        return self.transform(picture), label


HOLDERS = {
    "any name": lambda root: Own(root, classic()),
    "a dict of pipelines": lambda root: BySplit(root, {"weak": classic(), "strong": classic(8, 12)}),
    "boxes and masks": lambda root: Detection(root, v2.Compose([v2.Resize((24, 24)), v2.RandomAffine(30)])),
    "a single step": lambda root: Detection(root, v2.RandomResizedCrop(8)),
    "steps in place": lambda root: InPlace(root, v1.RandomErasing(0.4, inplace=True)),
    "isinstance": lambda root: AsksForTheClass(root, classic()),
    "a handler": lambda root: Subset(Catches(root, v1.Compose([v1.RandomCrop(32), v1.ToTensor()])), range(11, -1, -1)),
    "subset": lambda root: random_split(ImageFolder(root, classic()), [8, 4])[0],
    "on top of a subset": lambda root: OnTop(Subset(ImageFolder(root), range(8)), classic()),
    "concatenation": lambda root: ConcatDataset(
        [
            ImageFolder(root, classic()),
            Subset(ImageFolder(root, classic(resize=20)), [3, 1]),
            ImageFolder(root, v1.Compose([SQUARE, v1.ToTensor()])),
        ]
    ),
    "timm's dataset": lambda root: timm.data.ImageDataset(str(root), transform=classic()),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_pipelines_are_found_wherever_a_dataset_keeps_them(photos, name):
    assert_as_uncached(CachedDataset(HOLDERS[name](photos)), num_workers=2)


def test_the_users_objects_are_left_as_they_were(photos):
    plain = ImageFolder(photos, classic())
    before = pickle.dumps(plain)
    dataset = filled(plain)
    assert dataset[0][0].shape == (3, 16, 16) and pickle.dumps(plain) == before


def test_other_live_steps_keep_the_cache_and_other_cached_steps_do_not(photos, cache_dir):
    first = filled(ImageFolder(photos, classic()), cache_dir)
    again = CachedDataset(ImageFolder(photos, classic(size=8)), cache_dir)
    assert_as_uncached(again)
    assert again.path == first.path and again.stats().misses == 0
    again.close()
    with pytest.warns(StaleCacheWarning):
        assert filled(ImageFolder(photos, classic(resize=20)), cache_dir).path != first.path


LIVE_EDITS = {
    "on the wrapper": lambda dataset: setattr(dataset, "transform", classic(size=8)),
    "on the dataset": lambda dataset: setattr(dataset.dataset, "transform", classic(size=8)),
    "a setting": lambda dataset: setattr(dataset.dataset.transform.transforms[1], "size", (8, 8)),
    "another step": lambda dataset: dataset.dataset.transform.transforms.insert(1, v1.CenterCrop(20)),
    "no random step": lambda dataset: dataset.dataset.transform.transforms.__setitem__(1, v1.CenterCrop(8)),
}


@pytest.mark.parametrize("edit", LIVE_EDITS)
def test_live_steps_can_change_after_wrapping(photos, edit):
    dataset = filled(ImageFolder(photos, classic()))
    before = seeded_epochs(dataset)
    LIVE_EDITS[edit](dataset)
    assert_as_uncached(dataset, num_workers=2)
    assert dataset.stats().misses == 0 and not torch.equal(seeded_epochs(dataset)[0][0][0], before[0][0][0])


CACHED_EDITS = {
    "another pipeline": lambda plain: setattr(plain, "transform", classic(resize=20)),
    "a setting": lambda plain: setattr(plain.transform.transforms[0], "size", 20),
    "a random step first": lambda plain: plain.transform.transforms.insert(0, v1.RandomVerticalFlip()),
    "a function": lambda plain: setattr(plain, "transform", lambda picture: torch.tensor(picture.size)),
    "a label": lambda plain: plain.samples.__setitem__(3, (plain.samples[3][0], 7)),
}


@pytest.mark.parametrize("edit", CACHED_EDITS)
def test_a_change_to_what_is_cached_is_never_served_stale(photos, edit):
    dataset = filled(ImageFolder(photos, classic()))
    CACHED_EDITS[edit](dataset.dataset)
    with cache_warnings() as found:
        assert_same(seeded_epochs(dataset, DataLoader), seeded_epochs(dataset.dataset))
    assert [type(each) for each in found] == [StaleCacheWarning]


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_pipeline_set_where_there_was_none_is_live(photos, is_filled):
    dataset = (filled if is_filled else CachedDataset)(ImageFolder(photos))
    path = dataset.path
    dataset.transform = classic()
    assert_same(
        seeded_epochs(dataset, DataLoader, num_workers=2), seeded_epochs(ImageFolder(photos, classic()), num_workers=2)
    )
    assert dataset.path == path and dataset.stats().misses == (0 if is_filled else 12)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_is_split_too(photos, duplicate):
    dataset = CachedDataset(ImageFolder(photos, classic()))
    assert_as_uncached(twin := duplicate(dataset))
    assert twin.path == dataset.path


class Scales(Own):
    def __getitem__(self, index):
        return self.augment(Image.open(self.paths[index])) * 2


class Reseeds(Own):
    def __getitem__(self, index):
        picture, state = Image.open(self.paths[index]), torch.get_rng_state()
        first = self.augment(picture)
        torch.set_rng_state(state)
        return first, self.augment(grey(picture))


class ScaledFolder(ImageFolder):
    def __getitem__(self, index):
        return super().__getitem__(index)[0] * 2


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Scales, Reseeds, ScaledFolder])
def test_what_cannot_be_split_runs_live(photos, cache_dir, kind, workers):
    dataset = CachedDataset(kind(photos, classic()), cache_dir)
    want = seeded_epochs(dataset.dataset, num_workers=workers)
    assert_same(seeded_epochs(dataset, DataLoader, num_workers=workers), want)
    assert dataset.stats().entries == 12 and f"live: {kind.__name__}.__getitem__" in repr(dataset)
    assert list(cache_dir.iterdir()) == [dataset.path]


class RarelyScales(Own):
    def __getitem__(self, index):
        pixels = self.augment(Image.open(self.paths[index]))
        return pixels * 2 if index == 7 else pixels


def test_a_sample_that_breaks_the_split_later_is_right_and_not_stored(photos):
    dataset = CachedDataset(RarelyScales(photos, classic()))
    with cache_warnings() as found:
        seed_all(0)
        got = [dataset[index] for index in range(12)]
        assert dataset.stats().entries == 11
    seed_all(0)
    assert_same(got, [dataset.dataset[index] for index in range(12)])
    assert len(found) == 1 and "sample 7" in str(found[0])


class RarelyDrawsAndScales(Own):
    def __getitem__(self, index):
        factor = torch.rand(()) if index == 7 else None
        pixels = self.augment(Image.open(self.paths[index]))
        return pixels if factor is None else pixels * factor


def test_such_a_sample_draws_in_its_turn_within_a_batch(photos):
    dataset = CachedDataset(RarelyDrawsAndScales(photos, classic()))
    with cache_warnings():
        assert_same(seeded_epochs(dataset, DataLoader), seeded_epochs(dataset.dataset))


@pytest.mark.filterwarnings("ignore::worker_cache.StaleCacheWarning")
@pytest.mark.parametrize("options", [{}, {"fingerprint": "v1"}])
def test_a_frozen_and_a_split_cache_never_mix(photos, cache_dir, options):
    def wrapped(**more):
        return CachedDataset(ImageFolder(photos, classic()), cache_dir, **options, **more)

    frozen = wrapped(freeze_random=True)
    samples = list(frozen[:])
    assert_same(list(wrapped(read_only=True)[:]), samples)
    assert_as_uncached(split := wrapped())
    assert wrapped(read_only=True).path == split.path != frozen.path
    assert_same(list(wrapped(freeze_random=True)[:]), samples)


def test_the_steps_are_shown_in_three_places(photos, cache_dir, caplog, capsys):
    steps = "cached: Resize; live: RandomResizedCrop, RandomHorizontalFlip, ToTensor"
    with caplog.at_level(logging.INFO, "worker_cache"):
        dataset = CachedDataset(ImageFolder(photos, classic()), cache_dir)
        seeded_epochs(dataset, DataLoader, num_workers=2)
    assert main(["info", str(dataset.path)]) == 0
    assert steps in repr(dataset) and steps in capsys.readouterr().out and caplog.text.count(steps) == 1


def test_warming_and_estimating_store_only_the_cached_steps(photos):
    dataset = CachedDataset(ImageFolder(photos, classic(size=200)))
    assert dataset.estimate(2).size < 12 * 200 * 200
    assert dataset.warm(2, progress=False).complete
    assert_as_uncached(dataset)
    assert dataset.stats().misses == 0


def test_an_image_pipeline_as_the_transform_gets_the_image(photos):
    dataset = CachedDataset(ImageFolder(photos), transform=classic())
    assert_same(seeded_epochs(dataset, DataLoader), seeded_epochs(ImageFolder(photos, classic())))


def test_a_pipeline_that_takes_the_whole_sample_still_gets_it(photos):
    dataset = CachedDataset(ImageFolder(photos), transform=v1.Compose([reversed, list]))
    assert dataset[11][0] == 1


def test_timms_loader(photos):
    def epochs(dataset):
        seed_all(0)
        options = {"is_training": True, "use_prefetcher": False, "num_workers": 2, "re_prob": 0.5}
        loader = timm.data.create_loader(dataset, (3, 16, 16), 4, **options)
        return [list(loader) for _ in range(2)]

    dataset = CachedDataset(timm.data.ImageDataset(str(photos)))
    assert_same(epochs(dataset), epochs(timm.data.ImageDataset(str(photos))))
    assert dataset.stats().hits == 12
