"""Reads the options that several steps have."""

from __future__ import annotations

import operator
import sys
from typing import Any

import torch

from worker_cache._batching.fused.engine import structs
from worker_cache._batching.fused.ops.operation import BYTES, PILLOW, Fill, Fills, Operation, require
from worker_cache._codec.classes import module_name

V2_MODULES = "torchvision.transforms.v2."
#: By torchvision's name and by Pillow's number.
FILTERS = {
    "bilinear": structs.BILINEAR,
    2: structs.BILINEAR,
    "bicubic": structs.BICUBIC,
    3: structs.BICUBIC,
    "nearest": structs.NEAREST,
    0: structs.NEAREST,
    "nearest-exact": structs.NEAREST_EXACT,
}
#: No real image has an edge as long as this, and shorter ones cannot overflow in the compiled code.
LONGEST_EDGE = 1 << 24


def is_v2(step: Any) -> bool:
    return module_name(type(step)).startswith(V2_MODULES)


def v2_functions() -> Any:
    """Masks and boxes are moved only for steps of v2, so this has been imported."""
    return sys.modules[f"{V2_MODULES}functional"]


def filter_modes() -> Any:
    return sys.modules["torchvision.transforms"].InterpolationMode


def lengths(step: Any, option: str, least: int = 1) -> list[int]:
    setting = getattr(step, option)
    found = list(map(operator.index, setting if isinstance(setting, (list, tuple)) else [setting]))
    require(least <= min(found) and max(found) < LONGEST_EDGE, step, option)
    return found


def bounds(step: Any, option: str, least: float = -LONGEST_EDGE) -> tuple[float, float]:
    low, high = map(float, getattr(step, option))
    require(least <= low <= high < LONGEST_EDGE, step, option)
    return low, high


def filters_of(step: Any, interpolation: Any, option: str = "interpolation") -> list[int]:
    """timm may give several, of which it picks one for each sample."""
    given = interpolation if isinstance(interpolation, (list, tuple)) else [interpolation]
    names = [getattr(each, "value", each) for each in given]
    require(names and FILTERS.keys() >= set(names), step, option)
    return [FILTERS[name] for name in names]


def _fill(value: Any) -> Fill:
    if value is None:
        return None
    return tuple(map(float, value if isinstance(value, (list, tuple)) else [value]))


def one_fill(value: Any) -> Fills:
    return Fills(*[_fill(value)] * len(Fills._fields))


def fills_of(step: Any) -> Fills:
    if not is_v2(step):
        return one_fill(step.fill)
    from PIL import Image

    # v2 works with a table by type, which it has made from the argument.
    tv_tensors, table = sys.modules["torchvision.tv_tensors"], step._fill
    types = (Image.Image, torch.Tensor, tv_tensors.Image, tv_tensors.Mask)
    fills = [table.get(cls, table.get("others")) for cls in types]
    return Fills(*map(_fill, fills))


def mask_fill(operation: Operation) -> Any:
    """As torchvision's functions take it."""
    fill = operation.fills.mask
    return fill and (fill[0] if len(fill) == 1 else list(fill))


def on_floats_only_in_v2(step: Any, operation: Operation) -> Operation:
    return operation if is_v2(step) else operation._replace(takes=(PILLOW, BYTES))
