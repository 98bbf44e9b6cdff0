"""An image as the bytes of its pixels, so that they can be read from a record without building the image."""

from __future__ import annotations

import functools
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from worker_cache._codec import arrays, images, layout
from worker_cache._codec.deserialize import Plan, Reader, remembering
from worker_cache._codec.layout import Kind, Node
from worker_cache._system.lazy import lazy

PIL, ARRAY, TENSOR, TV_IMAGE = "PIL image", "array", "tensor", "tv_tensors.Image"
MODES = {1: "L", 3: "RGB"}
_CHANNELS = {mode: channels for channels, mode in MODES.items()}
_TV_IMAGE_CLASS = ("torchvision.tv_tensors._image", "Image")
_SPAN = struct.Struct("<QQ")

#: Given the root of a layout, the nodes to read as `Pixels` if they are images.
Chooser = Callable[[Node], list[Node]]


class Form(NamedTuple):
    """What kind of object holds an image of uint8 values, and whether it has one channel or three."""

    kind: str
    channels: int


class Pixels:
    """An image whose bytes are dense, with the channels last or, if it is planar, first."""

    __slots__ = ("build", "data", "form", "height", "info", "is_planar", "width")

    def __init__(
        self,
        form: Form,
        height: int,
        width: int,
        is_planar: bool,
        data: arrays.Bytes,
        build: Callable[[], Any],
        info: Callable[[], dict[Any, Any]] = dict,
    ) -> None:
        self.form, self.height, self.width, self.is_planar, self.data = form, height, width, is_planar, data
        #: These give the image itself, and Pillow's `info` of it.
        self.build, self.info = build, info


class Place(NamedTuple):
    """Where the bodies of a layout hold an image. A PIL image has its size and its mode there, and an array no more."""

    kind: str
    start: int
    mode: int
    height: int = 0
    width: int = 0
    channels: int = 0
    is_planar: bool = False


def built(value: Any) -> Any:
    return value.build() if type(value) is Pixels else value


def info_of(image: Any) -> Any:
    """A copy of Pillow's `info`."""
    return image.info() if type(image) is Pixels else image.info.copy()


def tv_class(name: str) -> Any:
    """One of torchvision's `tv_tensors`. None unless those have been imported."""
    return getattr(sys.modules.get("torchvision.tv_tensors"), name, None)


def tv_image_class() -> Any:
    return tv_class("Image")


def form_of(value: Any) -> Form | None:
    """None for anything but a uint8 image of one or three channels."""
    cls = type(value)
    if cls is Pixels:
        form: Form = value.form
        return form
    if cls is np.ndarray:
        return _form(ARRAY, value.shape) if value.dtype == np.uint8 else None
    if cls is torch.Tensor or cls is tv_image_class():
        is_plain = value.dtype is torch.uint8 and value.is_cpu and value.layout is torch.strided and not vars(value)
        return _form(TENSOR if cls is torch.Tensor else TV_IMAGE, value.shape) if is_plain else None
    return Form(PIL, _CHANNELS[value.mode]) if images.is_image(value) and value.mode in _CHANNELS else None


def _form(kind: str, shape: Any) -> Form | None:
    if len(shape) != 3 or 0 in shape:
        return None
    channels = shape[2 if kind == ARRAY else 0]
    return Form(kind, channels) if channels in MODES else None


def size_of(image: Any, form: Form) -> tuple[int, ...]:
    """Height and width."""
    if type(image) is Pixels or form.kind == PIL:
        return image.height, image.width
    return tuple(image.shape[:2] if form.kind == ARRAY else image.shape[1:])


def pixels_of(image: Any, form: Form) -> Pixels:
    if type(image) is Pixels:
        return image
    if form.kind == PIL:
        data = np.frombuffer(image.tobytes(), np.uint8)
        return Pixels(form, image.height, image.width, False, data, lambda: image, image.info.copy)
    raw, strides = (
        arrays.array_bytes(image) if form.kind == ARRAY else arrays.tensor_bytes(image.as_subclass(torch.Tensor))
    )
    geometry = _geometry(form, image.shape, strides)
    if geometry is None:
        return pixels_of(np.ascontiguousarray(image) if form.kind == ARRAY else image.contiguous(), form)
    return Pixels(form, *geometry, raw, lambda: image)


def _geometry(form: Form, shape: Any, strides: arrays.Strides) -> tuple[int, int, bool] | None:
    """Height, width and whether it is planar. None if the dimensions lie in memory in yet another order."""
    steps = strides or arrays.contiguous_strides(shape)
    order = (2, 0, 1) if form.kind == ARRAY else (0, 1, 2)
    channels, height, width = sizes = [shape[axis] for axis in order]
    for is_planar, wanted in ((False, (1, width * channels, channels)), (True, (height * width, width, 1))):
        if all(size == 1 or steps[axis] == step for axis, size, step in zip(order, sizes, wanted, strict=True)):
            return height, width, is_planar
    return None


class _ArrayField:
    """A tensor or an array, whose layout says everything about it."""

    def __init__(self, form: Form, geometry: tuple[int, int, bool], start: int) -> None:
        self._form, self._geometry, self._start = form, geometry, start
        self._size = form.channels * geometry[0] * geometry[1]
        height, width, is_planar = geometry
        self.place = Place(form.kind, start, start, height, width, form.channels, is_planar)

    def pixels(self, build: Reader, body: memoryview) -> Any:
        data = np.frombuffer(body, np.uint8, self._size, self._start)
        return Pixels(self._form, *self._geometry, data, functools.partial(build, body))


class _PillowField:
    """A PIL image, whose mode and size are in the body."""

    def __init__(self, plan: PixelPlan, fields: dict[str, Node]) -> None:
        self._plan = plan
        self.info_node = fields["info"]
        self._mode, self._size, self._info = (plan.readers[id(fields[name])] for name in ("mode", "size", "info"))
        places = (fields["mode"], fields["size"][1][0], fields["pixels"])
        mode_at, size_at, self._pixels_at = (plan.offsets[id(node)] for node in places)
        self.place = Place(PIL, size_at, mode_at)

    def pixels(self, build: Reader, body: memoryview) -> Any:
        channels = _CHANNELS.get(self._mode(body))
        if channels is None:
            return build(body)
        (width, height), (start, size) = self._size(body), _SPAN.unpack_from(body, self._pixels_at)
        data = np.frombuffer(body, np.uint8, size, self._plan.size + start)
        return Pixels(Form(PIL, channels), height, width, False, data, lambda: build(body), lambda: self._info(body))


class PixelPlan(Plan):
    """Reads the chosen images of a layout as `Pixels`, which lie in the body."""

    def __init__(self, packed: bytes, choose: Chooser) -> None:
        self._choose = choose
        self.readers: dict[int, Reader] = {}
        #: By the `id` of their nodes.
        self.images: dict[int, _ArrayField | _PillowField] = {}
        super().__init__(packed)

    @lazy
    def _chosen(self) -> set[int]:
        return set(map(id, self._choose(self.root)))

    @lazy
    def apart_from_info(self) -> tuple[bytes, list[int]]:
        """The layout without Pillow's `info`, and where each of the other fields starts, with the text last.

        Photographs from different cameras differ in their `info`, which fused steps have no use for.
        """
        left_out = {id(field.info_node) for field in self.images.values() if isinstance(field, _PillowField)}
        starts: list[int] = []

        def kept(part: Any) -> Any:
            if type(part) is not list:
                return part
            if id(part) in self.offsets:
                starts.append(self.offsets[id(part)])
            return None if id(part) in left_out else list(map(kept, part))

        packed = layout.pack(kept(self.root))
        return packed, [*starts, self.size]

    def _reader_of(self, node: Node, depth: int) -> Reader:
        read = self.readers[id(node)] = super()._reader_of(node, depth)
        field = self._image_field(node) if id(node) in self._chosen else None
        if field is None:
            return read
        self.images[id(node)] = field
        return functools.partial(field.pixels, read)

    def _image_field(self, node: Node) -> _ArrayField | _PillowField | None:
        if node[0] == Kind.IMAGE:
            fields = dict(zip(*node[1][1:], strict=True))
            return _PillowField(self, fields) if fields["palette"][0] == Kind.NONE else None
        kind = {Kind.ARRAY: ARRAY, Kind.TENSOR: TENSOR}.get(node[0])
        if node[0] == Kind.LIBRARY_TYPE and tuple(node[1]) == _TV_IMAGE_CLASS:
            node, attributes = node[2][1]
            kind = None if attributes[-1] else TV_IMAGE
        form = _form(kind, node[2]) if kind is not None and node[1] in ("uint8", "|u1") else None
        geometry = None if form is None else _geometry(form, node[2], node[3])
        return None if form is None or geometry is None else _ArrayField(form, geometry, self.offsets[id(node)])


def plans_for(choose: Chooser) -> Callable[[bytes], PixelPlan]:
    """What `deserialize` takes as `plan_for`."""
    return remembering(functools.partial(PixelPlan, choose=choose))


def root_and_fields(root: Node) -> list[Node]:
    """The sample itself, and its fields if it is a tuple, a list or a dict."""
    containers = (Kind.TUPLE, Kind.LIST, Kind.NAMED_TUPLE, Kind.DICT, Kind.ORDERED_DICT)
    return root[-1] if root[0] in containers else [root]
