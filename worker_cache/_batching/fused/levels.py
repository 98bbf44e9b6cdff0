"""Finds what pointwise steps do to each level of each channel, by running them on an image of all 256 levels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from worker_cache._codec import pixels
from worker_cache._codec.pixels import Form

_LEVELS = np.arange(256)
_HEIGHT, _WIDTH = 8, 32


class Levels(NamedTuple):
    """What has become of an image: level `v` of channel `c` is now `v * scale[c] + shift[c]`."""

    #: The image of all levels, as it is now.
    ramp: Any
    kind: str
    dtype: torch.dtype
    scale: NDArray[np.float64]
    shift: NDArray[np.float64]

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
        return Levels(ramp, kind, ramp.dtype, scale, shift) if fits else None
