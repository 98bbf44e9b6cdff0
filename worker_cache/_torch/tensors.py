"""Tensors and storages."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from worker_cache._errors import UncacheableError, UnreadableError
from worker_cache._torch import probes


def edit_count(tensor: torch.Tensor) -> int:
    """Goes up with each edit in place that torch makes in this process. It stays 0 where that is not known."""
    version = probes.TENSOR_VERSION.value
    return 0 if version is None or tensor.is_inference() else int(version.__get__(tensor))


def ignoring_subclasses() -> contextlib.AbstractContextManager[Any]:
    """Inside this, operations on a subclass of Tensor run none of the subclass's code."""
    return (probes.PLAIN_DISPATCH.value or contextlib.nullcontext)()


def make_quantized(integers: torch.Tensor, scale: float, zero_point: int) -> torch.Tensor:
    make = probes.MAKE_QUANTIZED.value
    if make is None:
        raise UnreadableError("this torch cannot rebuild a quantized tensor exactly.")
    tensor: torch.Tensor = make(integers, scale, zero_point)
    return tensor


def sparse_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor as they are, with any duplicates."""
    if tensor.is_coalesced():
        return tensor.indices(), tensor.values()
    indices, values = probes.SPARSE_INDICES.value, probes.SPARSE_VALUES.value
    if indices is None or values is None:
        raise UncacheableError("cannot cache a sparse tensor that is not coalesced. Call .coalesce() on it.")
    return indices(tensor), values(tensor)


@contextlib.contextmanager
def _using_typed_storage() -> Iterator[None]:
    # torch still pickles tensors through TypedStorage, but warns of any use of it through its public names.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")
        yield


def untyped(storage: torch.TypedStorage | torch.UntypedStorage) -> torch.UntypedStorage:
    with _using_typed_storage():
        plain: torch.UntypedStorage = storage.untyped()  # type: ignore[no-untyped-call]
        return plain


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    with _using_typed_storage():
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype)
