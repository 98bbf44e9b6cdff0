"""torchvision's v1 and v2, timm, which builds on v1, and `nn.Sequential`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from worker_cache._codec.classes import module_name
from worker_cache._reflection import origins
from worker_cache._reflection.copies import shallow_copy
from worker_cache._source.libraries.library import Library

_TRANSFORM_MODULES = ("torchvision.transforms.", "timm.data.")
_STEADY = {
    *("Resize", "CenterCrop", "FiveCrop", "TenCrop", "Pad", "Grayscale", "RGB", "Normalize", "LinearTransformation"),
    *("ToTensor", "PILToTensor", "ToImage", "ToPILImage", "ToPureTensor", "ToDtype", "ConvertImageDtype"),
    *("ClampBoundingBoxes", "ClampKeyPoints", "ConvertBoundingBoxFormat", "SetClampingMode"),
    *("SanitizeBoundingBoxes", "SanitizeKeyPoints", "UniformTemporalSubsample", "Identity"),
    *("ToNumpy", "MaybeToTensor", "MaybePILToTensor", "CenterCropOrPad", "TrimBorder"),
    # These run the user's code, which has to tell.
    *("Lambda", "Transform", "Compose"),
}


class Torchvision(Library):
    packages = ("torchvision", "timm")
    pipelines = (
        ("torchvision.transforms.transforms", "Compose"),
        ("torchvision.transforms.v2._container", "Compose"),
        ("torch.nn.modules.container", "Sequential"),
    )

    def is_step(self, value: object) -> bool:
        return callable(value) and any(module_name(base).startswith(_TRANSFORM_MODULES) for base in type(value).__mro__)

    def draws(self, step: Any) -> bool | None:
        return None if origins.installed_base(type(step)).__name__ in _STEADY else True

    def steps_of(self, pipeline: Any) -> Sequence[Any]:
        return list(pipeline) if isinstance(pipeline, torch.nn.Sequential) else super().steps_of(pipeline)

    def with_steps(self, pipeline: Any, steps: list[Any]) -> Any:
        if not isinstance(pipeline, torch.nn.Sequential):
            return super().with_steps(pipeline, steps)
        # A module keeps its children in the dict that holds these very steps.
        children = next(name for name, held in vars(pipeline).items() if _holds(held, list(pipeline)))
        return shallow_copy(pipeline, **{children: OrderedDict((str(place), step) for place, step in enumerate(steps))})


def _holds(value: object, steps: list[Any]) -> bool:
    return isinstance(value, dict) and list(map(id, value.values())) == list(map(id, steps))
