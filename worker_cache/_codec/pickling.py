"""Pickle protocol 5, with the bytes of tensors and arrays kept out of band."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from worker_cache._codec import arrays
from worker_cache._torch import tensors

#: Below this size a buffer costs less inside the pickle than beside it.
_IN_BAND = 2048


class TensorPickler(pickle.Pickler):
    """Sends each CPU tensor as its own elements: never the larger storage that it views, and never a descriptor."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.requires_grad and not value.is_leaf:
                raise pickle.PicklingError("a tensor is part of an autograd graph; call .detach() on it")
            if arrays.is_plain(value):
                raw, strides = arrays.tensor_bytes(value)
                shape = tuple(value.shape)
                return build_tensor, (pickle.PickleBuffer(raw.data), value.dtype, shape, strides, value.requires_grad)
            if value.is_cpu:
                return value.__reduce_ex__(5)  # comes back here with its storages
        elif isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
            return build_storage, (as_tensor(value), None)
        elif isinstance(value, torch.TypedStorage) and (storage := tensors.untyped(value)).device.type == "cpu":
            return build_storage, (as_tensor(storage), value.dtype)
        return NotImplemented


def as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


# Stored pickles name the next two functions, so their module, names and arguments are part of the format.


def build_tensor(
    buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: arrays.Strides, requires_grad: bool
) -> torch.Tensor:
    tensor = arrays.tensor_maker(dtype, shape, strides)(buffer)
    return tensor.requires_grad_() if requires_grad else tensor


def build_storage(raw: torch.Tensor, dtype: torch.dtype | None) -> Any:
    storage = raw.untyped_storage()
    if dtype is None:
        return storage
    return tensors.typed(storage, dtype)


def reduction(value: Any) -> str | list[Any] | None:
    """What pickle would keep of an object, without its constructor. None if it refuses to be pickled."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(parts, str):
        return parts
    return [list(part) if isinstance(part, Iterator) else part for part in parts[1:]]


def dumps(
    value: Any, pickler: type[TensorPickler] = TensorPickler, reducers: Mapping[type, Callable[..., Any]] | None = None
) -> tuple[memoryview, list[memoryview]]:
    """The pickle, and the buffers to pass to `pickle.loads` with it. They still view the memory of `value`."""
    buffers: list[memoryview] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= _IN_BAND:
            buffers.append(raw)
        return len(raw) < _IN_BAND

    stream = io.BytesIO()
    writer = pickler(stream, protocol=5, buffer_callback=keep_in_band)
    if reducers is not None:
        writer.dispatch_table = reducers
    writer.dump(value)
    return stream.getbuffer(), buffers
