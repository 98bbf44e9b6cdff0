"""Recognises the steps that can be fused, and reads their settings. Whatever it is not sure of is unknown."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from worker_cache._codec import pixels
from worker_cache._pipelines.fusing import tables
from worker_cache._pipelines.torchvision import Torchvision
from worker_cache._torch import modules

_V1, _V2, _TIMM = "torchvision.transforms.transforms", "torchvision.transforms.v2.", "timm.data.transforms"
_FILTERS = {"bilinear": tables.BILINEAR, 2: tables.BILINEAR, "bicubic": tables.BICUBIC, 3: tables.BICUBIC}
_TORCHVISION = Torchvision()
#: No real image has an edge as long as this, and shorter ones cannot overflow in the compiled code.
_LONGEST_EDGE = 1 << 24


class Geometric(NamedTuple):
    """A step that moves pixels. From `kind` on, the fields are those of `tables.STEP`."""

    is_v2: bool
    #: The kinds of image on which the compiled code does what this step does.
    takes: tuple[str, ...]
    #: The value of constant padding, for all channels or for each.
    fill: tuple[float, ...]
    kind: int
    height: int = 0
    width: int = 0
    shorter_edge: int = 0
    longer_edge: int = 0
    filter: int = tables.BILINEAR
    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0
    pad_if_needed: bool = False
    mode: int = tables.CONSTANT
    probability: float = 0
    least_area: float = 0
    most_area: float = 0
    least_ratio: float = 0
    most_ratio: float = 0


class Pointwise(NamedTuple):
    """A step that changes each value alike, or only the image's type. What it does is found by running it."""

    is_v2: bool
    cls: type
    settings: tuple[Any, ...]


Operation = Geometric | Pointwise

#: For each pointwise step, the attributes that decide what it does.
_POINTWISE = {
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
_TO_FLOATS = ("ToTensor", "MaybeToTensor", "ToDtype", "ConvertImageDtype")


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
        if name in _POINTWISE:
            return Pointwise(is_v2, type(step), tuple(_frozen(getattr(step, each)) for each in _POINTWISE[name]))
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
        return operation.kind in (*tables.RESIZES, *tables.CROPS)
    return operation is not None and operation.cls.__name__ in _TO_FLOATS


def before_floats(steps: list[Any]) -> int:
    """How many of these steps to cache so that an image stays uint8, with only pointwise steps left to do."""
    count = len(steps)
    for place in reversed(range(len(steps))):
        if not isinstance(operation_of(steps[place]), Pointwise):
            break
        if type(steps[place]).__name__ in _TO_FLOATS:
            count = place
    return count


def _frozen(setting: Any) -> Any:
    """The setting as a value that can be hashed, and that later edits do not reach."""
    if setting is None or isinstance(setting, (int, float, str, type, torch.dtype)):
        return setting
    if isinstance(setting, dict):
        return tuple(setting.items())
    return tuple(map(_frozen, setting)) if isinstance(setting, (list, tuple)) else _frozen(setting.tolist())


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _lengths(setting: Any, least: int = 1) -> list[int]:
    lengths = list(map(operator.index, setting if isinstance(setting, (list, tuple)) else [setting]))
    _require(least <= min(lengths) and max(lengths) < _LONGEST_EDGE)
    return lengths


def _filter(interpolation: Any) -> int:
    if isinstance(interpolation, (list, tuple)):
        _require(sorted(map(_filter, interpolation)) == [tables.BILINEAR, tables.BICUBIC])
        return tables.EITHER_FILTER
    return _FILTERS[getattr(interpolation, "value", interpolation)]


def _resizing(step: Any, operation: Geometric) -> Geometric:
    # Pillow always antialiases. timm's step has no such setting, and leaves it on.
    takes = operation.takes if getattr(step, "antialias", True) is True else (pixels.PIL,)
    return operation._replace(takes=takes, filter=_filter(step.interpolation))


def _resize(step: Any, operation: Geometric) -> Geometric:
    operation = _resizing(step, operation)
    size = [0] if step.size is None else _lengths(step.size)
    if len(size) == 2:
        _require(step.max_size is None)
        return operation._replace(kind=tables.RESIZE, height=size[0], width=size[1])
    (shorter,) = size
    (longer,) = [0] if step.max_size is None else _lengths(step.max_size, least=shorter + 1)
    return operation._replace(kind=tables.RESIZE_SHORTER_EDGE, shorter_edge=shorter, longer_edge=longer)


def _random_resized_crop(step: Any, operation: Geometric) -> Geometric:
    height, width = _lengths(step.size)
    least_area, most_area = map(float, step.scale)
    least_ratio, most_ratio = map(float, step.ratio)
    # v2 draws from the logarithms that it took of the argument, whatever has been set since.
    _require(not operation.is_v2 or np.allclose(step._log_ratio.exp().tolist(), (least_ratio, most_ratio)))
    _require(0 <= least_area <= most_area < _LONGEST_EDGE and 0 < least_ratio <= most_ratio < _LONGEST_EDGE)
    return _resizing(step, operation)._replace(
        kind=tables.RANDOM_RESIZED_CROP,
        height=height,
        width=width,
        least_area=least_area,
        most_area=most_area,
        least_ratio=least_ratio,
        most_ratio=most_ratio,
    )


def _center_crop(step: Any, operation: Geometric) -> Geometric:
    height, width = _lengths(step.size)
    return operation._replace(kind=tables.CENTER_CROP, height=height, width=width)


def _random_crop(step: Any, operation: Geometric) -> Geometric:
    height, width = _lengths(step.size)
    padding = _lengths(step.padding or 0, least=0)
    if operation.is_v2 and len(padding) == 4:
        left, right, top, bottom = padding
    else:
        left, top, right, bottom = padding * (4 // len(padding))
    mode = tables.PADDING_MODES.index(step.padding_mode)
    # v1 would pad a second time, and so repeat the first padding's pixels.
    _require(mode == tables.CONSTANT or not step.pad_if_needed)
    # v2 works with a table of fills by type, which it makes from the argument.
    (fill,) = step._fill.values() if operation.is_v2 and list(step._fill) == ["others"] else [step.fill]
    is_sequence = isinstance(fill, (list, tuple))
    return operation._replace(
        takes=(pixels.PIL,) if is_sequence and not operation.is_v2 else operation.takes,
        fill=tuple(map(float, fill)) if is_sequence else (float(fill or 0),),
        kind=tables.RANDOM_CROP,
        height=height,
        width=width,
        left=left,
        top=top,
        right=right,
        bottom=bottom,
        pad_if_needed=bool(step.pad_if_needed),
        mode=mode,
    )


def _flip(kind: int, step: Any, operation: Geometric) -> Geometric:
    return operation._replace(kind=kind, probability=float(step.p))


_GEOMETRIC: dict[str, Callable[[Any, Geometric], Geometric]] = {
    "Resize": _resize,
    "RandomResizedCrop": _random_resized_crop,
    "RandomResizedCropAndInterpolation": _random_resized_crop,
    "CenterCrop": _center_crop,
    "RandomCrop": _random_crop,
    "RandomHorizontalFlip": functools.partial(_flip, tables.HORIZONTAL_FLIP),
    "RandomVerticalFlip": functools.partial(_flip, tables.VERTICAL_FLIP),
}
