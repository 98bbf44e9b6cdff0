"""albumentations."""

from __future__ import annotations

import functools
from typing import Any

from worker_cache._reflection import origins
from worker_cache._source.libraries.library import Library

#: Most steps mention their generator in code that they share with random ones, so the steady ones are listed.
_STEADY = {
    *("Resize", "SmallestMaxSize", "LongestMaxSize", "CenterCrop", "Crop", "Pad", "PadIfNeeded", "Transpose"),
    *("CenterCrop3D", "Pad3D", "PadIfNeeded3D", "HorizontalFlip", "VerticalFlip", "Lambda", "NoOp"),
    *("Normalize", "ToFloat", "FromFloat", "ToGray", "ToRGB", "ToSepia", "InvertImg", "Equalize", "AutoContrast"),
    *("ToTensorV2", "ToTensor3D"),
}
_BASES = {"BasicTransform", "DualTransform", "ImageOnlyTransform", "Transform3D"}


class Albumentations(Library):
    packages = ("albumentations",)
    pipelines = (("albumentations.core.composition", "Compose"), ("albumentations.core.composition", "Sequential"))
    uses_keywords = True

    def is_pipeline(self, value: Any) -> bool:
        # With these settings, a pipeline decides by chance whether to run, or reports on all of its steps at once.
        return super().is_pipeline(value) and value.p >= 1 and not getattr(value, "save_applied_params", False)

    def draws(self, step: Any) -> bool | None:
        if 0 < step.p < 1:
            return True
        theirs = next(base.__name__ for base in type(step).__mro__ if not origins.is_users_class(base))
        if theirs in _BASES:
            return None
        has_choices = isinstance(sizes := getattr(step, "max_size", None), (list, tuple)) and len(sizes) > 1
        places = [getattr(step, name, None) for name in ("position", "pad_position")]
        return theirs not in _STEADY or has_choices or "random" in places

    def continuing(self, pipeline: Any) -> Any:
        # The first part has drawn the number that decides whether the pipeline runs.
        return functools.partial(pipeline, force_apply=True)

    def settings_of(self, pipeline: Any) -> Any:
        return {name: vars(processor.params) for name, processor in pipeline.processors.items()}
