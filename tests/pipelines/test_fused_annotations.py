"""Masks and boxes move with their image, and are exactly torchvision's for the same draw."""

import numpy as np
import pytest
import torch
from fusing import MEAN, STD, as_kind, assert_close, fused, picture
from hypothesis import assume, given
from hypothesis import strategies as st
from strategies import examples
from support import assert_same, filled, identity, seeded_epochs
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from worker_cache import CachedDataset, DataLoader
from worker_cache._batching.fused.recipes import Draws, Recipe
from worker_cache._batching.view import CacheView

FILL = {tv_tensors.Mask: 255, "others": 9}


def resized_crop(drawn):
    return dict(zip(("top", "left", "height", "width"), map(int, drawn[3:7]), strict=True))


def crop(drawn, size):
    top, left, height, width, *padding = map(int, drawn)
    padded = [size[0] + padding[1] + padding[3], size[1] + padding[0] + padding[2]]
    box = {"top": top + padding[1], "left": left + padding[0], "height": height, "width": width}
    return {**box, "padding": padding, "needs_pad": any(padding), "needs_crop": padded != [height, width]}


def with_the_same_draw(step, actions, sample):
    """The step itself, with the parameters that it would have made for these actions."""
    if isinstance(step, (v2.RandomHorizontalFlip, v2.RandomVerticalFlip, v2.RandomInvert)) and step.p == 0:
        return sample
    if isinstance(step, (v2.ToDtype, v2.ToPureTensor)):
        return step(sample)
    drawn = actions.pop(0)
    step.make_params = {
        v2.RandomResizedCrop: lambda _: resized_crop(drawn),
        v2.RandomCrop: lambda inputs: crop(drawn, v2.query_size(inputs)),
        v2.RandomRotation: lambda _: {"angle": drawn[0]},
        v2.RandomAffine: lambda _: {"angle": drawn[0], "translate": drawn[1:3], "scale": drawn[3], "shear": drawn[4:6]},
    }.get(type(step), lambda _: {})
    return step(sample)


sizes = st.tuples(st.integers(12, 90), st.integers(12, 90))
filters = st.sampled_from([InterpolationMode.BILINEAR, InterpolationMode.NEAREST, InterpolationMode.NEAREST_EXACT])
steps = st.one_of(
    st.builds(v2.RandomResizedCrop, sizes, st.just((0.3, 1)), interpolation=filters),
    st.builds(v2.Resize, sizes | st.integers(12, 50), filters),
    st.builds(v2.RandomCrop, sizes, st.sampled_from([None, 3, [1, 2, 3, 4]]), st.just(True), st.just(FILL)),
    st.builds(v2.CenterCrop, sizes),
    st.builds(v2.Pad, st.sampled_from([2, [1, 2, 3, 4]]), st.sampled_from([0, FILL])),
    st.builds(v2.RandomHorizontalFlip, st.integers(0, 1)),
    st.builds(v2.RandomVerticalFlip, st.integers(0, 1)),
    st.builds(v2.RandomInvert, st.integers(0, 1)),
    st.builds(v2.RandomRotation, st.just(40), center=st.sampled_from([None, [3, 4]]), fill=st.just(FILL)),
    st.builds(v2.RandomAffine, st.just(20), st.just((0.1, 0.2)), st.just((0.7, 1.3)), st.just(10), fill=st.just(FILL)),
    st.builds(v2.ToDtype, st.just({tv_tensors.Mask: torch.int64, "others": None})),
)


def masks_of(size, kind):
    labels = torch.from_numpy(np.random.default_rng(size).integers(0, 200, (4, *size), np.uint8))
    return tv_tensors.Mask({"flat": labels[0], "plane": labels[:1], "long": labels[0] * 1000, "many": labels}[kind])


def boxes_of(size, format, dtype):
    corners = torch.tensor([[1.5, 2.25, 9.5, 11], [0, 0, size[1], size[0]], [8, 1, 12, 3]]).to(dtype)
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=size)
    return v2.functional.convert_bounding_box_format(boxes, new_format=format)


@examples(800)
@given(
    sizes,
    st.lists(steps, min_size=1, max_size=4),
    st.sampled_from(["flat", "plane", "plane", "long", "many"]),
    st.sampled_from(["XYXY", "XYWH", "CXCYWH"]),
    st.sampled_from([torch.float32, torch.int64]),
    st.booleans(),
    st.integers(0, 999),
)
def test_masks_and_boxes_are_exact_for_the_same_draw(size, steps, mask, format, dtype, unwraps, seed):
    image = picture(*size, kind="tv")
    target = {"masks": masks_of(size, mask), "boxes": boxes_of(size, format, dtype), "labels": torch.arange(3)}
    steps = [*steps, v2.ToPureTensor()] if unwraps else steps
    pipeline = v2.Compose(steps)
    alone, actions = fused(pipeline, image, seed)
    assume(alone is not None)
    got_image, got = Recipe(pipeline)((image, target), Draws(seed), is_several=True)
    want = image, target
    for step in steps:
        want = with_the_same_draw(step, actions, want)
    assert_close(got_image, alone, 0)
    for name, field in want[1].items():
        assert (type(got[name]), got[name].dtype, vars(got[name])) == (type(field), field.dtype, vars(field))
        assert torch.equal(got[name], field), name


def test_a_crop_that_takes_nothing_away_leaves_a_box_beyond_the_edge_as_torchvision_does():
    sample = picture(10, 10, kind="tv"), boxes_of((10, 10), "XYXY", torch.float32)
    _, boxes = Recipe(v2.RandomCrop(10))(sample, Draws(0))
    assert boxes.max() == 12 and torch.equal(boxes, v2.RandomCrop(10)(sample)[1])


def test_after_unwrapping_the_first_field_is_the_image_as_it_is_unfused():
    sample = {"mask": masks_of((20, 20), "plane"), "image": picture(20, 20, kind="tv")}
    steps = v2.Compose([v2.RandomHorizontalFlip(1), v2.ToPureTensor(), v2.CenterCrop(8)])
    torch.testing.assert_close(Recipe(steps)(sample, Draws(0)), steps(sample))


def test_a_policy_refuses_a_mask_as_it_does_unfused():
    sample = picture(20, 20, kind="tv"), masks_of((20, 20), "plane")
    with pytest.raises(TypeError, match="not supported"):
        Recipe(v2.Compose([v2.RandomCrop(8), v2.RandAugment()]))(sample, Draws(0))


def test_a_mask_of_another_size_raises_as_it_does_unfused():
    with pytest.raises(ValueError, match="multiple"):
        Recipe(v2.RandomResizedCrop(8))((picture(20, 20), masks_of((20, 21), "plane")), Draws(0))


class Scenes:
    """The red channel is the mask, and the one box holds all that is green."""

    def __init__(self, call, *steps):
        self.call, self.transforms = call, v2.Compose(steps)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        pixels = np.zeros((30, 32 + index, 3), np.uint8)
        pixels[..., 0] = np.random.default_rng(index).integers(0, 20, pixels.shape[:2])
        pixels[5:25, 3 + index : 28, 1] = 255
        box = tv_tensors.BoundingBoxes([[3.0 + index, 5, 28, 25]], format="XYXY", canvas_size=pixels.shape[:2])
        return self.call(self.transforms, as_kind(pixels, "pil"), tv_tensors.Mask(pixels[..., 0].copy()), box, index)


def as_arguments(steps, image, mask, box, index):
    image, mask, box = steps(image, mask, box)
    return {"image": image, "mask": mask, "box": box, "index": index}


def with_a_target(steps, image, mask, box, index):
    image, target = steps(image, {"mask": mask, "box": box, "index": torch.tensor(index)})
    return {"image": image, "mask": target["mask"], "box": target["box"], "index": target["index"]}


def as_a_dict(steps, image, mask, box, index):
    return steps({"index": index, "mask": mask, "image": image, "box": box})


def untransformed(steps, *fields):
    return as_a_dict(identity, *fields)


def geometry():
    floats = v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None})
    crop = v2.RandomCrop(28, padding=3)
    return [crop, v2.RandomApply([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()], 0.8), v2.ToImage(), floats]


def refuse(*_):
    raise AssertionError("the batch was made sample by sample")


@pytest.mark.parametrize("call", [as_arguments, with_a_target, as_a_dict, untransformed])
def test_the_loader_keeps_them_together_on_the_fused_route(call, backend, monkeypatch):
    transform = v2.Compose(geometry()) if call is untransformed else None
    source = Scenes(call, *([v2.Identity()] if transform else geometry()))
    dataset = CachedDataset(source, transform=transform, backend=backend, fuse=True)
    filling = seeded_epochs(dataset, DataLoader, num_workers=2)
    if transform is None:
        one_by_one = CachedDataset(source, transform=identity, fuse=True)
        assert_same(seeded_epochs(one_by_one, DataLoader), filling)
    monkeypatch.setattr(CacheView, "finish", refuse)
    assert_same(seeded_epochs(dataset, DataLoader, num_workers=2), filling)
    assert_same(seeded_epochs(dataset, DataLoader, num_workers=1, collate_fn=lambda all: default_collate(all)), filling)
    loader = DataLoader(dataset, 12, num_workers=2)
    (batch,) = loader
    assert loader.stats().route == "fused" and batch["index"].tolist() == list(range(12))
    assert batch["mask"].dtype == torch.int64 and torch.equal(batch["mask"], batch["image"][:, 0].long())
    for image, (box,) in zip(batch["image"], batch["box"], strict=True):
        rows, columns = image[1].nonzero().T
        assert box.tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def first_channel(steps, image, mask, box, index):
    return steps(image, mask)[0][0], index


def from_the_end(steps, image, mask, box, index):
    result = steps(image, mask)
    return result[-2], result[-1]


def twice(steps, image, mask, box, index):
    image, mask = steps(image, mask)
    return image, image, mask


@pytest.mark.parametrize("call", [first_channel, from_the_end, twice])
def test_a_result_may_be_taken_apart_in_any_way(call):
    source = Scenes(call, v2.RandomVerticalFlip(1), v2.CenterCrop(20), v2.ToImage())
    assert_same(list(DataLoader(filled(source, fuse=True), 4, num_workers=2)), list(DataLoader(source, 4)))


def test_detection_is_fused_up_to_an_unknown_step_that_stats_names():
    def call(steps, image, mask, box, index):
        return steps(image, {"boxes": box, "labels": torch.tensor([index])})

    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    source = Scenes(call, v2.RandomHorizontalFlip(1), v2.CenterCrop((30, 6)), v2.SanitizeBoundingBoxes(4), *floats)
    loader = DataLoader(filled(source, fuse=True), 12, num_workers=1, collate_fn=identity)
    (samples,) = loader
    torch.testing.assert_close(samples, [source[index] for index in range(12)])
    assert "runs SanitizeBoundingBoxes" in loader.stats().reason
