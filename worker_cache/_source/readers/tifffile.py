"""tifffile. `imread` ends in `TiffFile.asarray`."""

from __future__ import annotations

import contextlib
from typing import Any

from worker_cache._source.calls.encoded import Declined, Encoded
from worker_cache._source.readers.reader import Decoding, Library

_NO_COMPRESSION = 1


def _asarray(decoding: Decoding) -> Any:
    # Releases keep adding options, and `imread` passes them all on, with None for those that were not given.
    given = {name: value for name, value in decoding.call.kwargs.items() if value is not None}
    tiff, key, series, level, squeeze, _, _ = decoding.with_keywords(given).arguments(
        self=None, key=None, series=None, level=None, squeeze=None, maxworkers=None, buffersize=None
    )
    if not all(each is None or type(each) is int for each in (key, series, level)):
        raise Declined
    settings = None
    # Whatever is wrong with the file or the call is for the library to raise.
    with contextlib.suppress(Exception):
        settings = _settings(tiff, key, series)
    if settings is None:
        raise Declined
    encoded = Encoded.at(f"/proc/self/fd/{tiff.filehandle.fileno()}")
    if encoded.size != tiff.filehandle.size:  # it lies inside another file
        raise Declined
    return decoding.cached(encoded, (key, series, level, squeeze, *settings), decoding.call)


def _settings(tiff: Any, key: int | None, series: int | None) -> list[Any] | None:
    """How the file was understood, which depends on how it was opened. None if it is not to be cached."""
    if not tiff.filehandle.is_file or tiff.pages.first.compression == _NO_COMPRESSION:
        return None
    if key is not None and series is None:
        return [tiff.is_lsm, tiff.is_ndpi, tiff.is_scanimage]  # these change how pages are found
    chosen = tiff.series[series or 0]
    is_in_other_files = chosen.is_multifile or chosen.keyframe.parent is not tiff
    return None if is_in_other_files else [chosen.kind, tuple(chosen.shape)]


LIBRARY = Library("tifffile.tifffile", {"TiffFile.asarray": _asarray})
