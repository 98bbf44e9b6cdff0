"""The steps that scale and shift each value alike, or only change the image's type. `levels` finds out how."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from worker_cache._batching.fused.ops.settings import is_v2

#: For each pointwise step, the options that decide what it does. Of the two that are called `ToTensor`, timm's has one.
OPTIONS = {
    "ToTensor": "dtype",
    "MaybeToTensor": "",
    "ToDtype": "dtype scale",
    "ConvertImageDtype": "dtype",
    "Normalize": "mean std inplace",
    "PILToTensor": "",
    "MaybePILToTensor": "",
    "ToImage": "",
    "ToPureTensor": "",
}
TO_FLOATS = ("ToTensor", "MaybeToTensor", "ToDtype", "ConvertImageDtype")
#: The others pass masks and boxes on as they are.
_FOR_ANNOTATIONS_TOO = ("ToDtype", "ToPureTensor")


class Pointwise(NamedTuple):
    """Equal for two steps that do the same."""

    is_v2: bool
    cls: type
    settings: tuple[Any, ...]

    @property
    def converts_annotations(self) -> bool:
        return self.cls.__name__ in _FOR_ANNOTATIONS_TOO


def read(step: Any) -> Pointwise:
    names = OPTIONS[type(step).__name__].split()
    return Pointwise(is_v2(step), type(step), tuple(_frozen(getattr(step, name, None)) for name in names))


def _frozen(setting: Any) -> Any:
    """The setting as a value that can be hashed, and that later edits do not reach."""
    if setting is None or isinstance(setting, (int, float, str, type, torch.dtype)):
        return setting
    if isinstance(setting, dict):
        return tuple(setting.items())
    return tuple(map(_frozen, setting)) if isinstance(setting, (list, tuple)) else _frozen(setting.tolist())
