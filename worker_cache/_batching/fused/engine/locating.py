"""Finds the images of a batch in the bodies of its records, and checks every span against its body."""

from __future__ import annotations

from typing import Any

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.kernels import NUMBER, helper, kernel
from worker_cache._batching.fused.engine.memory import prefetch

_L, _R, _G, _B = b"LRGB"
_LONGEST_HEAD = 256


@helper
def _text_at(body: int, length: int, span: int, texts: int) -> tuple[int, int]:
    """The address and size of a field of bytes, whose start and size lie at `span`. The size is -1 for damage."""
    numbers = machine.longs_at(body + span)
    start, size, room = numbers[0], numbers[1], length - texts
    return body + texts + start, size if 0 <= start <= room and 0 <= size <= room - start else -1


@helper
def _is_equal(first: int, second: int, size: int) -> Any:
    these, those, differing = machine.bytes_at(first), machine.bytes_at(second), 0
    for index in range(size):
        differing |= these[index] ^ those[index]
    return differing == 0


@helper
def _find_pillows(body: int, length: int, place: Any, image: Any) -> None:
    address, size = _text_at(body, length, place.mode, place.texts)
    mode = machine.bytes_at(address)
    is_grey = size == 1 and mode[0] == _L
    is_rgb = size == 3 and mode[0] == _R and mode[1] == _G and mode[2] == _B
    image.channels = 3 if is_rgb else 1 if is_grey else 0
    # The width, the height and the span of the pixels follow each other.
    image.width, image.height = machine.longs_at(body + place.start)[0], machine.longs_at(body + place.start)[1]
    image.address, image.size = _text_at(body, length, place.start + 16, place.texts)


@kernel(*[NUMBER] * 9)
def locate(
    data: int,
    offsets: int,
    lengths: int,
    count: int,
    places: int,
    place_step: int,
    plan: int,
    plan_size: int,
    images: int,
) -> int:
    """Returns the channels that all the images have. Each body must begin with this plan of a split, if there is one.

    With a `place_step` of 0, all bodies have their fields in the first of the `places`. With 1, each has its own.
    """
    # Each body lies in a page of its own, and waiting for them one by one would take most of the time.
    for number in range(count):
        body = data + machine.longs_at(offsets)[number]
        texts = machine.record_at(places, structs.PLACE, number * place_step).texts
        prefetch(body, min(texts + plan_size, _LONGEST_HEAD))
    channels = 0
    for number in range(count):
        body, length = data + machine.longs_at(offsets)[number], machine.longs_at(lengths)[number]
        place = machine.record_at(places, structs.PLACE, number * place_step)
        image = machine.record_at(images, structs.IMAGE, number)
        if length < place.texts:
            return 0
        if plan_size:
            address, size = _text_at(body, length, 0, place.texts)
            if size != plan_size or not _is_equal(address, plan, size):
                return 0
        image.is_planar = place.is_planar
        if place.channels:
            image.address, image.size = body + place.start, place.texts - place.start
            image.height, image.width, image.channels = place.height, place.width, place.channels
        else:
            _find_pillows(body, length, place, image)
        if not image.channels or (number and image.channels != channels):
            return 0
        channels = image.channels
    return channels
