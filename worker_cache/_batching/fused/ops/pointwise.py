"""The steps that change each value alike, or only the type of an image. `levels` finds out what they do."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

#: For each pointwise step, the attributes that decide what it does.
SETTINGS = {
    "ToTensor": (),
    "MaybeToTensor": (),
    "ToDtype": ("dtype", "scale"),
    "ConvertImageDtype": ("dtype",),
    "Normalize": ("mean", "std"),
    "PILToTensor": (),
    "MaybePILToTensor": (),
    "ToImage": (),
    "ToPureTensor": (),
}
TO_FLOATS = ("ToTensor", "MaybeToTensor", "ToDtype", "ConvertImageDtype")


class Pointwise(NamedTuple):
    """Equal for two steps that do the same."""

    is_v2: bool
    cls: type
    settings: tuple[Any, ...]


def read(step: Any, is_v2: bool) -> Pointwise:
    names = SETTINGS[type(step).__name__]
    return Pointwise(is_v2, type(step), tuple(_frozen(getattr(step, name)) for name in names))


def _frozen(setting: Any) -> Any:
    """The setting as a value that can be hashed, and that later edits do not reach."""
    if setting is None or isinstance(setting, (int, float, str, type, torch.dtype)):
        return setting
    if isinstance(setting, dict):
        return tuple(setting.items())
    return tuple(map(_frozen, setting)) if isinstance(setting, (list, tuple)) else _frozen(setting.tolist())
