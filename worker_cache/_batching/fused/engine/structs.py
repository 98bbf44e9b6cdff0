"""The records through which Python and the kernels talk. A field that stands for memory or code holds its address."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Table = NDArray[Any]

#: Filters. The libraries differ in which pixel is the nearest, and torch rounds in another way for large results.
BILINEAR, BICUBIC, NEAREST, NEAREST_EXACT, LARGE_NEAREST_EXACT, PILLOWS_NEAREST = range(6)
#: What lies beyond an image's border, under torchvision's names.
PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)
#: The code that a step would have run: Pillow's, or torchvision's for tensors of bytes, of floats or of labels.
PILLOW, V1_BYTES, V2_BYTES, FLOATS, MASK = range(5)
#: When a resize rounds to whole levels from 0 to 255. v1 does so only at the end. v2 and Pillow do after each axis,
#: and begin with the width. Since its release 13, Pillow begins with the height where that shrinks much more.
NEVER, AT_THE_END, WIDTH_FIRST, CHEAPER_AXIS_FIRST = range(4)
#: How pixels are written. Planar means channels first.
INTERLEAVED_BYTES, PLANAR_BYTES, PLANAR_FLOATS = range(3)


def _record(integers: str, **others: Any) -> np.dtype[Any]:
    return np.dtype([*((name, "i8") for name in integers.split()), *others.items()], align=True)


#: One channel at some point of a pipeline: level `v` has the value `v * scale + shift`. `fill` is a level.
CHANNEL = np.dtype([("scale", "f4"), ("shift", "f4"), ("fill", "f4")], align=True)
#: Row `number` of a program. `draw` reads the numbers at `distribution`, and `apply` those at `settings`.
#: `position` is the step's place in its pipeline, from which its draws are seeded.
STEP = _record(
    "number position draw distribution apply settings subroutine parts part_count "
    "needs_tile arithmetic channels has_fill"
)
#: One thing to do to one image: the number of a step, and what that has drawn.
ACTION = _record("step", drawn=("f8", 8))
#: One uint8 image in memory, which may take up to `size` bytes from `address`, and the range of its actions. Its
#: result goes to `destination`, or with 0 there follows that of the image before it.
IMAGE = _record("address size height width channels is_planar first_action action_count destination")
#: Where a body has its texts, and an image. For an array, the rest is its shape. A PIL image has no `channels` here,
#: since the body holds its size, at `start`, and its `mode`.
PLACE = _record("texts start mode height width channels is_planar")
#: While steps draw: the size that the image will have by then, and the actions of the batch so far.
PLAN = _record("height width actions action_count")

#: What becomes of an image's rows, or of its columns. The box is resized to `resized` pixels. Of those, `length` are
#: taken from `first` on, which is padding where it lies outside. Last comes the flip.
AXIS = _record("box_start box_length resized filter first length mode is_flipped")
#: Where pixels go. `plane` is the number of pixels of one channel.
TARGET = _record("address layout plane channels")
BUFFER = _record("address size")
#: While steps are applied: the pixels so far, and the *window* onto them, which is all the crops, resizes and flips
#: that have yet to be done. The image `is_settled` if it lies in the tile, planar, with no window left to do.
#: It `is_written` once it is in the output.
CANVAS = _record(
    "pixels height width depth is_planar padding rounding is_settled is_written flush write resample",
    rows=AXIS,
    columns=AXIS,
    output=TARGET,
    tile=BUFFER,
    spare=BUFFER,
    between=BUFFER,
    scratch=BUFFER,
)
#: An affine map from a place in the result to one in the image, in pixels from the top left corner.
MATRIX = _record("", xx="f8", xy="f8", x="f8", yx="f8", yy="f8", y="f8")
