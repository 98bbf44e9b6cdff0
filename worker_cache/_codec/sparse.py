"""Sparse tensors as dense ones."""

from __future__ import annotations

from typing import Any

import torch

from worker_cache._torch import tensors

_BY_ROW, _BY_COLUMN = ("sparse_csr", "sparse_bsr"), ("sparse_csc", "sparse_bsc")


def is_sparse(value: object) -> bool:
    return type(value) is torch.Tensor and str(value.layout).startswith("torch.sparse_") and not vars(value)


def sparse_fields(tensor: torch.Tensor) -> tuple[Any, ...]:
    layout, plain = str(tensor.layout).removeprefix("torch."), tensor.detach()
    if layout in _BY_ROW:
        parts: tuple[Any, ...] = (plain.crow_indices(), plain.col_indices(), plain.values())
    elif layout in _BY_COLUMN:
        parts = (plain.ccol_indices(), plain.row_indices(), plain.values())
    else:
        parts = (*tensors.sparse_entries(plain), plain.is_coalesced())
    return layout, tuple(tensor.shape), tensor.requires_grad, *parts


def build_sparse(fields: tuple[Any, ...]) -> torch.Tensor:
    """The indices are checked, because torch follows them without a look."""
    layout, shape, requires_grad, *parts = fields
    options = {"size": shape, "requires_grad": requires_grad, "check_invariants": True, "device": "cpu"}
    if layout in (*_BY_ROW, *_BY_COLUMN):
        return torch.sparse_compressed_tensor(*parts, layout=getattr(torch, layout), **options)
    indices, values, is_coalesced = parts
    return torch.sparse_coo_tensor(indices, values, is_coalesced=is_coalesced, **options)
