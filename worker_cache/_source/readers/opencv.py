"""OpenCV."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._source.calls.encoded import Declined, Encoded
from worker_cache._source.calls.sample_read import NotKept
from worker_cache._source.readers.reader import Decoding, Library

_IMREAD_COLOR = 1
#: How files start whose pixels need only be copied: BMP, and the formats of Netpbm.
_UNCOMPRESSED = (b"BM", *(b"P%c" % kind for kind in b"1234567Ff"))
_TIFF = (b"II", b"MM")


def _imread(decoding: Decoding) -> Any:
    filename, flags = decoding.arguments(filename=None, flags=_IMREAD_COLOR)
    return _decoded(decoding, Encoded.at(filename), flags)


def _imdecode(decoding: Decoding) -> Any:
    data, flags = decoding.arguments(buf=None, flags=None)
    is_bytes = type(data) is np.ndarray and data.dtype == np.uint8 and data.flags.c_contiguous
    if not is_bytes or not data.size or data.shape not in ((data.size,), (data.size, 1)):
        raise Declined
    return _decoded(decoding, Encoded.of_bytes(data.reshape(-1).data), flags)


def _decoded(decoding: Decoding, encoded: Encoded, flags: Any) -> Any:
    def decode() -> Any:
        image = decoding.call()
        if image is None or (encoded.head.startswith(_TIFF) and image.nbytes <= encoded.size):
            raise NotKept(image)
        return image

    if encoded.head.startswith(_UNCOMPRESSED):
        raise Declined
    return decoding.cached(encoded, (flags,), decode)


LIBRARY = Library("cv2", {"imread": _imread, "imdecode": _imdecode}, encoders=("imencode",))
