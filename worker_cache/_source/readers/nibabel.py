"""nibabel. The voxels of a compressed file are cached before they are scaled, and every slice is cut from them."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np

from worker_cache._source.calls.encoded import Declined, Encoded
from worker_cache._source.readers.reader import Decoding, Library

_COMPRESSED = (".gz", ".mgz", ".bz2", ".zst")


def _unscaled(decoding: Decoding) -> Any:
    proxy, slicer = decoding.arguments(self=None, slicer=())
    path = proxy.file_like
    if not isinstance(path, (str, os.PathLike)) or not str(path).endswith(_COMPRESSED):
        raise Declined
    voxels, wanted = math.prod(proxy.shape), _size_of_window(proxy.shape, slicer)
    whole = decoding.whole(
        Encoded.at(path),
        (tuple(proxy.shape), proxy.dtype.descr, proxy.offset, proxy.order),
        lambda: decoding.call.function(proxy, ()),
        size=voxels * proxy.dtype.itemsize,
        # A compressed file is read from its start, so a window takes about half of it.
        share=1 if wanted == voxels else 0.5,
    )
    window = whole[slicer]
    return window.copy(order="K") if wanted < voxels and isinstance(window, np.ndarray) else window


def _size_of_window(shape: tuple[int, ...], slicer: Any) -> int:
    """Only indices and forward slices are taken, because nibabel treats the rest in a way of its own."""
    for each in slicer if type(slicer) is tuple else (slicer,):
        bounds = (each.start, each.stop, each.step) if type(each) is slice else (each,)
        if each is not Ellipsis and not all(_is_plain(bound) for bound in bounds):
            raise Declined
        if type(each) is slice and each.step is not None and each.step < 0:
            raise Declined
    try:
        size = np.broadcast_to(0, shape)[slicer].size
    except (IndexError, ValueError):
        raise Declined from None
    if not size:
        raise Declined
    return int(size)


def _is_plain(bound: Any) -> bool:
    return bound is None or type(bound) is int or isinstance(bound, np.integer)


LIBRARY = Library("nibabel.arrayproxy", {"ArrayProxy._get_unscaled": _unscaled})
