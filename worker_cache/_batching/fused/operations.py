"""Recognises the steps that can be fused, and reads their settings. Whatever it is not sure of is unknown."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from worker_cache._batching.fused import structs
from worker_cache._batching.fused.ops import center_crop, flip, pointwise, random_crop, random_resized_crop, resize
from worker_cache._batching.fused.ops.pointwise import Pointwise
from worker_cache._batching.fused.ops.settings import Geometric
from worker_cache._codec import pixels
from worker_cache._source.libraries.torchvision import Torchvision
from worker_cache._torch import modules

_V1, _V2, _TIMM = "torchvision.transforms.transforms", "torchvision.transforms.v2.", "timm.data.transforms"
_TORCHVISION = Torchvision()
#: By the name of a step's class, the function that reads its settings.
_GEOMETRIC: dict[str, Callable[[Any, Geometric], Geometric]] = {
    "Resize": resize.read,
    "RandomResizedCrop": random_resized_crop.read,
    "RandomResizedCropAndInterpolation": random_resized_crop.read,
    "CenterCrop": center_crop.read,
    "RandomCrop": random_crop.read,
    "RandomHorizontalFlip": flip.read,
    "RandomVerticalFlip": flip.read,
}

Operation = Geometric | Pointwise


def steps_of(pipeline: Any) -> list[Any]:
    """The steps of nested pipelines, in order. Another library's pipeline is one step, because it does more."""
    cls = type(pipeline)
    if (cls.__module__, cls.__name__) not in _TORCHVISION.pipelines or modules.is_customised(pipeline):
        return [pipeline]
    return [step for inner in _TORCHVISION.steps_of(pipeline) for step in steps_of(inner)]


def operation_of(step: Any) -> Operation | None:
    """None for a step that has to run as it is. That includes a subclass of a known one."""
    module, name = type(step).__module__, type(step).__name__
    is_v2 = module.startswith(_V2)
    if not (is_v2 or module in (_V1, _TIMM)) or modules.is_customised(step):
        return None
    try:
        if name in pointwise.SETTINGS:
            return pointwise.read(step, is_v2)
        return _geometric(step, is_v2) if name in _GEOMETRIC else None
    except (AttributeError, LookupError, TypeError, ValueError):  # a setting that we cannot match
        return None


#: For each step, a copy of its attributes and the operation that they gave. Comparing is far quicker than reading.
_read_before: weakref.WeakKeyDictionary[Any, tuple[dict[str, Any], Geometric]] = weakref.WeakKeyDictionary()


def _geometric(step: Any, is_v2: bool) -> Geometric:
    with contextlib.suppress(KeyError, ValueError, RuntimeError):  # a new array or tensor cannot be compared
        attributes, operation = _read_before[step]
        if attributes == vars(step):
            return operation
    takes = (pixels.PIL, pixels.TENSOR, pixels.TV_IMAGE) if is_v2 else (pixels.PIL, pixels.TENSOR)
    operation = _GEOMETRIC[type(step).__name__](step, Geometric(is_v2, takes, (0,), 0))
    attributes = {name: held.copy() if isinstance(held, (list, dict)) else held for name, held in vars(step).items()}
    _read_before[step] = attributes, operation
    return operation


def is_costly(operation: Operation | None) -> bool:
    if isinstance(operation, Geometric):
        return operation.kind in (*structs.RESIZES, *structs.CROPS)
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
