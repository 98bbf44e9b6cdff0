"""The settings of a step that moves pixels, and the checks that reading them shares."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from worker_cache._batching.fused import structs
from worker_cache._codec import pixels

_FILTERS = {"bilinear": structs.BILINEAR, 2: structs.BILINEAR, "bicubic": structs.BICUBIC, 3: structs.BICUBIC}
#: No real image has an edge as long as this, and shorter ones cannot overflow in the compiled code.
LONGEST_EDGE = 1 << 24


class Geometric(NamedTuple):
    """A step that moves pixels. From `kind` on, the fields are those of `structs.STEP`."""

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
    filter: int = structs.BILINEAR
    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0
    pad_if_needed: bool = False
    mode: int = structs.CONSTANT
    probability: float = 0
    least_area: float = 0
    most_area: float = 0
    least_ratio: float = 0
    most_ratio: float = 0


def require(condition: object) -> None:
    """A step whose settings fail this runs as it is."""
    if not condition:
        raise ValueError


def lengths(setting: Any, least: int = 1) -> list[int]:
    lengths = list(map(operator.index, setting if isinstance(setting, (list, tuple)) else [setting]))
    require(least <= min(lengths) and max(lengths) < LONGEST_EDGE)
    return lengths


def _filter(interpolation: Any) -> int:
    if isinstance(interpolation, (list, tuple)):
        require(sorted(map(_filter, interpolation)) == [structs.BILINEAR, structs.BICUBIC])
        return structs.EITHER_FILTER
    return _FILTERS[getattr(interpolation, "value", interpolation)]


def with_filter(step: Any, operation: Geometric) -> Geometric:
    # Pillow always antialiases. timm's step has no such setting, and leaves it on.
    takes = operation.takes if getattr(step, "antialias", True) is True else (pixels.PIL,)
    return operation._replace(takes=takes, filter=_filter(step.interpolation))
