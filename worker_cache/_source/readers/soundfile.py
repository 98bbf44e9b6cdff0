"""soundfile. A cut of a FLAC file equals that slice of the whole, so all cuts and dtypes come from one entry.

That does not hold for MP3 and Ogg, which are cached only where they are read whole. Other formats are only copied.
"""

from __future__ import annotations

import io
import numbers
import sys
from typing import Any, NamedTuple

import numpy as np

from worker_cache._source.calls.encoded import Declined, Encoded
from worker_cache._source.readers.reader import Decoding, Library

_DTYPES = ("float64", "float32", "int32", "int16")
_LOSSY = (b"OggS", b"ID3", b"\xff\xfb", b"\xff\xfa", b"\xff\xf3", b"\xff\xf2", b"\xff\xe3")


class _Flac(NamedTuple):
    """What the header of a FLAC file says."""

    rate: int
    channels: int
    bits: int
    frames: int

    @classmethod
    def of(cls, encoded: Encoded) -> _Flac:
        fields = int.from_bytes(encoded.head[18:26], "big")
        header = cls(fields >> 44, (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1, fields & (1 << 36) - 1)
        if not encoded.head.startswith(b"fLaC") or header.bits not in (8, 16, 24):
            raise Declined
        return header


def _read(decoding: Decoding) -> Any:
    """This spares opening the file. A call that it declines gets to `_read_from_open_file`."""
    file, frames, start, stop, dtype, always_2d = decoding.arguments(
        file=None, frames=-1, start=0, stop=None, dtype="float64", always_2d=False
    )
    if not all(isinstance(each, numbers.Integral) for each in (frames, start, 0 if stop is None else stop)):
        raise Declined
    if type(file) is io.BytesIO:
        encoded = Encoded.in_stream(file)
        is_whole = encoded.head.startswith(_LOSSY) and (frames, start, stop, file.tell()) == (-1, 0, None, 0)
        if not is_whole:
            raise Declined
        result, position = decoding.cached(encoded, (dtype, always_2d), lambda: (decoding.call(), file.tell()))
        file.seek(position)
        return result
    encoded = Encoded.at(file)
    if encoded.head.startswith(_LOSSY) and (frames, start, stop) == (-1, 0, None):
        return decoding.cached(encoded, (dtype, always_2d), decoding.call)
    header = _Flac.of(encoded)
    if frames >= 0 and stop is not None:
        raise Declined
    cut = range(header.frames)[start:stop][: None if frames < 0 else frames]
    return _cut(decoding, encoded, encoded.name, cut, dtype, always_2d), header.rate


def _open(decoding: Decoding) -> Any:
    sound = decoding.call.args[0]
    decoding.opened.add(sound)
    raise Declined


def _read_from_open_file(decoding: Decoding) -> Any:
    sound, frames, dtype, always_2d, fill_value, out = decoding.arguments(
        self=None, frames=-1, dtype="float64", always_2d=False, fill_value=None, out=None
    )
    is_plain = fill_value is None and out is None and isinstance(frames, numbers.Integral)
    if not is_plain or sound.closed or sound.mode not in ("r", "rb") or sound.format != "FLAC":
        raise Declined
    is_buffer = type(sound.name) is io.BytesIO
    # libsndfile hides its descriptor, and the name of a file that was opened earlier may lead to another by now.
    if not is_buffer and decoding.opened.get(id(sound)) is None:
        raise Declined
    encoded = Encoded.in_stream(sound.name) if is_buffer else Encoded.at(sound.name)
    header = _Flac.of(encoded)
    if (header.rate, header.channels, header.frames) != (sound.samplerate, sound.channels, sound.frames):
        raise Declined
    cut = range(sound.tell(), header.frames)[: None if frames < 0 else frames]
    file = io.BytesIO(sound.name.getvalue()) if is_buffer else encoded.name
    samples = _cut(decoding, encoded, file, cut, dtype, always_2d)
    sound.seek(cut.stop)
    return samples


def _cut(decoding: Decoding, encoded: Encoded, file: Any, cut: range, dtype: Any, always_2d: Any) -> Any:
    header = _Flac.of(encoded)
    stored = np.dtype("int16" if header.bits <= 16 else "int32")
    wanted = next((np.dtype(each) for each in _DTYPES if dtype in (each, getattr(np, each))), None)
    if not cut or wanted is None:
        raise Declined

    def decode() -> Any:
        samples = sys.modules["soundfile"].read(file, dtype=stored.name, always_2d=True)[0]
        if len(samples) != header.frames:
            raise Declined
        return samples

    size = header.frames * header.channels * stored.itemsize
    window = decoding.whole(encoded, (), decode, size=size, share=len(cut) / header.frames)[cut.start : cut.stop]
    return _converted(window if always_2d or header.channels > 1 else window[:, 0], wanted)


def _converted(samples: Any, dtype: np.dtype[Any]) -> Any:
    """As libsndfile does it: integers fill their type, and floats lie between -1 and 1."""
    if dtype.kind == "f":
        return np.multiply(samples, 2.0 ** (1 - 8 * samples.itemsize), dtype=dtype)
    shift = 8 * (dtype.itemsize - samples.itemsize)
    return samples.astype(dtype) << shift if shift >= 0 else (samples >> -shift).astype(dtype)


LIBRARY = Library(
    "soundfile",
    {"read": _read, "SoundFile.__init__": _open, "SoundFile.read": _read_from_open_file},
    encoders=("SoundFile.write",),
)
