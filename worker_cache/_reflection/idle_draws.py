"""Draws and seeds that decide nothing.

Every step of albumentations draws a number to compare with its `p`, and a pipeline of MONAI always has a generator.
"""

from __future__ import annotations

from typing import Any

from worker_cache._reflection import bytecode, origins

#: Most steps mention their generator in code that they share with random ones, so the steady ones are listed.
_STEADY = {
    *("Resize", "SmallestMaxSize", "LongestMaxSize", "CenterCrop", "Crop", "Pad", "PadIfNeeded", "Transpose"),
    *("CenterCrop3D", "Pad3D", "PadIfNeeded3D", "HorizontalFlip", "VerticalFlip", "Lambda", "NoOp"),
    *("Normalize", "ToFloat", "FromFloat", "ToGray", "ToRGB", "ToSepia", "InvertImg", "Equalize", "AutoContrast"),
    *("ToTensorV2", "ToTensor3D"),
}
_BASES = {"BasicTransform", "DualTransform", "ImageOnlyTransform", "Transform3D"}
_PIPELINES = {"Compose", "Sequential", "ReplayCompose"}
_GENERATORS = {"py_random", "random_generator"}


def is_random_by_itself(step: Any) -> bool | None:
    """For a step of albumentations. None for the user's own kind of step, whose code has to tell."""
    if 0 < step.p < 1:
        return True
    theirs = origins.installed_base(type(step)).__name__
    if theirs in _BASES:
        return None
    has_choices = isinstance(sizes := getattr(step, "max_size", None), (list, tuple)) and len(sizes) > 1
    places = [getattr(step, name, None) for name in ("position", "pad_position")]
    return theirs not in _STEADY or has_choices or "random" in places


def draws_idly(holder: Any) -> bool:
    """Whether this is a step or a pipeline of albumentations whose own draws cannot affect its result."""
    if not origins.is_from(holder, "albumentations") or "p" not in vars(holder):
        return False
    if origins.installed_base(type(holder)).__name__ in _PIPELINES:
        return holder.p in (0, 1)
    return bool(holder.p == 0) or not (is_random_by_itself(holder) or _own_code_draws(type(holder)))


def seeds_idly(holder: Any) -> bool:
    """Whether a library's object that is making its generator has no use for it, or shows its draws when called."""
    if origins.is_from(holder, "albumentations"):
        return any(base.__name__ == "BasicTransform" for base in type(holder).__mro__) or draws_idly(holder)
    return _is_monais_pipeline(holder) and not _has_a_random_step(holder)


def _is_monais_pipeline(value: Any) -> bool:
    return (type(value).__module__, type(value).__name__) == ("monai.transforms.compose", "Compose")


def _has_a_random_step(step: Any) -> bool:
    if _is_monais_pipeline(step):
        return any(map(_has_a_random_step, step.transforms))
    return any(base.__name__ == "Randomizable" for base in type(step).__mro__)


def _own_code_draws(cls: type) -> bool:
    members = (member for base in filter(origins.is_users_class, cls.__mro__) for member in vars(base).values())
    codes = (getattr(each, "__code__", None) for member in members for each in origins.functions_in(member))
    return any(_GENERATORS & bytecode.summarize(code).names for code in filter(None, codes))
