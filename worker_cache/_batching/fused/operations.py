"""Recognises the steps that can be fused, and reads their settings. Whatever it is not sure of is unknown."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from worker_cache._batching.fused import originals
from worker_cache._batching.fused.ops import (
    affine,
    augmix,
    autocontrast,
    center_crop,
    color_jitter,
    equalize,
    erasing,
    flip,
    gaussian_blur,
    grayscale,
    invert,
    pad,
    pointwise,
    policies,
    posterize,
    random_apply,
    random_choice,
    random_crop,
    random_resized_crop,
    resize,
    rotation,
    sharpness,
    solarize,
    timm_policies,
)
from worker_cache._batching.fused.ops.operation import Operation, UnknownOption, require
from worker_cache._batching.fused.ops.pointwise import Pointwise
from worker_cache._batching.fused.ops.settings import is_v2
from worker_cache._codec.classes import module_name
from worker_cache._source.libraries.torchvision import Torchvision
from worker_cache._source.steps import name_of

Known = Operation | Pointwise


class _Reader(NamedTuple):
    read: Callable[..., Known]
    #: The options that it knows. A later release may add others, which must then have their defaults.
    options: str = ""
    #: Whether the step holds other steps, for which `read` is given a function.
    has_parts: bool = False


_POINTWISE = {name: _Reader(pointwise.read, options) for name, options in pointwise.OPTIONS.items()}
#: These two tables are by the name of a step's class.
_OF_TORCHVISION = {
    **_POINTWISE,
    "Resize": _Reader(resize.read, "size interpolation max_size antialias"),
    "RandomResizedCrop": _Reader(random_resized_crop.read, "size scale ratio interpolation antialias"),
    "CenterCrop": _Reader(center_crop.read, "size"),
    "RandomCrop": _Reader(random_crop.read, "size padding pad_if_needed fill padding_mode"),
    "Pad": _Reader(pad.read, "padding fill padding_mode"),
    "RandomHorizontalFlip": _Reader(flip.read, "p"),
    "RandomVerticalFlip": _Reader(flip.read, "p"),
    "RandomRotation": _Reader(rotation.read, "degrees interpolation expand center fill"),
    "RandomAffine": _Reader(affine.read, "degrees translate scale shear interpolation fill center"),
    "ColorJitter": _Reader(color_jitter.read, "brightness contrast saturation hue"),
    "Grayscale": _Reader(grayscale.read, "num_output_channels"),
    "RandomGrayscale": _Reader(grayscale.read_random, "p"),
    "GaussianBlur": _Reader(gaussian_blur.read, "kernel_size sigma"),
    "RandomSolarize": _Reader(solarize.read, "threshold p"),
    "RandomPosterize": _Reader(posterize.read, "bits p"),
    "RandomInvert": _Reader(invert.read, "p"),
    "RandomEqualize": _Reader(equalize.read, "p"),
    "RandomAutocontrast": _Reader(autocontrast.read, "p"),
    "RandomAdjustSharpness": _Reader(sharpness.read, "sharpness_factor p"),
    "RandomErasing": _Reader(erasing.read, "p scale ratio value inplace"),
    "RandAugment": _Reader(policies.read_rand_augment, "num_ops magnitude num_magnitude_bins interpolation fill"),
    "TrivialAugmentWide": _Reader(policies.read_trivial_augment, "num_magnitude_bins interpolation fill"),
    "AutoAugment": _Reader(policies.read_auto_augment, "policy interpolation fill"),
    "Identity": _Reader(random_apply.read_identity),
    "RandomApply": _Reader(random_apply.read, "transforms p", has_parts=True),
    "RandomChoice": _Reader(random_choice.read, "transforms p", has_parts=True),
}
_OF_TIMM = {
    **_POINTWISE,
    "RandomResizedCropAndInterpolation": _Reader(random_resized_crop.read, "size scale ratio interpolation"),
    "RandomErasing": _Reader(
        erasing.read_timms,
        "probability min_area max_area min_aspect max_aspect mode min_count max_count num_splits device",
    ),
    "AugmentOp": _Reader(timm_policies.read_op, "name prob magnitude hparams"),
    "RandAugment": _Reader(timm_policies.read_rand_augment, "ops num_layers choice_weights", has_parts=True),
    "AutoAugment": _Reader(timm_policies.read_auto_augment, "policy", has_parts=True),
    "AugMixAugment": _Reader(augmix.read, "ops alpha width depth blended", has_parts=True),
}
_TORCHVISION = Torchvision()


class Unknown(Exception):
    """The step has to run as it is. The message names it, or the part of it that is unknown."""


def steps_of(pipeline: Any) -> list[Any]:
    """The steps of nested pipelines, in order. Another library's pipeline is one step, because it does more."""
    cls = type(pipeline)
    if (cls.__module__, cls.__name__) not in _TORCHVISION.pipelines and cls is not torch.nn.Identity:
        return [pipeline]
    if not originals.is_original(pipeline, originals.code_of(cls)):
        return [pipeline]
    inner_steps = [] if cls is torch.nn.Identity else _TORCHVISION.steps_of(pipeline)
    return [step for inner in inner_steps for step in steps_of(inner)]


def operation_of(step: Any) -> Known | None:
    """None for a step that has to run as it is."""
    with contextlib.suppress(Unknown):
        return _Reading().read(step)
    return None


def why_unknown(step: Any) -> str:
    try:
        _Reading().read(step)
    except Unknown as unknown:
        return str(unknown)
    return name_of(step)


class _Earlier(NamedTuple):
    cls: type
    code: list[originals.Code]
    attributes: dict[str, Any]
    operation: Known


#: What each step gave, and what from. Comparing is far quicker than reading.
_read_before: weakref.WeakKeyDictionary[Any, _Earlier] = weakref.WeakKeyDictionary()


class _Reading:
    """Reads one step, with those inside it."""

    def __init__(self) -> None:
        # A policy has many parts with the same code, which need be looked at only once.
        self._unchanged: set[originals.Code] = set()

    def _is_unchanged(self, code: originals.Code) -> bool:
        if code not in self._unchanged and code.poll.holds():
            self._unchanged.add(code)
        return code in self._unchanged

    def read(self, step: Any) -> Known:
        reader = _reader_of(type(step))
        if reader is None:
            raise Unknown(name_of(step))
        with contextlib.suppress(KeyError, ValueError, RuntimeError):  # a new array or tensor cannot be compared
            earlier = _read_before[step]
            is_as_it_was = earlier.cls is type(step) and earlier.attributes == vars(step)
            if is_as_it_was and all(map(self._is_unchanged, earlier.code)):
                # Such a step may hold a tensor, in which no comparison shows an edit.
                return pointwise.read(step) if isinstance(earlier.operation, Pointwise) else earlier.operation
        attributes = _copied(vars(step))
        # timm's steps hold the functions that they call.
        functions = [held for held in attributes.values() if isinstance(held, (types.FunctionType, functools.partial))]
        code = list(map(originals.code_of, (type(step), *functions)))
        if not originals.is_original(step, code[0]) or not all(each.is_original for each in code):
            raise Unknown(f"a changed {name_of(step)}")
        operation = self._with_reader(reader, step)
        if not reader.has_parts:
            _read_before[step] = _Earlier(type(step), code, attributes, operation)
        return operation

    def _with_reader(self, reader: _Reader, step: Any) -> Known:
        try:
            for option, default in _new_options(step.__class__, reader.options).items():
                require(getattr(step, option) == default, step, option)
            operation = reader.read(step, self._read_part) if reader.has_parts else reader.read(step)
        except UnknownOption as option:
            raise Unknown(f"{name_of(step)} with {option}") from None
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
            raise Unknown(f"{name_of(step)} with a setting of an unusual kind") from None
        if isinstance(operation, Pointwise):
            return operation
        has_only_v2_inside = not reader.has_parts or all(part.is_v2 for part in operation.parts)
        return operation._replace(is_v2=is_v2(step) and has_only_v2_inside)

    def _read_part(self, step: Any) -> Operation:
        inner_steps = steps_of(step)
        if inner_steps != [step]:
            parts = list(map(self._read_part, inner_steps))
            return random_apply.in_order(*parts)._replace(is_v2=all(part.is_v2 for part in parts))
        operation = self.read(step)
        if isinstance(operation, Pointwise):
            raise UnknownOption(f"{name_of(step)} inside it")
        return operation


def _copied(value: Any) -> Any:
    """Equal to the value until one of its containers is edited, however deep that lies."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def _reader_of(cls: type) -> _Reader | None:
    """A subclass lies in another module, and so has none."""
    if module_name(cls).startswith("torchvision.transforms."):
        return _OF_TORCHVISION.get(cls.__name__)
    return _OF_TIMM.get(cls.__name__) if module_name(cls).startswith("timm.data.") else None


@functools.cache
def _new_options(cls: Any, known: str) -> dict[str, Any]:
    """With their defaults."""
    parameters = inspect.signature(cls).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {each.name: each.default for each in named if each.name not in known.split()}


def is_costly(operation: Known | None) -> bool:
    """Whether fusing the step saves more than it costs, even if the steps around it are unknown."""
    if isinstance(operation, Operation):
        return any(part.apply not in (None, flip.apply) for part in operation.with_all_parts())
    return operation is not None and operation.cls.__name__ in pointwise.TO_FLOATS


def before_floats(steps: list[Any]) -> int:
    """How many of these steps to cache so that an image stays uint8, with only pointwise steps left to do."""
    count = len(steps)
    for place in reversed(range(len(steps))):
        if not isinstance(operation_of(steps[place]), Pointwise):
            break
        if type(steps[place]).__name__ in pointwise.TO_FLOATS:
            count = place
    return count
