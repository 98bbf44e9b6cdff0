"""librosa. A whole file is cached with its resampling. Resampling a cut is not exact, so that is left to librosa."""

from __future__ import annotations

from typing import Any

import numpy as np

from worker_cache._source.calls.encoded import Declined, Encoded
from worker_cache._source.readers.reader import Decoding, Library

#: At their own rate, these are only copied, or are cached as soundfile reads them.
_LOSSLESS = (b"RIFF", b"RF64", b"FORM", b"fLaC")


def _load(decoding: Decoding) -> Any:
    path, rate, mono, offset, duration, dtype, method = decoding.arguments(
        path=None, sr=22050, mono=True, offset=0.0, duration=None, dtype=np.float32, res_type="soxr_hq"
    )
    encoded = Encoded.at(path)
    is_resampled = rate not in (None, _own_rate(encoded.head))
    is_whole = not offset and duration is None and len(decoding.call.args) <= 1
    if not is_whole or (encoded.head.startswith(_LOSSLESS) and not is_resampled):
        raise Declined
    settings = (rate, mono, repr(dtype), method)
    return decoding.cached(encoded, settings, decoding.call, is_unbounded=is_resampled)


def _own_rate(head: bytes) -> int | None:
    if head.startswith(b"fLaC"):
        return int.from_bytes(head[18:21], "big") >> 4
    return int.from_bytes(head[24:28], "little") if head[8:16] == b"WAVEfmt " else None


LIBRARY = Library("librosa.core.audio", {"load": _load})
