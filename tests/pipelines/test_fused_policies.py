"""Parameters and policies against the libraries themselves, by the distributions of their draws and results."""

import collections
import itertools
import random
from unittest import mock

import numpy as np
import pytest
import timm.data
import torch
from fusing import as_levels, assert_one_distribution, drawn_by, fused, fused_many, is_alike, photograph, picture
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from strategies import examples
from support import seed_all
from timm.data import auto_augment as timms
from timm.data.random_erasing import RandomErasing as TimmsErasing
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from worker_cache._batching.fused.recipes import Draws, Recipe
from worker_cache._codec import pixels

LIBRARIES = pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
PILLOW = pixels.Form(pixels.PIL, 3)


@pytest.fixture(autouse=True)
def seeded():
    seed_all(0)


def assert_same_frequencies(ours, theirs):
    ours, theirs = collections.Counter(ours), collections.Counter(theirs)
    assert ours.keys() == theirs.keys()
    assert len(ours) == 1 or stats.chi2_contingency([[ours[key], theirs[key]] for key in ours]).pvalue > 1e-5


def features(results):
    """Numbers that show colour, contrast, sharpness and where things are."""
    values = torch.stack(list(map(as_levels, results)))
    values = values if values.max() > 20 else values * 57
    height, width = values.shape[-2:]
    halves = values[..., : height // 2, :], values[..., : width // 2], values[..., -3:, -3:], values[..., :3, :]
    parts = [*values.unbind(1), *halves, values.diff().abs(), values.diff(dim=1).abs()]
    return [*(part.flatten(1).mean(1).numpy() for part in parts), values.flatten(1).std(1).numpy()]


def assert_outputs_alike(step, image, count=1200, ours=None):
    """Results that are within a level count as equal, so noise of that size is added to both."""
    rng = np.random.default_rng(0)
    our_results, their_results = fused_many(ours or step, image, 2 * count)[0], [step(image) for _ in range(count)]
    for pair in zip(features(our_results), features(their_results), strict=True):
        assert_one_distribution(*(each + rng.normal(0, 1, len(each)) for each in pair))


POLICIES = {
    "RandAugment": lambda t: t.RandAugment(),
    "strong RandAugment": lambda t: t.RandAugment(3, 9, 10, InterpolationMode.BILINEAR, fill=[9, 120, 250]),
    "TrivialAugmentWide": lambda t: t.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR),
    **{each.name: lambda t, each=each: t.AutoAugment(each) for each in v1.AutoAugmentPolicy},
}


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize(("library", "kind"), [(v1, "pil"), (v2, "tv")], ids=["v1", "v2"])
def test_the_outputs_of_torchvisions_policies_have_its_distribution(name, library, kind):
    assert_outputs_alike(POLICIES[name](library), photograph(30, 44, kind=kind))


TIMM = {
    "rand-m9-mstd0.5-inc1": {"interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"},
    "rand-m7-n3-p0.8-mstd101": {"interpolation": "random", "re_prob": 0.6, "re_mode": "rand", "re_count": 3},
    "rand-m12-mmax15-mstd2-tweights": {"re_prob": 0.5},
    "rand-m9-t3aw": {},
    "original-mstd0.5": {},
    "v0r": {},
    "3a": {"color_jitter": 0.3},
    "augmix-m5-w4-d2": {},
    "augmix-m8-a0.5": {},
    None: {
        "color_jitter": (0.4, 0.4, 0.4, 0.1),
        "color_jitter_prob": 0.8,
        "grayscale_prob": 0.2,
        "gaussian_blur_prob": 0.1,
    },
}


@pytest.mark.parametrize("policy", TIMM)
def test_the_outputs_of_timms_recipes_have_its_distribution(policy):
    steps = timm.data.create_transform(32, is_training=True, auto_augment=policy, scale=(0.9, 1), **TIMM[policy])
    assert_outputs_alike(steps, photograph(40, 40))


def test_the_comparison_of_outputs_tells_two_policies_apart():
    with pytest.raises(AssertionError):
        assert_outputs_alike(v1.RandAugment(2, 9), photograph(30, 44), ours=v1.RandAugment(2, 14))


@LIBRARIES
@pytest.mark.parametrize("kind", ["pil", "planar"])
@pytest.mark.parametrize("filter", [InterpolationMode.NEAREST, InterpolationMode.BILINEAR])
@pytest.mark.parametrize("policy", ["RandAugment", "TrivialAugmentWide"])
def test_a_policy_gives_each_result_that_torchvision_can_give_and_no_other(library, kind, filter, policy):
    """A magnitude of 20 shears by a fifth, at which many centres fall on the border of two pixels."""
    step = library.RandAugment(1, 20, 31, filter) if policy == "RandAugment" else library.TrivialAugmentWide(4, filter)
    image = picture(30, 40, kind=kind)
    ours, theirs = (
        {as_levels(each).numpy().tobytes(): each for each in results}.values()
        for results in (fused_many(step, image, 2000)[0], [step(image) for _ in range(1500)])
    )
    matches = np.array([[is_alike(got, want) for want in theirs] for got in ours])
    assert matches.any(0).all() and matches.any(1).all()


def test_augmix_is_alike_for_the_same_draw():
    step, image = timms.AugMixAugment([timms.AugmentOp("Invert", 0.5)], width=3, depth=1), picture(30, 40)
    for seed in range(10):
        got, drawn = fused(step, image, seed)
        # An inversion has 0 for its first number, as the beginning has. The end of a chain has 1, and the end 2.
        ends = [place for place, (stage, *_) in enumerate(drawn) if stage == 1]
        inverts = iter([place > 1 and drawn[place - 1][0] == 0 for place in ends])
        weights = {"dirichlet": lambda _, ends=ends, drawn=drawn: [drawn[place][1] for place in ends]}
        with (
            mock.patch.multiple(np.random, beta=lambda *_, drawn=drawn: drawn[-1][1], **weights),
            mock.patch.object(random, "random", lambda inverts=inverts: 0 if next(inverts) else 1),
        ):
            assert is_alike(got, step(image))


@pytest.mark.parametrize("alpha", [0.3, 1.0, 4.0])
def test_the_weights_of_augmix_have_numpys_distributions(alpha):
    drawn = np.array(drawn_by(timms.AugMixAugment([timms.AugmentOp("Invert", 0)], alpha), 8, 8, form=PILLOW))
    for chain in (1, 3):
        assert_one_distribution(drawn[:, chain, 1], np.random.dirichlet([alpha] * 3, 3000)[:, 0])
    assert_one_distribution(drawn[:, -1, 1], np.random.beta(alpha, alpha, 3000))


@pytest.mark.parametrize("name", [name for name, function in timms.LEVEL_TO_ARG.items() if function])
@pytest.mark.parametrize(("deviation", "highest"), [(0.5, None), (4, 14), (float("inf"), None)])
def test_timms_magnitudes_have_its_distribution(name, deviation, highest):
    step = timms.AugmentOp(name, 0.7, 9, {"magnitude_std": deviation, "magnitude_max": highest, "translate_const": 50})
    drawn = drawn_by(step, 8, 8, form=PILLOW)
    step.aug_fn = lambda image, amount, **_: amount
    theirs = [amount for _ in range(3000) if (amount := step(None)) is not None]
    if name == "Desaturate":
        theirs = np.clip(np.subtract(1, theirs), 0, 1)
    if name == "GaussianBlurRand":
        theirs = [random.uniform(0.1, 2 * each) for each in theirs]
    ours = [actions[0][0] for actions in drawn if actions]
    assert abs(len(ours) - len(theirs)) < 150
    assert_one_distribution(np.round(ours, 9), np.round(theirs, 9))


@LIBRARIES
def test_jitter_has_torchvisions_factors_and_all_orders_equally_often(library):
    ranges = [(0.6, 0.9), (1.0, 1.3), (1.4, 1.8), (-0.2, 0.2)]
    factors = np.array(drawn_by(library.ColorJitter(*ranges), 8, 8))[:, :, 0]
    orders, *theirs = zip(*(v1.ColorJitter.get_params(*ranges) for _ in range(3000)), strict=True)
    parts = np.array([3, 0, 1, 2])[np.searchsorted([0.5, 0.95, 1.35], factors)]
    assert_same_frequencies(map(tuple, parts.tolist()), (tuple(order.tolist()) for order in orders))
    for part, their_factors in enumerate(theirs):
        assert_one_distribution(factors[parts == part], their_factors)
    assert abs(np.corrcoef(factors[parts == 0], factors[parts == 1])[0, 1]) < 0.07


@examples(20)
@given(st.integers(8, 300), st.integers(8, 300), st.sampled_from([None, (-5, 20), (-5, 20, 3, 9)]))
def test_affine_maps_rotations_and_blurs_have_torchvisions_distributions(height, width, shear):
    ranges = (-10, 40), (0.1, 0.3), (0.5, 2), shear
    ours = np.array(drawn_by(v2.RandomAffine(*ranges), height, width))[:, 0, :6]
    theirs = [np.hstack(v1.RandomAffine.get_params(*ranges, [width, height])) for _ in range(1000)]
    for pair in zip(ours.T, np.transpose(theirs), strict=True):
        assert_one_distribution(*pair)
    for step, their_draw in (
        (v2.RandomRotation((-10, 40)), lambda: v1.RandomRotation.get_params((-10, 40))),
        (v2.GaussianBlur(3, (0.3, 3)), lambda: v1.GaussianBlur.get_params(0.3, 3)),
    ):
        assert_one_distribution(np.array(drawn_by(step, height, width))[:, 0, 0], [their_draw() for _ in range(1000)])


def erased(results):
    """The share, the mean row and the mean column of what is not 1."""
    masks = torch.stack(list(results))[:, 0].ne(1).double()
    rows, columns = (masks.mean(axis) @ torch.arange(masks.shape[3 - axis]).double() for axis in (2, 1))
    return masks.mean((1, 2)), rows, columns, masks.amax(1).sum(1), masks.amax(2).sum(1)


@pytest.mark.parametrize(
    "step",
    [
        v1.RandomErasing(),
        v2.RandomErasing(0.9, (0.3, 0.9), (1, 4), value="random"),
        TimmsErasing(0.8, max_count=4, mode="rand", device="cpu"),
    ],
)
def test_erased_boxes_have_the_librarys_distribution(step):
    steps, white = (
        v1.Compose([v1.ConvertImageDtype(torch.float32), step]),
        torch.full((3, 20, 30), 255, dtype=torch.uint8),
    )
    theirs = erased(steps(white) for _ in range(2000))
    for pair in zip(erased(fused_many(steps, white, 3000)[0]), theirs, strict=True):
        assert_one_distribution(*(each.round(decimals=6) for each in pair))


@pytest.mark.parametrize("mode", ["pixel", "rand"])
def test_erasing_draws_independent_normal_numbers(mode):
    step = TimmsErasing(1, 0.2, 0.3, mode=mode, device="cpu")
    results = torch.stack(fused_many(v1.Compose([v1.ToTensor(), step]), picture(40, 40).point([255] * 768), 2000)[0])
    is_erased = results.ne(1).all(1)
    if mode == "rand":
        noise = torch.stack(
            [result[:, mask].unique(dim=1)[:, 0] for result, mask in zip(results, is_erased, strict=True)]
        )
    else:
        noise = results.permute(0, 2, 3, 1)[is_erased]
        assert abs((noise.abs() > 3.8).double().mean() / (2 * stats.norm.sf(3.8)) - 1) < 0.25
    assert stats.kstest(noise.flatten(), "norm").pvalue > 1e-4
    together = np.corrcoef([*noise[1:].T.numpy(), noise[:-1, 0].numpy()])
    assert np.abs(together - np.eye(4)).max() < 4 / len(noise) ** 0.5


CUBIC = v2.Resize((20, 20), InterpolationMode.BICUBIC)
FLOATS = v2.ToImage(), v2.ToDtype(torch.float32, scale=True)


@pytest.mark.parametrize(
    ("first", "sometimes"),
    [
        ([*FLOATS, v2.RandomCrop(20, 4, fill=-1)], []),
        ([*FLOATS, CUBIC], []),
        ([*FLOATS, CUBIC, v2.Pad(2)], [v2.RandomCrop(20, 9)]),
        (FLOATS, [CUBIC]),
        ([], [v2.Pad(50, padding_mode="reflect"), v2.CenterCrop(20)]),
        ([], [v2.Pad(50, padding_mode="symmetric"), v2.CenterCrop(20)]),
    ],
)
def test_a_step_happens_as_often_where_the_kernels_cannot_do_all(first, sometimes):
    recipe = Recipe(v2.Compose([*first, v2.RandomApply([*sometimes, v2.Grayscale(3)], 0.5), v2.ToImage()]))
    results = [recipe(photograph(20, 20), Draws(seed)) for seed in range(400)]
    assert 160 < sum(torch.equal(each[0], each[2]) for each in results) < 240


def marker(library, number):
    """A step whose one action shows which it is."""
    return library.RandomPosterize(number, 1)


@LIBRARIES
def test_choices_and_chances_have_torchvisions_frequencies(library):
    pair = library.RandomApply(
        [marker(library, 1), library.RandomChoice([marker(library, 2), marker(library, 3)])], 0.3
    )
    rare = library.RandomPosterize(4, 0.2)
    steps = library.Compose(
        [library.RandomChoice([pair, rare, marker(library, 5), marker(library, 6)], [5, 3, 1, 0])] * 2
    )
    theirs = []

    def note(step, image):
        if random.random() < step.p:
            theirs[-1].append(step.bits)

    with mock.patch.object(library.RandomPosterize, "__call__", note):
        for _ in range(3000):
            theirs.append([])
            steps(None)
    ours = ([int(numbers[0]) for numbers in actions] for actions in drawn_by(steps, 8, 8))
    assert_same_frequencies(map(tuple, ours), map(tuple, theirs))


def test_timms_weighted_picks_do_not_repeat_and_have_numpys_frequencies():
    ops, weights = [timms.AugmentOp("PosterizeOriginal", 1, level) for level in (0, 3, 5, 8)], [0.5, 0.3, 0.15, 0.05]
    drawn = drawn_by(timms.RandAugment(ops, 2, np.array(weights)), 8, 8, 6000, PILLOW)
    ours = [tuple(int(numbers[0]) for numbers in actions) for actions in drawn]
    assert set(ours) == set(itertools.permutations(range(4, 8), 2))
    assert_same_frequencies(
        ours, (tuple(np.random.choice(range(4, 8), 2, False, weights).tolist()) for _ in range(6000))
    )
