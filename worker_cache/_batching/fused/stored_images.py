"""The table of a batch's images, for the kernels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from worker_cache._batching.fused import programs
from worker_cache._batching.fused.engine import structs
from worker_cache._batching.fused.engine.structs import Table
from worker_cache._codec.columns import Bodies
from worker_cache._codec.pixels import Form, Pixels, Place


def table_of(images: Sequence[Pixels]) -> Table:
    """The images must be kept for as long as the table is used."""
    rows = [
        (each.data.ctypes.data, len(each.data), each.height, each.width, each.form.channels, each.is_planar, 0, 0, 0)
        for each in images
    ]
    return np.array(rows, structs.IMAGE)


class StoredImage:
    """One field of a layout, whose images are found in the records without an object being made for any."""

    def __init__(self, place: Place, texts_start: int, split_plan: bytes | None) -> None:
        """For a split sample, `split_plan` is what `Stored.plan` must be in every body."""
        self._kind = place.kind
        self._place = np.array([(texts_start, *place[1:])], structs.PLACE)
        self._plan = np.frombuffer(split_plan or b"", np.uint8)
        self._place_address, self._plan_address = self._place.ctypes.data, self._plan.ctypes.data

    def found_in(self, bodies: Bodies) -> tuple[Table, Form] | None:
        """None unless they all have one form, and lie within their records."""
        places, step = self._place_address, 0
        if bodies.have_own_starts:
            own = self._place.repeat(len(bodies))
            for name in ("texts", "start", "mode"):
                own[name] = bodies.starts_of(self._place[name].item())
            places, step = own.ctypes.data, 1
        images = np.empty(len(bodies), structs.IMAGE)
        extents, plan = bodies.addresses(), (self._plan_address, len(self._plan))
        channels = programs.entry_points().locate(*extents, len(bodies), places, step, *plan, images.ctypes.data)
        return (images, Form(self._kind, channels)) if channels else None
