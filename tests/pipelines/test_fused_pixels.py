"""For the same parameters, each fused step gives the pixels of the code that the recipe would have run."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from fusing import STD, as_levels, assert_close, fused, images, is_alike, normalize, photograph, picture, to_floats
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from strategies import examples
from timm.data import auto_augment as timms
from timm.data.random_erasing import RandomErasing as TimmsErasing
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from worker_cache._batching.fused.recipes import Draws, Recipe
from worker_cache._codec import pixels

NEAREST, BILINEAR, BICUBIC = InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC
#: In a smaller image, one pixel is more than a hundredth.
large_images = images(st.integers(24, 70))
factors = st.floats(0, 2) | st.sampled_from([0.5, 1.5, 2.0])


def only(value):
    return value, value


def assert_alike_or_refused(library, image, step, in_floats=False):
    pipeline = library.Compose([*(to_floats(library, image) if in_floats else []), step])
    try:
        want = pipeline(image)
    except (TypeError, ValueError, RuntimeError) as error:
        with pytest.raises(type(error)):
            Recipe(pipeline)(image, Draws(0))
    else:
        is_left_grey = type(step) is v1.Grayscale and step.num_output_channels == 3 and len(as_levels(want)) == 1
        assert is_alike(Recipe(pipeline)(image, Draws(0)) if is_left_grey else fused(pipeline, image)[0], want)


COLOUR_STEPS = {
    "brightness": lambda t, draw: t.ColorJitter(brightness=only(draw(factors))),
    "contrast": lambda t, draw: t.ColorJitter(contrast=only(draw(factors))),
    "saturation": lambda t, draw: t.ColorJitter(saturation=only(draw(factors))),
    "hue": lambda t, draw: t.ColorJitter(hue=only(draw(st.floats(-0.5, 0.5)))),
    "grayscale": lambda t, draw: t.Grayscale(draw(st.sampled_from([1, 3]))),
    "random grayscale": lambda t, draw: t.RandomGrayscale(1),
    "solarize": lambda t, draw: t.RandomSolarize(draw(st.integers(0, 260) | st.floats(0, 1)), 1),
    "posterize": lambda t, draw: t.RandomPosterize(draw(st.integers(1, 8)), 1),
    "invert": lambda t, draw: t.RandomInvert(1),
    "equalize": lambda t, draw: t.RandomEqualize(1),
    "autocontrast": lambda t, draw: t.RandomAutocontrast(1),
    "sharpness": lambda t, draw: t.RandomAdjustSharpness(draw(factors), 1),
    "blur": lambda t, draw: t.GaussianBlur(
        draw(st.tuples(*[st.sampled_from([1, 3, 9, 23])] * 2)), only(draw(st.floats(0.1, 5)))
    ),
}


@pytest.mark.parametrize("name", COLOUR_STEPS)
@examples(120)
@given(images(), st.booleans(), st.data())
def test_a_step_for_colour_is_alike_or_raises_as_torchvision_does(name, case, in_floats, data):
    library, image = case
    assert_alike_or_refused(library, image, COLOUR_STEPS[name](library, data.draw), in_floats)


@pytest.mark.parametrize("turn", [-0.5, -0.21, 0.003, 0.1, 0.37])
def test_pillows_hue_is_matched_on_all_colours_alike(turn):
    """A flat image has only one colour, so no colour may be far off."""
    cube = np.stack(np.meshgrid(*[np.arange(0, 256, 3, np.uint8)] * 3), -1).reshape(86, -1, 3)
    step, image = v1.ColorJitter(hue=only(turn)), Image.fromarray(cube)
    assert_close(fused(step, image)[0], step(image), 1)


@examples(200)
@given(large_images, st.integers(0, 999))
def test_jitter_does_its_parts_in_the_order_that_was_drawn(case, seed):
    library, image = case
    # The ranges do not overlap, so a factor shows whose it is.
    step = library.ColorJitter((0.6, 0.9), (1.0, 1.3), (1.4, 1.8), (-0.2, 0.2))
    got, drawn = fused(step, image, seed)
    functions = library.functional
    for factor, *_ in drawn:
        adjust = [functions.adjust_hue, functions.adjust_brightness, functions.adjust_contrast]
        image = [*adjust, functions.adjust_saturation][np.searchsorted([0.5, 0.95, 1.35], factor)](image, factor)
    assert len(drawn) == 4 and is_alike(got, image)


angles = st.floats(-180, 180) | st.sampled_from([0, 30, 45, 90, 180])
fills = st.sampled_from([0, 0, 200, None, (9, 120, 250)])
centers = st.sampled_from([None, None, (0, 0), (7, 11.5)])
filters = st.sampled_from([NEAREST, BILINEAR, BICUBIC])


@examples(400)
@given(large_images, angles, filters, centers, fills, st.booleans())
def test_a_rotation_is_alike(case, angle, filter, center, fill, in_floats):
    library, image = case
    filter = BILINEAR if filter == BICUBIC and (in_floats or not isinstance(image, Image.Image)) else filter
    fill = fill[: pixels.form_of(image).channels] if type(fill) is tuple else fill
    fill = fill and np.divide(fill, 255).tolist() if in_floats else fill
    assert_alike_or_refused(library, image, library.RandomRotation(only(angle), filter, False, center, fill), in_floats)


@examples(100)
@given(large_images, angles, st.sampled_from([NEAREST, BILINEAR]), st.sampled_from([0, None, -1.5]))
def test_normalised_floats_are_turned_and_blurred_alike(case, angle, filter, fill):
    library, image = case
    floats = [*to_floats(library, image), normalize(library, image)]
    steps = [*floats, library.RandomRotation(only(angle), filter, fill=fill), library.GaussianBlur(5, only(1.0))]
    got, want = fused(library.Compose(steps), image)[0], library.Compose(steps)(image)
    assert_close(got, want, 2, 1 / 255 / min(STD))


def test_floats_of_half_precision_are_erased():
    steps = [v2.ToImage(), v2.ToDtype(torch.float16, scale=True), v2.RandomErasing(1, value=2)]
    got, [(_, _, height, width, *_)] = fused(v2.Compose(steps), picture(30, 30))
    assert got.dtype == torch.float16 and (got == 2).sum() == 3 * height * width


@examples(400)
@given(large_images, filters, centers, st.sampled_from([0, 200]), st.integers(0, 999), st.data())
def test_an_affine_map_is_alike_for_the_same_draw(case, filter, center, fill, seed, data):
    library, image = case
    filter = filter if isinstance(image, Image.Image) or filter != BICUBIC else NEAREST
    ranges = [data.draw(st.sampled_from(each)) for each in ([0, 40], [None, (0.2, 0.3)], [None, (0.5, 2), (2, 2)])]
    shear = data.draw(st.sampled_from([None, 20, (-20, 20, -30, 30)]))
    got, [(angle, x, y, scale, *shear)] = fused(library.RandomAffine(*ranges, shear, filter, fill, center), image, seed)
    assert is_alike(got, library.functional.affine(image, angle, [x, y], scale, shear[:2], filter, fill, center))


@examples(400)
@given(images(), st.tuples(st.integers(1, 150), st.integers(1, 150)), st.booleans(), st.booleans(), st.booleans())
def test_the_nearest_filter_is_exact(case, size, is_exact, flips_first, antialias):
    library, image = case
    resize = library.Resize(size, InterpolationMode.NEAREST_EXACT if is_exact else NEAREST, antialias=antialias)
    pipeline = library.Compose([library.RandomHorizontalFlip(int(flips_first)), resize, library.RandomVerticalFlip(1)])
    assert_close(fused(pipeline, image)[0], pipeline(image), 0)


@examples(300)
@given(images(), st.tuples(*[st.integers(0, 9)] * 4), st.sampled_from([1, 2, 4]), fills | st.just(123.7), st.data())
def test_padding_is_exact(case, sides, count, fill, data):
    library, image = case
    mode = data.draw(st.sampled_from(["constant", "edge", "reflect", "symmetric"]))
    step = library.Pad(sides[:count], fill or 0, mode)
    pipeline = library.Compose([step, library.RandomVerticalFlip(1), *to_floats(library, image)])
    try:
        want = pipeline(image)
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        with pytest.raises(type(error)):
            Recipe(pipeline)(image, Draws(0))
    else:
        assert_close(Recipe(pipeline)(image, Draws(0)), want, 0, 1 / 255)


@pytest.mark.parametrize("name", timms.NAME_TO_OP)
@examples(40)
@given(
    st.sampled_from([picture, photograph]),
    st.tuples(st.integers(24, 70), st.integers(24, 70)),
    st.floats(0, 15) | st.integers(0, 10),
    st.sampled_from([Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC]),
    st.sampled_from([None, 15]),
)
def test_each_of_timms_operations_is_alike_with_one_of_its_signs(name, make, size, magnitude, filter, highest):
    hparams = {"translate_const": 17, "img_mean": (124, 116, 104), "interpolation": filter, "magnitude_max": highest}
    step, image = timms.AugmentOp(name, 1.0, magnitude, hparams), make(*size)
    got, drawn = fused(step, image)
    wanted = []
    for sign in (0.0, 1.0):
        with mock.patch.multiple(random, random=lambda sign=sign: sign, uniform=lambda *_: drawn[0][0]):
            wanted.append(step(image))
    assert any(is_alike(got, want) for want in wanted)


@pytest.mark.parametrize("fill", [33, (33,)])
def test_timms_warps_take_one_level_for_a_grey_image_alone(fill):
    step = timms.AugmentOp("Rotate", 1.0, 0.5, {"img_mean": fill, "interpolation": Image.Resampling.BICUBIC})
    grey = photograph(40, 40, 1)
    assert any(is_alike(fused(step, grey)[0], step(grey)) for _ in range(30))
    assert Recipe(v1.Compose([step, v1.ToTensor()])).whole_segment(pixels.Form(pixels.PIL, 3)) is None


@examples(200)
@given(images(st.integers(4, 40)), st.sampled_from(["bytes", "floats", "normalised"]), st.integers(0, 999), st.data())
def test_erasing_is_exact_for_the_same_box(case, moment, seed, data):
    library, image = case
    channels = pixels.form_of(image).channels
    value = data.draw(st.sampled_from([0, 7, (1, 2, 3)[:channels]] + [-0.3] * (moment != "bytes")))
    convert = [*to_floats(library, image), normalize(library, image)]
    if moment == "bytes" and library is v1 and isinstance(image, Image.Image):
        moment = "floats"
    count = {"bytes": 0, "floats": len(convert) - 1, "normalised": len(convert)}[moment]
    got, drawn = fused(
        library.Compose([*convert[:count], library.RandomErasing(1, value=value), *convert[count:]]), image, seed
    )

    def erase(each):
        values = torch.tensor(value, dtype=torch.float32).view(-1, 1, 1)
        return v2.functional.erase(each, *map(int, drawn[0][:4]), values) if drawn else each

    want = v1.Compose([*convert[:count], erase, *convert[count:]])(image)
    assert_close(got, want, 0, 1 / 255 * max(1, want.abs().max()))
    assert moment != "normalised" or torch.equal(got == 0, want == 0)


@pytest.mark.parametrize("erasing", [v1.RandomErasing(1, value="random"), TimmsErasing(1, mode="pixel", device="cpu")])
def test_noise_fills_the_box_and_nothing_else(erasing):
    image = photograph(60, 70)
    got, [(top, left, height, width, *_)] = fused(v1.Compose([v1.ToTensor(), erasing]), image, 3)
    changed = (got - v1.ToTensor()(image)).abs() > 1e-6
    assert changed[:, int(top) : int(top + height), int(left) : int(left + width)].all()
    assert changed.sum() == 3 * height * width


def steady_step(library, draw):
    sides = st.integers(24, 60)
    steps = [
        lambda: library.Resize(draw(st.tuples(sides, sides)), NEAREST),
        lambda: library.CenterCrop(draw(st.tuples(sides, sides))),
        lambda: library.Pad(draw(st.tuples(*[st.integers(0, 9)] * 4)), draw(st.integers(0, 255))),
        lambda: library.Pad(draw(st.integers(0, 9)), padding_mode=draw(st.sampled_from(["edge", "reflect"]))),
        lambda: library.RandomHorizontalFlip(1),
        lambda: library.RandomVerticalFlip(1),
        lambda: library.RandomInvert(1),
        lambda: library.RandomEqualize(1),
        lambda: library.RandomPosterize(5, 1),
        lambda: library.RandomRotation(only(90)),
        lambda: library.RandomApply([steady_step(library, draw), steady_step(library, draw)], draw(st.integers(0, 1))),
        lambda: library.RandomChoice([library.Compose([steady_step(library, draw)]), library.Pad(1)], [1, 0]),
    ]
    return draw(st.sampled_from(steps))()


@examples(500)
@given(images(st.integers(12, 30).map(lambda half: 2 * half)), st.integers(2, 7), st.data())
def test_any_sequence_of_exact_steps_is_exact_however_it_is_folded(case, count, data):
    library, image = case
    pipeline = library.Compose([steady_step(library, data.draw) for _ in range(count)])
    assert_close(fused(pipeline, image)[0], pipeline(image), 0)
