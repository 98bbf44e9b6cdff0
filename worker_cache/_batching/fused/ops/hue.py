"""Turns the hue by a share of the colour circle. Here a hue is counted in sixths of that, from red."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._batching.fused.engine import structs
from worker_cache._batching.fused.engine.kernels import applies, helper
from worker_cache._batching.fused.engine.memory import larger, plane_of, smaller
from worker_cache._batching.fused.ops.amounts import amount_at, effect
from worker_cache._batching.fused.ops.blending import rounding_of

_0, _HALF, _1, _2, _3, _4, _5, _6, _255, _256 = map(np.float32, (0, 0.5, 1, 2, 3, 4, 5, 6, 255, 256))
_SIXTHS_IN_A_BYTE, _SHARE_OF_A_BYTE = np.float32(6 / 255), np.float32(1 / 255)
#: torchvision takes floats back to bytes by multiplying with almost 256.
_STRETCH_OF_BYTES = np.float32(255.999 / 255)


@helper
def _hue_of(red: Any, green: Any, blue: Any, value: Any, chroma: Any) -> Any:
    """From -1 to 5. The steps are Pillow's, because its rounding decides ties."""
    start = _0 if red == value else _2 if green == value else _4
    toward = green if red == value else blue if green == value else red
    away = blue if red == value else red if green == value else green
    divisor = larger(chroma, _1)
    return np.float32(np.float64(start) + (value - away) / divisor - (value - toward) / divisor)


@helper
def _lost(hue: Any, offset: Any) -> Any:
    """The share of the chroma that a channel lacks at a hue from 0 to 6. Red's offset is 5, green's 3 and blue's 1."""
    place = hue + offset
    place = place - _6 if place >= _6 else place
    return larger(smaller(smaller(place, _4 - place), _1), _0)


@helper
def _turn_like_pillow(reds: Any, greens: Any, blues: Any, count: int, turn: float) -> None:
    """Pillow holds the hue and the saturation in a byte each."""
    shift = np.float32(int(turn * 255) % 256)
    for index in range(count):
        red, green, blue = np.float32(reds[index]), np.float32(greens[index]), np.float32(blues[index])
        value = larger(larger(red, green), blue)
        chroma = value - smaller(smaller(red, green), blue)
        sixths = np.float64(_hue_of(red, green, blue, value, chroma))
        share = np.float32(sixths * (1 / 6) + (1.0 if sixths < 0 else 0.0))
        hue = np.float32(np.floor(share * 255.0)) + shift
        hue = (hue - _256 if hue >= _256 else hue) * _SIXTHS_IN_A_BYTE
        chroma = value * np.floor(chroma * _255 / larger(value, _1)) * _SHARE_OF_A_BYTE
        reds[index] = np.int32(value - chroma * _lost(hue, _5) + _HALF)
        greens[index] = np.int32(value - chroma * _lost(hue, _3) + _HALF)
        blues[index] = np.int32(value - chroma * _lost(hue, _1) + _HALF)


@helper
def _turn_like_torch(reds: Any, greens: Any, blues: Any, count: int, turn: float, stretch: Any, rounding: Any) -> None:
    shift = np.float32(6 * turn)
    for index in range(count):
        red, green, blue = np.float32(reds[index]), np.float32(greens[index]), np.float32(blues[index])
        value = larger(larger(red, green), blue)
        chroma = value - smaller(smaller(red, green), blue)
        hue = _hue_of(red, green, blue, value, chroma) + shift
        hue = hue + _6 if hue < 0 else hue - _6 if hue >= _6 else hue
        reds[index] = np.int32((value - chroma * _lost(hue, _5)) * stretch + rounding)
        greens[index] = np.int32((value - chroma * _lost(hue, _3)) * stretch + rounding)
        blues[index] = np.int32((value - chroma * _lost(hue, _1)) * stretch + rounding)


@applies
def apply(step: Any, drawn: int, canvas: Any) -> bool:
    reds, greens, blues = plane_of(canvas, 0), plane_of(canvas, 1), plane_of(canvas, 2)
    count = canvas.height * canvas.width if canvas.depth == 3 else 0
    if step.arithmetic == structs.PILLOW:
        _turn_like_pillow(reds, greens, blues, count, amount_at(drawn))
    else:
        stretch = _1 if step.arithmetic == structs.FLOATS else _STRETCH_OF_BYTES
        _turn_like_torch(reds, greens, blues, count, amount_at(drawn), stretch, rounding_of(step))
    return True


EFFECT = effect(apply)
