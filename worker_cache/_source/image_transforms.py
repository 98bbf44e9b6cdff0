"""Lets `transform=` be a pipeline for images, though it is given the whole sample."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from worker_cache._codec import images
from worker_cache._codec.pixels import Pixels
from worker_cache._reflection import generators, objects
from worker_cache._source import placeholders, steps

#: Putting the generators back after a failed try keeps a seeded run as it would be. It is too slow for every sample.
_CAREFUL_CALLS = 16
_NAMES_OF_AN_IMAGE = {"image", "img", "pic", "pil_img", "tensor"}
#: torchvision's types for what has to be transformed together with its image.
ANNOTATIONS = {"BoundingBoxes", "Mask", "KeyPoints"}
_DEEPEST = 4


class OnTheImage:
    """Gives a pipeline the whole sample for as long as it takes that. If it cannot, it gets the sample's image."""

    def __init__(self, pipeline: Callable[..., Any], *, uses_keywords: bool = False, takes_the_image: bool) -> None:
        self.pipeline, self._uses_keywords, self._takes_the_image = pipeline, uses_keywords, takes_the_image
        self._has_taken_a_sample = False
        self._calls = 0

    def __call__(self, sample: Any) -> Any:
        return self.apply(self.pipeline, sample)

    def apply(self, pipeline: Callable[..., Any], sample: Any) -> Any:
        """Call the pipeline, or something that does its work."""
        if not self._takes_the_image:
            self._calls += 1
            is_careful = self._calls <= _CAREFUL_CALLS
            before = generators.States(steps.generators_in(self.pipeline)) if is_careful else None
            try:
                result = pipeline(sample)
            except Exception:
                if not self._is_meant_for_the_image(sample):
                    raise
            else:
                self._has_taken_a_sample = True
                return result
            if before is not None:
                before.restore()
        result = self._by_keywords(sample) if self._uses_keywords else self._by_position(pipeline, sample)
        self._takes_the_image = True
        return result

    def _is_meant_for_the_image(self, sample: Any) -> bool:
        """After an error. Otherwise that is this sample's own, and later masks and boxes must still move along."""
        fields = list(objects.reachable([sample], objects.data_in, deepest=_DEEPEST))
        if not _image_keys(sample) or any(type(each).__name__ in ANNOTATIONS for each in fields):
            return False
        if any(map(_names_an_image, filter(steps.library_of, steps.parts_of(self.pipeline)))):
            return True
        return not self._has_taken_a_sample and len(_image_keys(sample)) == 1

    @staticmethod
    def _by_position(pipeline: Callable[..., Any], sample: Any) -> Any:
        keys = _image_keys(sample)
        if not keys:
            return pipeline(sample)
        if len(keys) > 1 and _size(sample[keys[0]]) == _size(sample[keys[1]]):
            raise TypeError(
                f"transform= is a pipeline for one image, but the sample has two of one size, at {keys[0]!r} and "
                f"{keys[1]!r}. Use a v2 or albumentations pipeline, which keeps them together, or a function."
            )
        return placeholders.put_in(sample, (keys[0],), pipeline(sample[keys[0]]))

    def _by_keywords(self, sample: Any) -> Any:
        if isinstance(sample, dict) and "image" in sample:
            return self.pipeline(**{name: _as_array(field) for name, field in sample.items()})
        if _is_image(sample):
            return self.pipeline(image=_as_array(sample))["image"]
        keys = _image_keys(sample)
        if not keys:
            return self.pipeline(sample)
        names = dict(zip(keys, ("image", "mask"), strict=False))
        if len(keys) > 1 and _size(sample[keys[0]]) != _size(sample[keys[1]]):
            names = {keys[0]: "image"}
        results = self.pipeline(**{name: _as_array(sample[key]) for key, name in names.items()})
        for key, name in names.items():
            sample = placeholders.put_in(sample, (key,), results[name])
        return sample


def for_samples(transform: Callable[..., Any] | None) -> Callable[[Any], Any] | None:
    """The transform itself, unless it is a library's, and may be made for an image."""
    if transform is None:
        return None
    if (library := steps.library_of(transform)) is not None:
        return OnTheImage(transform, uses_keywords=library.uses_keywords, takes_the_image=library.uses_keywords)
    if steps.is_unknown(transform) and _names_an_image(transform):
        return OnTheImage(transform, takes_the_image=True)
    return transform


def _names_an_image(step: Any) -> bool:
    """Whether a step takes one thing, which it calls an image."""
    try:
        parameters = inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step).parameters
    except (TypeError, ValueError):
        return False
    is_pipeline = steps.library_of_pipeline(step) is not None
    return not is_pipeline and len(parameters) == 1 and parameters.keys() <= _NAMES_OF_AN_IMAGE


def _is_image(value: Any) -> bool:
    is_array = isinstance(value, (np.ndarray, torch.Tensor))
    return value.ndim >= 2 if is_array else images.is_image(value) or isinstance(value, Pixels)


def _image_keys(sample: Any) -> list[Any]:
    fields = (
        sample.items() if isinstance(sample, dict) else enumerate(sample) if isinstance(sample, (list, tuple)) else ()
    )
    return [key for key, field in fields if _is_image(field)]


def _size(image: Any) -> tuple[int, ...]:
    """Height and width. Tensors have their channels first, and arrays last."""
    if images.is_image(image) or isinstance(image, Pixels):
        return image.height, image.width
    return tuple(image.shape[-2:] if isinstance(image, torch.Tensor) else image.shape[:2])


def _as_array(field: Any) -> Any:
    return np.array(field) if images.is_image(field) else field
