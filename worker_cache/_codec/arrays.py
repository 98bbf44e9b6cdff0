"""Arrays and tensors as raw bytes, in the order in which they lie in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Strides = list[int] | None
#: Gives writable memory of a size, in which a part of a batch is then made. None stands for fresh memory.
Allocate = Callable[[int], Bytes] | None

NUMPY_TWINS: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}
_NO_BYTES = np.empty(0, np.uint8)


class CopyOnWrite(np.ndarray[Any, np.dtype[np.uint8]]):
    """The bytes of a record in a private mapping. Whatever is kept of its fields will be copied later."""


def allocated(size: int, allocate: Allocate) -> Bytes:
    return np.empty(size, np.uint8) if allocate is None else allocate(size)


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return strides[::-1]


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the strides, in elements, visit a block of memory with no gap and no overlap."""
    step = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if stride < 0 or (size > 1 and stride != step):
            return False
        step *= size
    return True


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is no more than its dtype, shape, strides and bytes."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.__dict__)
    )


def tensor_bytes(tensor: torch.Tensor) -> tuple[Bytes, Strides]:
    """A plain tensor's bytes, and its strides unless they are the contiguous ones."""
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    shape, strides = tensor.shape, list(tensor.stride())
    if not tensor.numel():
        return _NO_BYTES, None
    usual = contiguous_strides(shape)
    if strides != usual and not is_dense(shape, strides):
        tensor = tensor.clone()  # closes the gaps and keeps the order of the dimensions
        strides = list(tensor.stride())
    # Not through `numpy()`, which knows few dtypes and would forbid resizing the caller's tensor from now on.
    return np.asarray(_Memory(tensor)), None if strides == usual else strides


class _Memory:
    def __init__(self, dense: torch.Tensor) -> None:
        self.owner = dense
        self.__array_interface__ = {"data": (dense.data_ptr(), False), "shape": (dense.nbytes,), "typestr": "|u1"}


def array_bytes(array: NDArray[Any]) -> tuple[Bytes, Strides]:
    """An array's bytes, and its strides in elements unless they are the contiguous ones."""
    if not array.nbytes:
        return _NO_BYTES, None
    strides = [step // array.itemsize for step in array.strides]
    if any(step % array.itemsize for step in array.strides) or not is_dense(array.shape, strides):
        array = array.copy(order="K")
        strides = [step // array.itemsize for step in array.strides]
    raw = np.ascontiguousarray(array.ravel(order="K")).view(np.uint8)
    return raw, None if strides == contiguous_strides(array.shape) else strides


def tensor_maker(dtype: torch.dtype, shape: Sequence[int], strides: Strides) -> Callable[[Any], torch.Tensor]:
    """A function from a writable buffer to a tensor over it."""
    count = math.prod(shape)
    if not count:
        return lambda _: torch.empty(tuple(shape), dtype=dtype, device="cpu")
    twin = NUMPY_TWINS.get(dtype)
    if twin is not None and strides is None and len(shape) <= 32:
        view, wrap, shape = np.ndarray, torch.from_numpy, tuple(shape)
        return lambda buffer: wrap(view(shape, twin, buffer))  # twice as fast as the general way
    steps = strides or contiguous_strides(shape)
    return lambda buffer: torch.frombuffer(buffer, dtype=dtype, count=count).as_strided(shape, steps)


def torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no dtype {name!r}")
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    """Plain data from which `numpy_dtype` rebuilds `dtype`."""
    if dtype.names is not None:
        fields: list[Any] = [dtype.fields[name] for name in dtype.names]  # type: ignore[index]
        return {
            "names": list(dtype.names),
            "formats": [describe_dtype(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if dtype.subdtype is not None:
        return [describe_dtype(dtype.subdtype[0]), list(dtype.subdtype[1])]
    # `long long` has the size of `long` but a scalar type of its own.
    return dtype.char if dtype.char in "qQ" and dtype.isnative else npy.dtype_to_descr(np.dtype(dtype.str))


def numpy_dtype(description: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any]
    if isinstance(description, dict):
        spec: Any = {**description, "formats": [numpy_dtype(field) for field in description["formats"]]}
        dtype = np.dtype(spec)
    elif isinstance(description, list):
        dtype = np.dtype((numpy_dtype(description[0]), tuple(description[1])))
    elif isinstance(description, str) and not set(description) & set(",()"):
        dtype = np.dtype(description)
    else:
        raise TypeError(f"not a dtype: {description!r}")
    if dtype.hasobject:
        raise TypeError("a dtype with objects would read pointers from the file")
    return dtype
