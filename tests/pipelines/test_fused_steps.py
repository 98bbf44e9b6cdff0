"""Fused crops, resizes and conversions against torchvision itself: the pixels for one box, and how boxes are drawn."""

import math
from unittest import mock

import numpy as np
import pytest
import timm.data.transforms as timms
import torch
from fusing import (
    MEAN,
    STD,
    as_levels,
    assert_close,
    assert_one_distribution,
    drawn_by,
    fused,
    images,
    normalize,
    picture,
    sides,
    to_floats,
)
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from strategies import examples
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from worker_cache._batching.fused.engine import structs
from worker_cache._batching.fused.programs import Program
from worker_cache._batching.fused.recipes import Draws, Recipe

filters = st.sampled_from([InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])


@examples(400)
@given(images(), st.tuples(sides, sides), filters, st.sampled_from(["never", "first", "last"]), st.integers(0, 999))
def test_a_random_resized_crop_is_within_two_levels_for_the_same_box(case, size, filter, floats, seed):
    library, image = case
    assume(size[1] > 1)  # torch itself resizes a tensor to a single column wrongly
    crop = library.RandomResizedCrop(size, interpolation=filter)
    convert = [*to_floats(library, image), normalize(library, image)]
    before, after = (convert if floats == when else [] for when in ("first", "last"))
    flips = [library.RandomHorizontalFlip(seed % 2), library.RandomVerticalFlip(seed // 2 % 2)]
    got, (drawn, *_) = fused(library.Compose([*before, crop, *flips, *after]), image, seed)

    box = list(map(int, drawn[3:7]))
    same_box = v1.Lambda(lambda each: library.functional.resized_crop(each, *box, list(size), filter))
    want = v1.Compose([*before, same_box, *flips, *after])(image)
    assert_close(got, want, 2, 1 if floats == "never" else 1 / 255 / min(STD))


@st.composite
def steady_steps(draw, library):
    kind = draw(st.integers(0, 5))
    if kind == 0:
        return library.Resize(draw(st.tuples(sides, sides)), draw(filters))
    if kind == 1:
        shorter = draw(sides)
        return library.Resize(shorter, draw(filters), max_size=draw(st.sampled_from([None, shorter + 1, 2 * shorter])))
    if kind == 2 and library is v2:
        return v2.Resize(None, draw(filters), max_size=draw(sides))
    if kind <= 3:
        return library.CenterCrop(draw(st.tuples(sides, sides)))
    return (library.RandomHorizontalFlip if kind == 4 else library.RandomVerticalFlip)(p=draw(st.integers(0, 1)))


@examples(600)
@given(images(), st.data())
def test_any_sequence_of_steady_steps_is_within_two_levels_for_each_resize_or_raises_alike(case, data):
    library, image = case
    pipeline = library.Compose(data.draw(st.lists(steady_steps(library), min_size=1, max_size=4)))
    resizes = sum(isinstance(step, library.Resize) for step in pipeline.transforms)
    try:
        want = image
        for step in pipeline.transforms:
            want = step(want)
            assume(as_levels(want).shape[-1] > 1)
    except (ValueError, RuntimeError) as error:
        assume("INTERNAL ASSERT" not in str(error))  # as torch 2.6 fails on a single column
        with pytest.raises(type(error)):
            Recipe(pipeline)(image, Draws(0))
    else:
        assert_close(Recipe(pipeline)(image, Draws(0)), want, 2 * resizes)


paddings = st.integers(0, 9) | st.sampled_from([1, 2, 4]).flatmap(lambda n: st.tuples(*[st.integers(0, 9)] * n))


@examples(400)
@given(images(), st.tuples(sides, sides), paddings, st.sampled_from(structs.PADDING_MODES), st.data())
def test_a_padded_crop_is_exact_for_the_same_offsets(case, size, padding, mode, data):
    library, image = case
    if_needed = mode == "constant" and data.draw(st.booleans())
    height, width = as_levels(image).shape[1:]
    size = size if if_needed else (min(size[0], height), min(size[1], width))
    in_floats = data.draw(st.booleans())
    before = [*to_floats(library, image), normalize(library, image)] if in_floats else []
    fill = data.draw(st.sampled_from([0, 7] + [-0.5] * in_floats))
    crop = library.RandomCrop(size, padding, if_needed, fill, mode)
    got, drawn = fused(library.Compose([*before, crop, library.RandomHorizontalFlip(1)]), image, data.draw(sides))
    left, top, right, bottom = [padding] * 4 if isinstance(padding, int) else padding * (4 // len(padding))
    if got is None:
        with pytest.raises((RuntimeError, IndexError)):
            library.Compose([*before, crop])(image)
        return
    top += max(size[0] - height - top - bottom, 0)
    left += max(size[1] - width - left - right, 0)
    offsets = iter([int(drawn[0][0]) + top, int(drawn[0][1]) + left])

    def same_offsets(low, high, size):
        return torch.tensor([next(offsets)]).reshape(size)

    padded = as_levels(library.Pad(padding)(image)).shape[1:]
    if library is v2 and padded[0] == size[0]:  # v2 draws nothing where there is no choice
        next(offsets)
    with mock.patch.object(torch, "randint", same_offsets):
        want = library.Compose([*before, crop, library.RandomHorizontalFlip(1)])(image)
    assert_close(got, want, 0, 1 / 255 if in_floats else 1)


@pytest.mark.parametrize("kind", ["pil", "array"])
@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToTensor()],
        [v1.ToTensor(), v1.Normalize(0.5, 0.5, inplace=True)],
        [timms.MaybeToTensor(), v1.Normalize(torch.tensor(MEAN), torch.tensor(STD))],
        [v2.ToImage()],
        [v2.ToImage(), v2.ToDtype(torch.float32)],
        [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float64, "others": None}, scale=True), v2.ToPureTensor()],
        [v2.ToImage(), v2.ConvertImageDtype(torch.float16), v2.Normalize(MEAN, STD)],
        [v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True)],
    ],
)
def test_conversions_give_torchvisions_types_and_values(steps, kind):
    image = picture(20, 30) if kind == "pil" else np.array(picture(20, 30))
    want = v1.Compose(steps)(image)
    got, _ = fused(v1.Compose(steps), image)
    assert_close(got, want, 1 if want.dtype.itemsize == 2 else 0, float(want.max() - want.min()) / 255)
    if want.dtype == torch.float32 and want.max() == 1:
        assert (got.min(), got.max()) == (want.min(), 1)


@examples(25)
@given(
    st.integers(8, 600),
    st.integers(8, 600),
    st.sampled_from([(0.08, 1.0), (0.5, 0.6), (0.9, 1.3)]),
    st.sampled_from([(3 / 4, 4 / 3), (1.0, 1.0), (1.0, 3.0)]),
)
def test_boxes_follow_torchvisions_distribution(height, width, scale, ratio):
    torch.manual_seed(0)
    image = torch.empty(1, height, width)
    top, left, tall, wide = np.array([v1.RandomResizedCrop.get_params(image, scale, ratio) for _ in range(1000)]).T
    boxes = np.array(drawn_by(v1.RandomResizedCrop(8, scale, ratio), height, width))
    our_top, our_left, our_tall, our_wide = boxes[:, 0, 3:7].T
    ours = (our_top, our_left, our_tall, our_wide, our_tall * our_wide, our_tall / our_wide, our_top - our_left)
    for pair in zip(ours, (top, left, tall, wide, tall * wide, tall / wide, top - left), strict=True):
        assert_one_distribution(*pair)


def test_offsets_flips_and_timms_random_filter_are_uniform_and_independent():
    offsets = np.array(drawn_by(v1.RandomCrop(32, padding=(4, 2)), 32, 32))[:, 0, :2]
    pairs, counts = np.unique(offsets, axis=0, return_counts=True)
    assert pairs.tolist() == [[top, left] for top in range(-2, 3) for left in range(-4, 5)]
    assert stats.chisquare(counts).pvalue > 1e-4
    assert math.isclose(np.mean(list(map(len, drawn_by(v2.RandomVerticalFlip(0.2), 8, 8)))), 0.2, abs_tol=0.03)
    filters = np.array(drawn_by(timms.RandomResizedCropAndInterpolation(8, interpolation="random"), 20, 20))[:, 0, 0]
    assert math.isclose((filters == structs.BICUBIC).mean(), 0.5, abs_tol=0.04)
    twice = drawn_by(v1.Compose([v1.RandomHorizontalFlip(), v1.RandomHorizontalFlip()]), 2, 2)
    assert math.isclose(np.mean([len(flips) == 1 for flips in twice]), 0.5, abs_tol=0.04)


class OwnResize(v1.Resize):
    def forward(self, image):
        return super().forward(image).flip(2)


def hooked():
    step = v1.Resize(9)
    step.register_forward_hook(lambda module, inputs, result: result // 2)
    return step


@pytest.mark.parametrize(
    ("step", "image"),
    [
        (v1.Resize(9, InterpolationMode.LANCZOS), picture(30, 20)),
        (v2.Resize(9, antialias=False), picture(30, 20, 3, "planar")),
        (v1.Resize(9), picture(30, 20).convert("RGBA")),
        (v1.Resize(9), picture(30, 20).convert("P")),
        (v1.Resize(9), picture(30, 20).convert("YCbCr")),
        (v1.Resize(9), picture(30, 20, 3, "planar").float()),
        (v2.Resize(9), tv_tensors.Mask(picture(30, 20, 1, "planar"))),
        (v1.RandomRotation((30, 30), expand=True), picture(30, 20)),
        (v1.Pad(-2), picture(30, 20)),
        (OwnResize(9), picture(30, 20, 3, "planar")),
        (hooked(), picture(30, 20, 3, "planar")),
        (v2.ToDtype(torch.int16, scale=True), picture(30, 20, 3, "planar")),
    ],
)
def test_what_cannot_be_matched_runs_as_it_is(step, image):
    with mock.patch.object(Program, "render", side_effect=AssertionError):
        assert_close(Recipe(step)(image, Draws(0)), step(image), 0)


def test_a_crop_that_is_too_large_raises_torchvisions_error():
    with pytest.raises(ValueError, match="Required crop size"):
        Recipe(v1.Compose([v1.RandomCrop(40), v1.ToTensor()]))(picture(30, 50), Draws(0))


def test_a_tensor_in_any_order_of_dimensions_is_read_rightly():
    whole = picture(30, 20, 3, "planar")
    for image in (whole.transpose(1, 2), whole[:, ::2, 3:], whole[:1].expand(3, -1, -1), whole.permute(1, 0, 2)[:3]):
        assert_close(fused(v2.CenterCrop(3), image)[0], v2.CenterCrop(3)(image), 0)
