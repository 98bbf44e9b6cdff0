"""Cuts that must not change a sample: views, boxes, lazy steps, steps that we do not know, and `transform=`."""

import gc
import random

import albumentations as A
import monai.data
import numpy as np
import pytest
import scipy.special
import torch
import torchaudio.transforms as audio
from hypothesis import given
from hypothesis import strategies as st
from lightly.transforms import SimCLRTransform
from monai import transforms as M
from support import Made, assert_as_uncached, assert_same, disk_usage, filled, identity, seeded_epochs
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from worker_cache import CachedDataset, DataLoader


class Piped:
    def __init__(self, make, steps, length=8):
        self.make, self.steps, self.length = make, steps, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.steps(self.make(index))


class Views:
    def __init__(self, count, *steps):
        self.count, self.steps = count, v1.Compose(steps)

    def __call__(self, image):
        return [self.steps(image) for _ in range(self.count)]


def blot(picture):
    picture.paste(0, (0, 0, random.randrange(9), 9))
    return picture


VIEWS = {
    "no cached step": [v1.RandomCrop(8), v1.ToTensor()],
    "after a resize": [v1.Resize(60), v1.RandomCrop(8), v1.ToTensor()],
    "tensors in place": [v1.Resize((60, 60)), v1.ToTensor(), v1.RandomErasing(1, inplace=True)],
    "their own image in place": [v1.Resize((60, 60)), blot, v1.ToTensor()],
    "one image in place": [blot, v1.Resize((4, 4)), v1.ToTensor()],
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_store_their_image_once(photos, name):
    one, five = (CachedDataset(ImageFolder(photos, Views(count, *VIEWS[name]))) for count in (1, 5))
    assert_as_uncached(one)
    assert_as_uncached(five)
    assert "live: ImageFolder" not in repr(five) and disk_usage(five.path) < 1.2 * disk_usage(one.path)


@pytest.mark.parametrize("first", [[], [v1.Resize((30, 30))]])
def test_views_are_fused_from_one_record(photos, first):
    dataset = filled(ImageFolder(photos, Views(3, *first, v1.RandomResizedCrop(8), v1.ToTensor())), fuse=True)
    seeded = [(torch.manual_seed(0), list(loader := DataLoader(dataset, 4, num_workers=2)))[1]]
    assert loader.stats().route == "fused" and not torch.equal(*seeded[0][0][0][:2])
    one_by_one = CachedDataset(dataset.dataset, transform=identity, fuse=True)
    assert_same((torch.manual_seed(0), list(DataLoader(one_by_one, 4, num_workers=2)))[1], seeded[0])


class ViewsAsAModule(torch.nn.Module):
    def __init__(self, library):
        super().__init__()
        self.large, self.small = (library.Compose([library.RandomCrop(side), v1.ToTensor()]) for side in (16, 8))
        self.more = torch.nn.ModuleList([v2.Compose([v2.RandomCrop(4), v2.ToImage()])])

    def forward(self, image):
        return [self.large(image), self.small(image), *(each(image) for each in self.more)]


@pytest.mark.parametrize("library", [v1, v2])
def test_views_may_be_made_by_a_module(photos, library, cache_dir):
    source = ImageFolder(photos, ViewsAsAModule(library))
    plain = CachedDataset(source, cache_dir)
    assert_as_uncached(plain)
    fused = CachedDataset(ImageFolder(photos, ViewsAsAModule(library)), cache_dir, fuse=True)
    loader = DataLoader(fused, 12, num_workers=2)
    ((views, _),) = loader
    assert [view.shape[-1] for view in views] == [16, 8, 4]
    assert (loader.stats().route, fused.path, fused.stats().misses) == ("fused", plain.path, 0)


def test_a_spectrogram_is_cached_and_its_masks_are_live():
    steps = torch.nn.Sequential(audio.MelSpectrogram(n_mels=8), audio.AmplitudeToDB(), audio.FrequencyMasking(4))
    dataset = CachedDataset(Piped(lambda index: torch.sin(torch.arange(2000.0) * (index + 1)), steps))
    assert_as_uncached(dataset)
    assert "cached: MelSpectrogram, AmplitudeToDB; live: FrequencyMasking" in repr(dataset)


@pytest.mark.parametrize("step", [v2.GaussianNoise(), scipy.special.softmax], ids=["random", "unknown"])
def test_a_step_that_we_do_not_know_to_be_steady_is_live(step):
    dataset = CachedDataset(Piped(lambda index: torch.ones(1, 4, 4) / (index + 2), v2.Compose([v2.Pad(1), step])))
    assert_same(seeded_epochs(dataset), seeded_epochs(dataset.dataset))
    assert "cached: Pad; live: " in repr(dataset)


class Objects:
    def __init__(self, form, as_list, steps):
        self.form, self.as_list = form, as_list
        points = A.KeypointParams("xy")
        self.steps = A.Compose(steps, A.BboxParams(form, ["names"], min_visibility=0.1), points)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        corners = np.array([[1 + 2 * index, 12 + index, 60, 60], [1, 1, 5, 5], [20, 21, 33, 44]], np.float32)[
            : index % 4
        ]
        internal = corners / 60
        boxes = A.core.bbox_utils.convert_bboxes_from_albumentations(internal, self.form, {"height": 60, "width": 60})
        names = [f"kind {(20 - index) * place}" for place in range(1, len(boxes) + 1)]
        pixels = np.full((60, 60, 3), index, np.uint8)
        boxes = boxes.tolist() if self.as_list else boxes
        return self.steps(image=pixels, masks=[pixels[..., 0]], bboxes=boxes, names=names, keypoints=[(30, index + 11)])


def mirrored(boxes, **_):
    random.random()
    return boxes


@given(st.sampled_from(["coco", "yolo", "pascal_voc"]), st.booleans(), st.permutations(range(20)), st.integers(1, 2))
def test_boxes_in_any_format_are_exact_in_any_order(tmp_path_factory, form, as_list, order, count):
    def made():
        steady = [A.CenterCrop(40, 40), A.Resize(33, 47)][:count]
        return Objects(form, as_list, [*steady, A.Lambda(bboxes=mirrored), A.HorizontalFlip(p=1)])

    folder, plain = tmp_path_factory.mktemp("boxes"), made()
    filled(made(), folder)
    dataset = CachedDataset(made(), folder)
    assert_same([dataset[index] for index in order], [plain[index] for index in order])
    assert dataset.stats().hits == 20 and "; live: Lambda, HorizontalFlip" in repr(dataset)


@pytest.mark.parametrize("outer", [False, None, True])
@pytest.mark.parametrize("inner", [False, None, True])
def test_nested_lazy_pipelines_of_monai(outer, inner):
    def made():
        nested = M.Compose([M.Zoom(1.3, lazy=True), M.RandRotate(0.5, prob=0.5)], lazy=inner)
        steps = M.Compose([M.ScaleIntensity(), nested], lazy=outer).set_random_state(0)
        return monai.data.Dataset([torch.arange(216.0).view(1, 6, 6, 6) ** (1 + each / 9) for each in range(8)], steps)

    dataset, plain = CachedDataset(made()), made()
    assert all(torch.equal(dataset[index % 8], plain[index % 8]) for index in range(16))
    assert "cached: ScaleIntensity" in repr(dataset)


class Closes(torch.utils.data.Dataset):
    closed = 0

    def __init__(self):
        self.steps = v2.RandomCrop(2)

    def __getitem__(self, index):
        return self.steps(torch.ones(1, 3, 3))

    def __del__(self):
        Closes.closed += 1


def test_only_the_users_own_dataset_runs_its_finalizer():
    dataset = CachedDataset(Closes())
    dataset[0]
    dataset.steps = v2.RandomCrop(1)
    dataset[0]
    gc.collect()
    assert Closes.closed == 0
    del dataset
    gc.collect()
    assert Closes.closed == 1


@pytest.mark.parametrize("odd", [0, 2])
@pytest.mark.parametrize("kind", ["boxes", "second image"])
def test_one_error_in_a_transform_changes_no_later_sample(odd, kind):
    def scene(index):
        size = (9, 6) if index == odd else (6, 9)
        boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=size)
        other = tv_tensors.Image(torch.arange(54).view(size))
        return tv_tensors.Image(torch.arange(54).view(6, 9)), {"boxes": boxes} if kind == "boxes" else other

    steps = v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomCrop((6, 9))])
    dataset = CachedDataset(Made(scene, 4), transform=steps)
    with pytest.raises(ValueError, match="multiple"):
        list(dataset[:])
    assert_same(dataset[3], steps(scene(3)))


@pytest.mark.parametrize("is_inside", [False, True])
def test_lightlys_views(photos, is_inside):
    views = SimCLRTransform(input_size=8)
    dataset = CachedDataset(ImageFolder(photos, views if is_inside else None), transform=None if is_inside else views)
    assert_same(seeded_epochs(dataset), seeded_epochs(ImageFolder(photos, views)))
    assert dataset.stats().hits == 12
