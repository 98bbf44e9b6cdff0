"""torchvision's `io`. All of its readers end in these operators, which are given the file's bytes."""

from __future__ import annotations

import functools
from typing import Any

import torch

from worker_cache._codec import arrays
from worker_cache._source.calls.encoded import Declined, Encoded
from worker_cache._source.readers.reader import Decoding, Library

_OPERATORS = "torch.ops.image"


def _decode(operator: str, decoding: Decoding) -> Any:
    data, *settings = decoding.arguments(data=None, mode=None, apply_exif_orientation=None)
    if not arrays.is_plain(data) or data.dtype is not torch.uint8 or data.ndim != 1 or not data.is_contiguous():
        raise Declined
    encoded = Encoded.of_bytes(arrays.tensor_bytes(data)[0].data)
    return decoding.cached(encoded, (operator, *settings), decoding.call)


LIBRARY = Library(
    "torchvision.io.image",
    {
        f"{_OPERATORS}.decode_{kind}": functools.partial(_decode, kind)
        for kind in ("image", "jpeg", "png", "webp", "gif")
    },
    encoders=(f"{_OPERATORS}.encode_jpeg", f"{_OPERATORS}.encode_png"),
)
