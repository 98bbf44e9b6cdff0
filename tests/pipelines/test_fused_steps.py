"""Fused steps against torchvision itself: the pixels for one box, the distribution of boxes, and damaged input."""

import math
from unittest import mock

import numpy as np
import pytest
import timm.data.transforms as timms
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from strategies import examples
from support import python
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from worker_cache._batching.fused import segments, structs
from worker_cache._batching.fused.recipes import Draws, Recipe
from worker_cache._codec import pixels

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
sides = st.integers(1, 70)
filters = st.sampled_from([InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])


def picture(height, width, channels=3, kind="pil"):
    """Noise with black and white patches, on which a cubic filter overshoots most."""
    rng = np.random.default_rng([height, width])
    array = rng.integers(0, 256, (height, width, channels), np.uint8)
    array[: height // 2] = np.where(array[: height // 2] > 127, 255, 0)
    if kind == "pil":
        return Image.fromarray(array.squeeze(2) if channels == 1 else array)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    return {"channels last": tensor, "planar": tensor.contiguous(), "tv": tv_tensors.Image(tensor)}[kind]


def as_levels(value):
    return v1.functional.pil_to_tensor(value).double() if isinstance(value, Image.Image) else value.double()


def assert_close(got, want, levels, level=1.0):
    assert type(got) is type(want) and getattr(got, "dtype", None) == getattr(want, "dtype", None)
    got, want = as_levels(got), as_levels(want)
    assert got.shape == want.shape
    assert (got - want).abs().max() <= (levels + 1e-3) * level


def fused(pipeline, image, seed=0):
    """The result of the kernel alone, and the rows and columns that it drew in its last pass."""
    recipe, form = Recipe(pipeline), pixels.form_of(image)
    run = segments.Segment(recipe.steps, recipe.operations, 0, form)
    assert run.end == len(recipe.steps)
    draw, render = segments.compiled()
    drawn = []

    def spy(images, windows, *more):
        drawn.append(windows[0].copy())
        return render(images, windows, *more)

    with mock.patch.object(segments, "compiled", lambda: (draw, spy)):
        result = run.one(pixels.pixels_of(image, form), seed, 0)
    return result, drawn[-1] if drawn else None


@st.composite
def images(draw):
    """A library, and an image that it takes."""
    library = draw(st.sampled_from([v1, v2]))
    kinds = ["pil", "channels last", "planar"] + ["tv"] * (library is v2)
    return library, picture(draw(sides), draw(sides), draw(st.sampled_from([1, 3])), draw(st.sampled_from(kinds)))


def to_floats(library, image):
    if library is v2:
        return [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return [v1.ToTensor() if isinstance(image, Image.Image) else v1.ConvertImageDtype(torch.float32)]


def normalize(library, image):
    channels = pixels.form_of(image).channels
    return library.Normalize(MEAN[:channels], STD[:channels])


@examples(400)
@given(images(), st.tuples(sides, sides), filters, st.sampled_from(["never", "first", "last"]), st.integers(0, 999))
def test_a_random_resized_crop_is_within_two_levels_for_the_same_box(case, size, filter, floats, seed):
    library, image = case
    assume(size[1] > 1)  # torch itself resizes a tensor to a single column wrongly
    crop = library.RandomResizedCrop(size, interpolation=filter)
    convert = [*to_floats(library, image), normalize(library, image)]
    before, after = (convert if floats == when else [] for when in ("first", "last"))
    flips = [library.RandomHorizontalFlip(), library.RandomVerticalFlip()]
    got, (rows, columns) = fused(library.Compose([*before, crop, *flips, *after]), image, seed)

    box = [int(axis[name]) for name in ("box_start", "box_length") for axis in (rows, columns)]
    same_box = v1.Lambda(lambda each: library.functional.resized_crop(each, *box, list(size), filter))
    same_flips = [type(flip)(p=float(axis["is_flipped"])) for flip, axis in zip(flips, (columns, rows), strict=True)]
    want = v1.Compose([*before, same_box, *same_flips, *after])(image)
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
def test_any_sequence_of_steady_steps_is_within_two_levels_or_raises_as_torchvision_does(case, data):
    library, image = case
    pipeline = library.Compose(data.draw(st.lists(steady_steps(library), min_size=1, max_size=4)))
    resizes = sum(isinstance(step, library.Resize) for step in pipeline.transforms)
    try:
        want = image
        for step in pipeline.transforms:
            want = step(want)
            assume(as_levels(want).shape[-1] > 1)
    except (ValueError, RuntimeError) as error:
        with pytest.raises(type(error)):
            Recipe(pipeline)(image, Draws(0))
    else:
        assert_close(Recipe(pipeline)(image, Draws(0)), want, 2 if resizes else 0)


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
    got, windows = fused(library.Compose([*before, crop, library.RandomHorizontalFlip(1)]), image, data.draw(sides))
    left, top, right, bottom = [padding] * 4 if isinstance(padding, int) else padding * (4 // len(padding))
    if got is None:
        assert mode in ("reflect", "symmetric") and (max(left, right) >= width or max(top, bottom) >= height)
        return
    top += max(size[0] - height - top - bottom, 0)
    left += max(size[1] - width - left - right, 0)
    offsets = iter([windows[0]["first"] + top, windows[1]["first"] + left])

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


def drawn(step, height, width, count=3000):
    run = segments.Segment([step], Recipe(step).operations, 0, pixels.Form(pixels.PIL, 3))
    table, windows = np.zeros(count, structs.IMAGE), np.zeros((count, 2), structs.AXIS)
    table["height"], table["width"] = height, width
    assert segments.compiled()[0](run._passes[0].steps, table, height * width, 0, windows) != (0, 0)
    return windows


def assert_one_distribution(ours, theirs):
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-5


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
    windows = drawn(v1.RandomResizedCrop(8, scale, ratio), height, width)
    (our_top, our_left), (our_tall, our_wide) = windows["box_start"].T, windows["box_length"].T
    ours = (our_top, our_left, our_tall, our_wide, our_tall * our_wide, our_tall / our_wide, our_top - our_left)
    for pair in zip(ours, (top, left, tall, wide, tall * wide, tall / wide, top - left), strict=True):
        assert_one_distribution(*pair)


def test_offsets_flips_and_timms_random_filter_are_uniform_and_independent():
    offsets = drawn(v1.RandomCrop(32, padding=(4, 2)), 32, 32)["first"]
    pairs, counts = np.unique(offsets, axis=0, return_counts=True)
    assert pairs.tolist() == [[top, left] for top in range(-2, 3) for left in range(-4, 5)]
    assert stats.chisquare(counts).pvalue > 1e-4
    flips = drawn(v2.RandomVerticalFlip(0.2), 8, 8)["is_flipped"]
    assert math.isclose(flips[:, 0].mean(), 0.2, abs_tol=0.03) and not flips[:, 1].any()
    cubic = drawn(timms.RandomResizedCropAndInterpolation(8, interpolation="random"), 20, 20)["filter"]
    assert math.isclose(cubic.mean(), 0.5, abs_tol=0.04) and (cubic[:, 0] == cubic[:, 1]).all()
    twice = v1.Compose([v1.RandomHorizontalFlip(), v1.RandomHorizontalFlip()])
    assert 70 < sum(fused(twice, picture(2, 2), seed)[1][1]["is_flipped"] for seed in range(200)) < 130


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
        (v1.Resize(9, InterpolationMode.NEAREST), picture(30, 20)),
        (v1.Resize(9, InterpolationMode.LANCZOS), picture(30, 20)),
        (v2.Resize(9, antialias=False), picture(30, 20, 3, "planar")),
        (v1.Resize(9), picture(30, 20).convert("RGBA")),
        (v1.Resize(9), picture(30, 20).convert("P")),
        (v1.Resize(9), picture(30, 20).convert("YCbCr")),
        (v1.Resize(9), picture(30, 20, 3, "planar").float()),
        (v2.Resize(9), tv_tensors.Mask(picture(30, 20, 1, "planar"))),
        (v2.RandomCrop(34, 2, fill={tv_tensors.Image: 9, "others": 1}), picture(30, 30, 3, "tv")),
        (OwnResize(9), picture(30, 20, 3, "planar")),
        (hooked(), picture(30, 20, 3, "planar")),
        (v2.ToDtype(torch.int16, scale=True), picture(30, 20, 3, "planar")),
    ],
)
def test_what_cannot_be_matched_runs_as_it_is(step, image):
    with mock.patch.object(segments, "compiled", side_effect=AssertionError):
        assert_close(Recipe(step)(image, Draws(0)), step(image), 0)


def test_a_crop_that_is_too_large_raises_torchvisions_error():
    with pytest.raises(ValueError, match="Required crop size"):
        Recipe(v1.Compose([v1.RandomCrop(40), v1.ToTensor()]))(picture(30, 50), Draws(0))


def test_a_tensor_in_any_order_of_dimensions_is_read_rightly():
    whole = picture(30, 20, 3, "planar")
    for image in (whole.transpose(1, 2), whole[:, ::2, 3:], whole[:1].expand(3, -1, -1), whole.permute(1, 0, 2)[:3]):
        assert_close(fused(v2.CenterCrop(3), image)[0], v2.CenterCrop(3)(image), 0)


def test_the_kernel_reads_nothing_outside_an_image_whatever_its_sizes_say(tmp_path):
    """The image lies between two pages that cannot be read, so that a stray read would kill the process."""
    source = """
        import ctypes, mmap
        import numpy as np
        from worker_cache._batching.fused import segments
        from worker_cache._batching.fused import structs

        draw, render = segments.compiled()
        page, rng = mmap.PAGESIZE, np.random.default_rng(0)
        memory = mmap.mmap(-1, 3 * page)
        start = np.frombuffer(memory, np.uint8).ctypes.data
        for guard in (start, start + 2 * page):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), page, 0) == 0
        out, outcomes = np.empty(1 << 16, np.uint8), []
        for turn in range(40_000):
            height, width, channels = rng.integers(1, 30), rng.integers(1, 30), rng.choice([1, 3])
            size = height * width * channels
            address = start + page if turn % 2 else start + 2 * page - size
            image = np.array([(address, size, height, width, channels, rng.integers(2))], structs.IMAGE)
            windows = np.zeros((1, 2), structs.AXIS)
            for axis, length in zip(windows[0], (height, width)):
                axis["box_start"] = rng.integers(length) * rng.integers(2)
                axis["box_length"] = length - axis["box_start"]
                axis["resized"] = axis["box_length"] if turn % 3 == 0 else rng.integers(1, 40)
                axis["first"], axis["length"] = rng.integers(-40, 40), rng.integers(1, 60)
                axis["filter"], axis["mode"], axis["is_flipped"] = rng.integers([2, 4, 2])
            if turn % 5 == 0:
                wrong = rng.choice([-1, 0, 2, 31, 1 << 32, (1 << 63) - 1, -(1 << 63)])
                table = image if turn % 10 else windows
                names = ["height", "width", "channels"] if turn % 10 else ["box_start", "box_length"]
                table[rng.choice(names)] = wrong
            levels = np.zeros(channels, structs.CHANNEL)
            outcomes.append(render(image, windows, rng.integers(4), levels, rng.integers(3), out.ctypes.data, len(out)))
        print(sum(outcomes))
    """
    assert 32_000 <= int(python(tmp_path, source).stdout) < 36_000
