"""The arrays through which Python tells the compiled code what to do."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Table = NDArray[Any]

#: The kinds of step that move pixels.
HORIZONTAL_FLIP, VERTICAL_FLIP, RANDOM_RESIZED_CROP, RESIZE, RESIZE_SHORTER_EDGE, CENTER_CROP, RANDOM_CROP = range(7)
RESIZES = (RANDOM_RESIZED_CROP, RESIZE, RESIZE_SHORTER_EDGE)
CROPS = (CENTER_CROP, RANDOM_CROP)
#: Filters. timm can choose between the two for each sample.
BILINEAR, BICUBIC, EITHER_FILTER = range(3)
#: What lies beyond an image's border, under torchvision's names.
PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)


def _record(*, integers: str, floats: str = "") -> np.dtype[Any]:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()]
    return np.dtype(fields, align=True)


#: One step. `position` is its place in the pipeline, from which its draws are seeded. A size of 0 is not set.
STEP = _record(
    integers="position kind height width shorter_edge longer_edge filter left top right bottom pad_if_needed mode",
    floats="probability least_area most_area least_ratio most_ratio",
)
#: One uint8 image in memory, which may take up to `size` bytes from `address`. Planar means channels first.
IMAGE = _record(integers="address size height width channels is_planar")
#: What becomes of an image's rows, or of its columns. The box is resized to `resized` pixels. Of those, `length` are
#: taken from `first` on, which is padding where it lies outside. Last comes the flip.
AXIS = _record(integers="box_start box_length resized filter first length mode is_flipped")
#: How one channel is written. `fill` is the level of constant padding.
CHANNEL = np.dtype([("scale", "f4"), ("shift", "f4"), ("fill", "f4")], align=True)

#: When a resize rounds to whole levels from 0 to 255. v1 does so only at the end. v2 and Pillow do after each axis,
#: and begin with the width. Since its release 13, Pillow begins with the height where that shrinks much more.
NEVER, AT_THE_END, WIDTH_FIRST, CHEAPER_AXIS_FIRST = range(4)
#: How an image is written. Pillow's bytes have their channels last, and tensors have them first.
INTERLEAVED_BYTES, PLANAR_BYTES, PLANAR_FLOATS = range(3)
