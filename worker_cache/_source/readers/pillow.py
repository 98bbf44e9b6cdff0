"""Pillow. `Image.open` stays real, and `load` is served for still JPEG and PNG files.

Other formats decode outside `load`, or depend on earlier frames. A hit still runs Pillow's own `load`, with a decoder
that has nothing left to do, so that what follows a PNG's pixels is read as always.
"""

from __future__ import annotations

import functools
import struct
import sys
from typing import Any

import numpy as np

from worker_cache._records.fetch import LARGE_RECORD
from worker_cache._source.calls.encoded import Declined, Encoded
from worker_cache._source.calls.sample_read import NotKept
from worker_cache._source.readers.reader import Decoding, Library

_CLASSES = {("PIL.JpegImagePlugin", "JpegImageFile"), ("PIL.PngImagePlugin", "PngImageFile")}
#: The modes in which an image can lie in memory that is not its own, with the bytes of a pixel there.
_MAPPED = {"L": 1, "P": 1, "I;16": 2, "RGB": 4, "RGBA": 4, "CMYK": 4}
_CHUNK = struct.Struct(">I4s")
_DECODER = "worker_cache"


class _Decoded:
    """Pillow's protocol for decoders."""

    pulls_fd = True

    def __init__(self, *_: object) -> None:
        pass

    setimage = setfd = cleanup = __init__

    def decode(self, _: bytes) -> tuple[int, int]:
        return -1, 0


def _load(decoding: Decoding) -> Any:
    (image,) = decoding.arguments(self=None)
    cls = type(image)
    if not image.tile or (cls.__module__, cls.__name__) not in _CLASSES or getattr(image, "is_animated", False):
        raise Declined
    (tile,) = image.tile
    # `draft` changes the mode, the size and the decoder's configuration.
    allows_damage = sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES
    settings = (image.mode, image.size, tuple(tile), image.decoderconfig, allows_damage)
    pixels, offset = decoding.cached(
        Encoded.in_stream(image.fp),
        settings,
        functools.partial(_decode, decoding, image),
        pack=lambda offset: (_pixels_of(image), offset),
    )
    if image.tile:
        module = sys.modules["PIL.Image"]
        module.register_decoder(_DECODER, _Decoded)
        image.im = _core_image(module, image, pixels)
        image.tile = [tile._replace(codec_name=_DECODER, offset=offset, args=None)]
    return decoding.call()


def _decode(decoding: Decoding, image: Any) -> int:
    """Load the image, and return where in the file a hit has to go on reading."""
    offset = _offset_after_pixels(image) if image.format == "PNG" else 0
    decoding.call()
    if offset is None:
        raise NotKept((None, 0))
    return offset


def _pixels_of(image: Any) -> Any:
    # Pillow keeps four bytes for an RGB pixel. A large image is stored like that, so that a crop need not unpack it.
    is_padded = image.mode == "RGB" and 3 * image.width * image.height >= LARGE_RECORD
    return np.frombuffer(image.tobytes("raw", "RGBX") if is_padded else image.tobytes(), np.uint8)


def _offset_after_pixels(png: Any) -> int | None:
    """None if its chunks are damaged. Pillow goes on by skipping as many bytes as the first chunk of pixels has."""
    position, lengths = png.tile[0][2] - _CHUNK.size, list[int]()
    while True:
        png.fp.seek(position)
        header = png.fp.read(_CHUNK.size)
        if len(header) < _CHUNK.size:
            return None
        length, kind = _CHUNK.unpack(header)
        if kind != b"IDAT":
            return position - 4 - lengths[0] if lengths and kind.isalpha() else None
        lengths.append(length)
        position += _CHUNK.size + length + 4  # a checksum ends each chunk


def _core_image(module: Any, image: Any, pixels: Any) -> Any:
    if len(pixels) >= LARGE_RECORD and len(pixels) == _MAPPED.get(image.mode, 0) * image.width * image.height:
        return module.core.map_buffer(pixels, image.size, "raw", 0, (image.mode, 0, 1))
    unpacked = module.new(image.mode, image.size, None)
    unpacked.frombytes(pixels.data)
    return unpacked.im


LIBRARY = Library("PIL.ImageFile", {"ImageFile.load": _load}, encoders=("Image.Image.save",), needed_by="PIL.Image")
