"""What a known step does, whatever the image."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from worker_cache._batching.fused.engine.kernels import Kernel

#: What an image is when it reaches a step. Unit floats go from 0 to 1.
PILLOW, BYTES, UNIT_FLOATS = "a PIL image", "a uint8 tensor", "floats from 0 to 1"
FLOATS, HALF_FLOATS = "floats that do not go from 0 to 1", "floats of half precision"
#: The tile cannot hold these. A cubic filter overshoots black and white, a fill may be any number, and erasing writes
#: to the output.
OVERSHOT_FLOATS, CROPPED_FLOATS = (
    "floats after a bicubic resize",
    "floats that a resize or a fill has taken out of range",
)
ERASED_FLOATS = "floats after RandomErasing"
#: Those that the tile's bytes stand for with nothing but a scale, and those for which they need a shift too.
PLAIN = (PILLOW, BYTES, UNIT_FLOATS)
LEVELS = (*PLAIN, FLOATS)
NOT_ERASED = (*LEVELS, OVERSHOT_FLOATS, CROPPED_FLOATS)
ANY_FLOATS = (UNIT_FLOATS, FLOATS, HALF_FLOATS, OVERSHOT_FLOATS, CROPPED_FLOATS, ERASED_FLOATS)
ANYTHING = (PILLOW, BYTES, *ANY_FLOATS)

#: The value of padding, for all channels or for each. With None, a step has no fill at all.
Fill = tuple[float, ...] | None


class Fills(NamedTuple):
    """v2 lets a fill depend on the type of what is transformed."""

    pillow: Fill = None
    tensor: Fill = None
    tv_image: Fill = None
    mask: Fill = None


class Operation(NamedTuple):
    """Equal for two steps that do the same. It can be pickled."""

    draw: Kernel
    #: The numbers that `draw` reads.
    distribution: tuple[float, ...] = ()
    apply: Kernel | None = None
    #: The numbers that `apply` reads, and a kernel that it calls.
    settings: tuple[float, ...] = ()
    subroutine: Kernel | None = None
    fills: Fills = Fills()
    #: The operations that `draw` may draw in turn.
    parts: tuple[Operation, ...] = ()
    #: The most times that `draw` adds its action, or draws one part.
    repeats: int = 1
    #: Whether `apply` changes the tile. Otherwise it changes the window, or decides by itself.
    needs_tile: bool = True
    #: The images on which the kernels do what the step does, and the option of the step that has narrowed those.
    takes: tuple[str, ...] = PLAIN
    narrowed_by: str = ""
    #: What floats are afterwards, if the tile can no longer hold them.
    leaves_floats: str = ""
    #: The channels of the result, unless they are those of the image.
    channels: int | None = None
    #: Whether the fill is for an image with one channel alone.
    fills_only_grey: bool = False
    #: Whether this is all of v2, which finds the image in a sample by itself.
    is_v2: bool = False
    takes_annotations: bool = True
    #: For a step that moves pixels. It does the same to a mask or boxes, given them, this operation and what was drawn.
    move: Callable[[Any, Operation, list[float]], Any] | None = None
    #: Whether `apply` also gives exactly torchvision's mask, if the filter is the nearest.
    is_exact_on_masks: bool = False

    def with_all_parts(self) -> Iterator[Operation]:
        yield self
        for part in self.parts:
            yield from part.with_all_parts()

    def most_actions(self) -> int:
        return self.repeats * ((self.apply is not None) + sum(part.most_actions() for part in self.parts))


class UnknownOption(Exception):
    """The step has to run as it is. The message is the option, as the user would have typed it."""


def require(condition: object, step: Any, option: str) -> None:
    if not condition:
        raise UnknownOption(described(step, option))


def described(step: Any, option: str) -> str:
    value = getattr(step, option)
    return f"{option}={getattr(value, 'value', value)!r}"
