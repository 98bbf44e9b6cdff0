"""A step that is not quite the one that we know runs as it is, and `stats()` names it."""

import functools
from unittest import mock

import pytest
import torch
from fusing import picture
from PIL import ImageOps
from support import Made, assert_same, filled
from timm.data import auto_augment as timms
from timm.data import transforms as timms_steps
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from worker_cache import DataLoader
from worker_cache._batching.fused import operations


def black(image, *_, **__):
    return image.point([0] * 768)


def black_method(self, image, *_):
    return black(image)


class OwnJitter(v1.ColorJitter):
    forward = black_method


def photo(index):
    return picture(24, 24)


def read(*steps, **options):
    dataset = filled(Made(photo, 4), transform=v1.Compose(steps), fuse=True)
    loader = DataLoader(dataset, 4, **options)
    (batch,) = loader
    return batch, loader.stats()


def only_solarize(step):
    step._AUGMENTATION_SPACE = {"Solarize": (lambda bins, height, width: torch.zeros(bins), False)}


def disguised(patch):
    cls = type("ColorJitter", (v1.ColorJitter,), {"forward": black_method, "__module__": v1.ColorJitter.__module__})
    return cls(0.1)


def rotate():
    return timms.AugmentOp("Rotate", 1.0)


def changed(make, change):
    """The step has been read once before the change."""

    def made(patch):
        step = make()
        assert operations.operation_of(step) is not None
        change(patch, step)
        return step

    return made


CHANGES = {
    "a subclass": lambda patch: OwnJitter(0.1),
    "a subclass in disguise": disguised,
    "a subclass inside a choice": lambda patch: v2.RandomChoice([v2.RandomApply([OwnJitter(0.1)], 1)]),
    "its class's method": changed(
        v1.ColorJitter, lambda patch, _: patch.setattr(v1.ColorJitter, "forward", black_method)
    ),
    "a method that its class inherits": changed(
        lambda: v2.RandomInvert(1),
        lambda patch, _: patch.setattr(v2.Transform, "_call_kernel", lambda *each: black(each[2])),
    ),
    "a method that its class lacked": changed(
        lambda: v2.RandomInvert(1), lambda patch, _: patch.setattr(v2.RandomInvert, "__call__", black_method)
    ),
    "a method under the old name": changed(
        v1.ColorJitter,
        lambda patch, _: patch.setattr(
            v1.ColorJitter, "forward", functools.wraps(v1.ColorJitter.forward)(lambda *each: black(each[1]))
        ),
    ),
    "its own way to draw": changed(
        v1.ColorJitter, lambda patch, step: setattr(step, "get_params", lambda *_: ([0], 0.0, None, None, None))
    ),
    "its own way to draw in v2": changed(
        v2.ColorJitter,
        lambda patch, step: setattr(
            step, "make_params", lambda _: {**v2.ColorJitter((0, 0)).make_params([]), "fn_idx": [0]}
        ),
    ),
    "a hook": changed(v2.ColorJitter, lambda _, step: step.register_forward_hook(lambda *each: black(each[2]))),
    "a function that it calls": changed(
        lambda: v1.RandomInvert(1), lambda patch, _: patch.setattr(v1.functional, "invert", black)
    ),
    "a function that its function calls": changed(
        lambda: v1.RandomInvert(1),
        lambda patch, _: patch.setattr(v1.functional.F_pil, "invert", mock.Mock(wraps=black)),
    ),
    "a function of Pillow that it calls": changed(
        lambda: v1.RandomInvert(1), lambda patch, _: patch.setattr(ImageOps, "invert", black)
    ),
    "what applies a policy": changed(
        v1.RandAugment, lambda patch, _: patch.setattr(v1.autoaugment, "_apply_op", black)
    ),
    "the function of timm's operation": changed(
        lambda: timms.RandAugment([rotate()]), lambda _, step: setattr(step.ops[0], "aug_fn", black)
    ),
    "a function with the name of timm's": changed(
        rotate,
        lambda _, step: setattr(step, "aug_fn", functools.wraps(timms.rotate)(lambda image, *_, **__: black(image))),
    ),
    "the pipeline around it": changed(
        lambda: v1.RandomApply([v2.Compose([v2.RandomInvert()])], 1),
        lambda patch, _: patch.setattr(v2.Compose, "forward", black_method),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_step_runs_as_it_is(name, monkeypatch):
    batch, stats = read(v1.RandomCrop(16), CHANGES[name](monkeypatch), v1.PILToTensor())
    assert not batch.any() and stats.route == "inline" and "cannot be fused" in stats.reason


def test_a_step_is_known_again_once_the_change_is_undone():
    with mock.patch.object(v1.functional, "invert", black):
        assert "a changed RandomInvert" in read(v1.RandomInvert(1), v1.PILToTensor())[1].reason
    assert read(v1.RandomInvert(1), v1.PILToTensor())[1].route == "fused"


def test_edited_tables_of_a_policy_are_followed_or_left_to_it(monkeypatch):
    inverted = v1.functional.pil_to_tensor(v1.functional.invert(photo(0))).expand(4, -1, -1, -1).contiguous()
    own_table, shorter, listed, weaker = v2.RandAugment(1), v2.RandAugment(1, 30), v1.AutoAugment(), rotate()
    assert all(map(operations.operation_of, (own_table, shorter, listed, weaker)))
    only_solarize(own_table)
    for name in v2.RandAugment._AUGMENTATION_SPACE.keys() - {"Solarize"}:
        monkeypatch.delitem(v2.RandAugment._AUGMENTATION_SPACE, name)
    listed.policies[:] = [(("Invert", 1.0, None), ("Rotate", 0.0, 3))]
    for step, route in ((own_table, "inline"), (shorter, "fused"), (listed, "fused")):
        batch, stats = read(step, v1.PILToTensor())
        assert stats.route == route
        assert_same(batch.contiguous(), inverted)
    monkeypatch.setattr(timms, "_LEVEL_DENOM", 1e12)
    weaker.kwargs["resample"] = 0
    assert torch.equal(read(weaker, v1.PILToTensor())[0], 255 - inverted)


def test_an_edit_deep_inside_a_setting_is_followed():
    policy, pad = v1.AutoAugment(), v2.Pad(1, fill=[0, 0, 0])
    policy.policies = [[("Invert", 1.0, None)]]
    inverted, _ = read(policy, pad, v1.PILToTensor())
    policy.policies[0][0], pad._fill["others"][:] = ("Invert", 0.0, None), [255.0] * 3
    batch, stats = read(policy, pad, torch.nn.Identity(), v1.PILToTensor())
    assert torch.equal(batch, 255 - inverted) and stats.route == "fused"


def test_a_tensor_of_means_that_is_edited_in_place_is_followed():
    normalize = v1.Normalize(torch.zeros(3), torch.ones(3))
    before, _ = read(v1.ToTensor(), normalize)
    normalize.mean += 1
    torch.testing.assert_close(read(v1.ToTensor(), normalize)[0], before - 1)


def test_an_option_of_a_later_release_must_have_its_default(monkeypatch):
    known = operations._OF_TORCHVISION["RandomAffine"]
    monkeypatch.setitem(
        operations._OF_TORCHVISION, "RandomAffine", known._replace(options="degrees interpolation fill")
    )
    assert operations.operation_of(v1.RandomAffine(5)) is not None
    assert operations.why_unknown(v1.RandomAffine(5, shear=3)) == "RandomAffine with shear=[-3.0, 3.0]"


FLOATS = v1.ToTensor(), v1.Normalize(0.5, 0.5)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ([v1.RandomPerspective(), *FLOATS], "RandomPerspective"),
        ([v1.RandomApply([v1.ColorJitter(), v1.Lambda(black)]), *FLOATS], "Lambda"),
        ([v1.RandomResizedCrop(8, interpolation=InterpolationMode.LANCZOS), *FLOATS], "with interpolation='lanczos'"),
        ([v2.RandomRotation(5, expand=True), v1.Resize((8, 8)), *FLOATS], "RandomRotation with expand=True"),
        ([*FLOATS, v1.RandomApply([v1.Normalize(0, 2)])], "RandomApply with Normalize inside it"),
        ([v1.ToTensor(), v1.Resize(8, antialias=False)], "Resize with antialias=False on floats from 0 to 1"),
        ([*FLOATS, v1.ColorJitter(0.3)], "ColorJitter on floats that do not go from 0 to 1"),
        ([v1.ToTensor(), v1.Resize(8, 3), v1.ColorJitter(0.3)], "ColorJitter on floats after a bicubic resize"),
        ([v2.ToImage(), v1.RandomCrop(8)], "RandomCrop on a tv_tensors.Image"),
        ([*FLOATS, v1.RandomErasing(), v1.RandomVerticalFlip()], "RandomVerticalFlip on floats after RandomErasing"),
    ],
)
def test_stats_names_the_step_and_its_option(steps, named, workers):
    _, stats = read(*steps, num_workers=workers)
    assert stats.route != "fused" and named in stats.reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8])
def test_timms_conversion_keeps_its_dtype(dtype):
    batch, _ = read(v1.RandomCrop(24), timms_steps.ToTensor(dtype))
    assert_same(batch[0], timms_steps.ToTensor(dtype)(photo(0)).contiguous())
