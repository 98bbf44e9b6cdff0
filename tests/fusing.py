"""Images, and ways to hold the kernels to a library's own steps."""

from importlib.resources import files

import numpy as np
import torch
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from worker_cache._batching.fused import segments, stored_images
from worker_cache._batching.fused.engine import structs
from worker_cache._batching.fused.programs import Batch
from worker_cache._batching.fused.recipes import Recipe
from worker_cache._codec import pixels

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
sides = st.integers(1, 70)
PHOTO = np.array(Image.open(files("skimage") / "data" / "coffee.png").convert("RGB"))


def as_kind(array, kind):
    if kind == "pil":
        return Image.fromarray(array.squeeze(2) if array.shape[2] == 1 else array)
    tensor = torch.from_numpy(np.ascontiguousarray(array)).permute(2, 0, 1)
    return {"channels last": tensor, "planar": tensor.contiguous(), "tv": tv_tensors.Image(tensor)}[kind]


def picture(height, width, channels=3, kind="pil"):
    """Noise with black and white patches, on which a cubic filter overshoots most."""
    rng = np.random.default_rng([height, width])
    array = rng.integers(0, 256, (height, width, channels), np.uint8)
    array[: height // 2] = np.where(array[: height // 2] > 127, 255, 0)
    return as_kind(array, kind)


def photograph(height, width, channels=3, kind="pil"):
    return as_kind(PHOTO[60::4, 100::4][:height, :width, :channels], kind)


@st.composite
def images(draw, sides=sides):
    """A library, and an image that it takes."""
    library, make = draw(st.sampled_from([v1, v2])), draw(st.sampled_from([picture, photograph]))
    kinds = ["pil", "channels last", "planar"] + ["tv"] * (library is v2)
    return library, make(draw(sides), draw(sides), draw(st.sampled_from([3, 3, 1])), draw(st.sampled_from(kinds)))


def to_floats(library, image):
    if library is v2:
        return [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return [v1.ToTensor() if isinstance(image, Image.Image) else v1.ConvertImageDtype(torch.float32)]


def normalize(library, image):
    channels = pixels.form_of(image).channels
    return library.Normalize(MEAN[:channels], STD[:channels])


def as_levels(value):
    return v1.functional.pil_to_tensor(value).double() if isinstance(value, Image.Image) else value.double()


def errors(got, want):
    assert type(got) is type(want) and getattr(got, "dtype", None) == getattr(want, "dtype", None)
    got, want = as_levels(got), as_levels(want)
    assert got.shape == want.shape
    return (got - want).abs()


def assert_close(got, want, levels, level=1.0):
    assert errors(got, want).max() <= (levels + 1e-3) * level


def is_alike(got, want):
    """Within 1 level on average, with 99% of the values within 6. Floats go from 0 to 1."""
    apart = errors(got, want) * (255 if getattr(want, "dtype", torch.uint8).is_floating_point else 1)
    return bool(apart.mean() <= 1 and (apart <= 6).double().mean() >= 0.99)


def segment_of(pipeline, form):
    """One that has all the steps, so that none of them can run as it is."""
    recipe = Recipe(pipeline)
    segment = segments.Segment(recipe.steps, recipe.operations, 0, form)
    assert segment.end == len(recipe.steps), (recipe.unknown_steps(), segment.left_out)
    return segment


def fused_many(pipeline, image, count, seed=0):
    """What the kernels alone make of copies of an image, and the numbers that each one's actions drew."""
    form = pixels.form_of(image)
    segment, source = segment_of(pipeline, form), pixels.pixels_of(image, form)
    drawn = segment.program.draw(stored_images.table_of([source] * count), [Batch(count, seed)])
    results = drawn and segment.render(drawn, None)
    if not results:
        return None, None
    return results[0].one_by_one(), [
        [numbers for _, numbers in each] for each in segment.program.actions_by_image(drawn)
    ]


def fused(pipeline, image, seed=0):
    results, drawn = fused_many(pipeline, image, 1, seed)
    return (None, None) if results is None else (results[0], drawn[0])


def drawn_by(step, height, width, count=3000, form=pixels.Form(pixels.TENSOR, 3)):  # noqa: B008
    """For each of many images, the numbers that its actions drew."""
    segment = segment_of(step, form)
    table = np.array([(0, 1 << 40, height, width, form.channels, False, 0, 0, 0)] * count, structs.IMAGE)
    drawn = segment.program.draw(table, [Batch(count, height * width)])
    return [[numbers for _, numbers in each] for each in segment.program.actions_by_image(drawn)]


def assert_one_distribution(ours, theirs):
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-5
