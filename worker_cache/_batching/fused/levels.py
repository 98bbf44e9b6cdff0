"""Finds what pointwise steps do to each level of each channel, by running them on an image of all 256 levels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from worker_cache._batching.fused.engine import nearest_warp, smooth_warp, structs
from worker_cache._batching.fused.ops import operation
from worker_cache._batching.fused.ops.operation import Fill, Operation
from worker_cache._codec import pixels
from worker_cache._codec.pixels import Form

_LEVELS = np.arange(256)
_HEIGHT, _WIDTH = 8, 32
#: A kind beside those of `pixels`.
_MASK = "tv_tensors.Mask"


class Levels(NamedTuple):
    """What has become of an image: level `v` of channel `c` is now `v * scale[c] + shift[c]`."""

    #: The image of all levels, as it is now.
    ramp: Any
    kind: str
    dtype: torch.dtype
    scale: NDArray[np.float64]
    shift: NDArray[np.float64]
    #: The `Operation.leaves_floats` that holds for it, if any.
    left_as: str = ""

    @classmethod
    def untouched(cls, form: Form) -> Levels:
        array = np.repeat(_LEVELS.astype(np.uint8), form.channels).reshape(_HEIGHT, _WIDTH, form.channels)
        ramp: Any = array
        if form.kind == pixels.PIL:
            from PIL import Image

            ramp = Image.frombytes(pixels.MODES[form.channels], (_WIDTH, _HEIGHT), array.tobytes())
        elif form.kind != pixels.ARRAY:
            ramp = torch.from_numpy(array).permute(2, 0, 1)
            ramp = ramp.as_subclass(pixels.tv_image_class()) if form.kind == pixels.TV_IMAGE else ramp
        return cls(ramp, form.kind, torch.uint8, np.ones(form.channels), np.zeros(form.channels))

    @classmethod
    def of_a_mask(cls) -> Levels:
        return cls(None, _MASK, torch.uint8, np.ones(1), np.zeros(1))

    def after(self, step: Any) -> Levels | None:
        """None if the step raises, or does anything but scale and shift the levels into a tensor."""
        try:
            # A step may work in place.
            ramp = step(self.ramp.clone() if isinstance(self.ramp, torch.Tensor) else self.ramp)
        except Exception:
            return None
        kind = {torch.Tensor: pixels.TENSOR, pixels.tv_image_class(): pixels.TV_IMAGE}.get(type(ramp))
        if kind is None or ramp.shape != (len(self.scale), _HEIGHT, _WIDTH) or ramp.requires_grad or not ramp.is_cpu:
            return None
        values = ramp.double().numpy().reshape(len(self.scale), -1)
        shift = values[:, 0]
        scale = (values[:, -1] - shift) / _LEVELS[-1]
        if ramp.is_floating_point():
            # Half precision rounds by up to about one level.
            error = np.abs(values - (np.outer(scale, _LEVELS) + shift[:, None])).max(axis=1)
            fits = (error < np.abs(scale)).all()
        else:
            fits = ramp.dtype == self.dtype == torch.uint8 and (values == _LEVELS).all()
        return Levels(ramp, kind, ramp.dtype, scale, shift, self.left_as) if fits else None

    def with_channels(self, channels: int) -> Levels:
        """For an image whose channels are all alike."""
        if self.kind == pixels.PIL:
            return self.untouched(Form(self.kind, channels))
        ramp = self.ramp[:1].repeat(channels, 1, 1).as_subclass(type(self.ramp))
        return self._replace(ramp=ramp, scale=self.scale[:1].repeat(channels), shift=self.shift[:1].repeat(channels))

    @property
    def channels(self) -> int:
        return len(self.scale)

    @property
    def are_bytes(self) -> bool:
        return self.dtype == torch.uint8

    @property
    def is_a_mask(self) -> bool:
        return self.kind == _MASK

    @property
    def state(self) -> str:
        """What `Operation.takes` calls the image, or other words if no operation takes it."""
        if self.kind in (pixels.PIL, pixels.ARRAY):
            return operation.PILLOW if self.kind == pixels.PIL else "an array"
        if self.are_bytes:
            return operation.BYTES
        if self.left_as or self.dtype.itemsize == 2:
            return operation.HALF_FLOATS if self.dtype.itemsize == 2 else self.left_as
        are_unit_floats = np.allclose(self.scale, 1 / 255) and not self.shift.any()
        return operation.UNIT_FLOATS if are_unit_floats else operation.FLOATS

    def arithmetic(self, *, is_v2: bool) -> int:
        if self.kind in (pixels.PIL, _MASK):
            return structs.PILLOW if self.kind == pixels.PIL else structs.MASK
        if self.are_bytes:
            return structs.V2_BYTES if is_v2 else structs.V1_BYTES
        return structs.FLOATS

    def fill_of(self, step: Operation) -> Fill:
        fills = step.fills
        return {pixels.PIL: fills.pillow, pixels.TV_IMAGE: fills.tv_image, _MASK: fills.mask}.get(
            self.kind, fills.tensor
        )

    def levels_of(self, fill: Fill) -> NDArray[np.float64]:
        """For each channel, the level that a fill stands for. Bytes drop its fraction."""
        levels = (np.array(fill or [0.0], np.float64) - self.shift) / self.scale
        return np.trunc(levels) if self.are_bytes else levels

    def _holds(self, fill: Fill) -> bool:
        return bool(np.isin(self.levels_of(fill).round(), _LEVELS).all())

    def can_be_filled_by(self, step: Operation) -> bool:
        """False if the library would refuse or convert the fill, or if the tile would have to hold it and cannot."""
        fill = self.fill_of(step)
        if (fill is not None and len(fill) not in (1, self.channels)) or (step.fills_only_grey and self.channels > 1):
            return False
        # torch's warps also blend the edge of an image with zeros.
        is_a_warp = step.subroutine in (nearest_warp.kernel(), smooth_warp.warp)
        return not (self.are_bytes or is_a_warp) or (self._holds(fill) and self._holds(None))

    def left_by(self, step: Operation) -> str:
        """What these floats are after the step, if the tile cannot hold them then. A crop alone does not cause that."""
        is_a_harmless_crop = (
            step.leaves_floats == operation.CROPPED_FLOATS and not self.left_as and self._holds(self.fill_of(step))
        )
        return "" if self.are_bytes or is_a_harmless_crop else step.leaves_floats
