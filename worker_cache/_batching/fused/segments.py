"""A segment of a pipeline: consecutive known steps, as passes of the kernel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from worker_cache._batching.fused import structs
from worker_cache._batching.fused.levels import Levels
from worker_cache._batching.fused.operations import Operation
from worker_cache._batching.fused.ops.settings import Geometric
from worker_cache._batching.fused.structs import Table
from worker_cache._codec import pixels
from worker_cache._codec.arrays import Allocate, Bytes, allocated
from worker_cache._codec.pixels import Form, PixelColumns, Pixels

_STEP_FIELDS = structs.STEP.names or ()


@functools.cache
def compiled() -> tuple[Callable[..., tuple[int, int]], Callable[..., bool]]:
    """`draw` and `render`. The first call on a machine compiles them, and later ones load them from Numba's cache."""
    try:
        import numba  # noqa: F401
    except ImportError as error:
        message = f'fuse=True needs Numba, which does not import ({error}). Run: pip install "worker-cache[fuse]"'
        raise ImportError(message) from error
    from worker_cache._batching.fused.compiled import draws, kernel

    return draws.draw, kernel.render


@dataclasses.dataclass
class _Pass:
    """One resize and then one crop at the most, with flips anywhere. Between passes an image is uint8."""

    #: A row of `structs.CHANNEL` for each channel.
    channels: Table
    steps: Table = dataclasses.field(default_factory=lambda: np.empty(0, structs.STEP))
    rounding: int = structs.NEVER
    has_resize: bool = False
    has_crop: bool = False

    def has_room_for(self, step: Geometric) -> bool:
        if step.kind in structs.RESIZES:
            return not self.has_resize and not self.has_crop
        # The kernel pads a resized image only with a constant.
        return step.kind not in structs.CROPS or not (
            self.has_crop or (self.has_resize and step.mode != structs.CONSTANT)
        )


class Results(NamedTuple):
    """The images that the kernel has written, channels first, and what the real steps would have made of them."""

    values: Table
    dtype: torch.dtype
    are_tv_images: bool

    def stacked(self) -> torch.Tensor:
        return self._tensor(self.values)

    def one_by_one(self) -> list[torch.Tensor]:
        """Each has a storage of its own, so that saving or sending it does not take the others along."""
        images = list(map(self._tensor, self.values))
        return [image.as_subclass(pixels.tv_image_class()) for image in images] if self.are_tv_images else images

    def _tensor(self, values: Table) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        # Even a conversion that does nothing would hand the GIL to another thread.
        return tensor if tensor.dtype == self.dtype else tensor.to(self.dtype)


class Segment:
    """The longest segment from `start` on that the kernel can do for images of one form. It may have no steps."""

    def __init__(self, steps: Sequence[Any], operations: Sequence[Operation | None], start: int, form: Form) -> None:
        self._form, self._levels = form, Levels.untouched(form)
        self._passes = [self._new_pass()]
        #: The position of the first step after the segment.
        self.end = start
        while self.end < len(steps) and self._add(steps[self.end], operations[self.end]):
            self.end += 1
        levels, last = self._levels, self._passes[-1]
        last.channels["scale"], last.channels["shift"] = levels.scale, levels.shift
        self._output = structs.PLANAR_BYTES if levels.dtype == torch.uint8 else structs.PLANAR_FLOATS
        if levels.kind == pixels.PIL:
            self._output = structs.INTERLEAVED_BYTES
        self.gives_tensors = levels.kind in (pixels.TENSOR, pixels.TV_IMAGE)
        #: Whether the segment does all the steps and gives a tensor, so that it can make whole batches.
        self.is_whole = start == 0 and self.end == len(steps) > 0 and self.gives_tensors
        # A flip is quicker as it is. So is a crop, unless it comes first and finds the pixels ready in the record.
        moves_much = any(each.has_resize or (each.has_crop and start == 0) for each in self._passes)
        self.is_worthwhile = self.is_whole or moves_much or self._output == structs.PLANAR_FLOATS

    def _new_pass(self) -> _Pass:
        channels = np.zeros(self._form.channels, structs.CHANNEL)
        channels["scale"] = 1
        return _Pass(channels)

    def _add(self, step: Any, operation: Operation | None) -> bool:
        if isinstance(operation, Geometric):
            return self._add_geometric(operation)
        levels = None if operation is None else self._levels.after(step)
        self._levels = levels or self._levels
        return levels is not None

    def _add_geometric(self, step: Geometric) -> bool:
        levels = self._levels
        is_uint8 = levels.dtype == torch.uint8
        fill = self._fill_levels(step)
        if levels.kind not in step.takes or fill is None or levels.dtype.itemsize == 2:
            return False
        if not self._passes[-1].has_room_for(step):
            if not is_uint8:
                return False
            self._passes.append(self._new_pass())
        current = self._passes[-1]
        row = (self.end, *(getattr(step, name) for name in _STEP_FIELDS[1:]))
        current.steps = np.append(current.steps, np.array([row], structs.STEP))
        if step.kind in structs.CROPS:
            current.has_crop = True
            current.channels["fill"] = fill
        if step.kind in structs.RESIZES:
            current.has_resize = True
            current.rounding = _rounding(step, levels)
        return True

    def _fill_levels(self, step: Geometric) -> Any:
        """For each channel, the level that the padding stands for. None if torchvision would convert the value."""
        levels, fill = self._levels, np.array(step.fill)
        if len(fill) not in (1, self._form.channels):
            return None
        if levels.dtype == torch.uint8 and not np.isin(fill, range(256)).all():
            return None
        return (fill - levels.shift) / levels.scale

    def one(self, image: Pixels, seed: int, place: int) -> Any:
        """What the steps make of an image. None if they have to run as they are."""
        row = (*_span(image.data), image.height, image.width, self._form.channels, image.is_planar)
        rendered = self._render(np.array([row], structs.IMAGE), seed, place, None)
        if rendered is None:
            return None
        memory, height, width = rendered
        if self.gives_tensors:
            return self._results(memory, 1, height, width).one_by_one()[0]
        from PIL import Image

        result = Image.frombytes(pixels.MODES[self._form.channels], (width, height), memory.data)
        result.info = image.info()
        return result

    def batch(self, images: PixelColumns, count: int, seed: int, allocate: Allocate) -> Results | None:
        """None if their sizes differ, or if an image has to go through the real steps."""
        table = np.empty(count, structs.IMAGE)
        table["channels"] = self._form.channels
        for name in ("address", "size", "height", "width", "is_planar"):
            table[name] = getattr(images, name)
        rendered = self._render(table, seed, 0, allocate)
        if rendered is None:
            return None
        memory, height, width = rendered
        return self._results(memory, count, height, width)

    def _render(self, images: Table, seed: int, first_place: int, allocate: Allocate) -> tuple[Bytes, int, int] | None:
        draw, render = compiled()
        windows = np.empty((len(images), 2), structs.AXIS)
        # The tables hold only addresses, so this keeps the memory between passes alive.
        between = []
        for each in self._passes[:-1]:
            if draw(each.steps, images, seed, first_place, windows) == (0, 0):
                return None
            results, memory = _room_for(windows, self._form.channels)
            between.append(memory)
            if not render(images, windows, each.rounding, each.channels, structs.INTERLEAVED_BYTES, *_span(memory)):
                return None
            images = results
        last = self._passes[-1]
        height, width = draw(last.steps, images, seed, first_place, windows)
        if height <= 0:
            return None
        value_size = 4 if self._output == structs.PLANAR_FLOATS else 1
        memory = allocated(len(images) * self._form.channels * height * width * value_size, allocate)
        is_sound = render(images, windows, last.rounding, last.channels, self._output, *_span(memory))
        return (memory, height, width) if is_sound else None

    def _results(self, memory: Bytes, count: int, height: int, width: int) -> Results:
        written = np.float32 if self._output == structs.PLANAR_FLOATS else np.uint8
        values = np.ndarray((count, self._form.channels, height, width), written, memory)
        return Results(values, self._levels.dtype, self._levels.kind == pixels.TV_IMAGE)


def _rounding(step: Geometric, levels: Levels) -> int:
    if levels.dtype != torch.uint8:
        return structs.NEVER
    if levels.kind != pixels.PIL:
        return structs.WIDTH_FIRST if step.is_v2 else structs.AT_THE_END
    from PIL import Image

    # This image shows which axis the installed Pillow begins with.
    image, cubic = Image.frombytes("L", (2, 2), bytes([255, 0, 0, 0])), Image.Resampling.BICUBIC
    is_width_first = image.resize((3, 1), cubic) == image.resize((3, 2), cubic).resize((3, 1), cubic)
    return structs.WIDTH_FIRST if is_width_first else structs.CHEAPER_AXIS_FIRST


def _span(data: Bytes) -> tuple[int, int]:
    """Address and size."""
    return data.ctypes.data, len(data)


def _room_for(windows: Table, channels: int) -> tuple[Table, Bytes]:
    """A table of the uint8 images that these windows give, and the memory that it points into."""
    images = np.zeros(len(windows), structs.IMAGE)
    images["height"], images["width"] = windows["length"].T
    images["channels"] = channels
    sizes = images["size"] = images["height"] * images["width"] * channels
    memory = np.empty(int(sizes.sum()), np.uint8)
    images["address"] = memory.ctypes.data + np.cumsum(sizes) - sizes
    return images, memory


def columns_of(images: Sequence[Pixels]) -> PixelColumns:
    """The images must have one form, and must be kept for as long as the result is used."""
    rows = [(*_span(each.data), each.height, each.width, each.is_planar) for each in images]
    return PixelColumns(images[0].form, *np.array(rows, np.int64).T)
