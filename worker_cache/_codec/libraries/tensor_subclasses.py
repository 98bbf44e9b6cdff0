"""A subclass of Tensor that adds only attributes, such as torchvision's tv_tensors."""

from __future__ import annotations

from typing import Any

import torch

from worker_cache._codec.libraries.adapter import Adapter
from worker_cache._torch import tensors


def fields(value: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
    with tensors.ignoring_subclasses():
        plain = torch.Tensor.as_subclass(value.detach(), torch.Tensor)
        return plain.requires_grad_(value.requires_grad), dict(vars(value))


def build(cls: Any, stored: tuple[torch.Tensor, dict[str, Any]]) -> torch.Tensor:
    plain, attributes = stored
    value: torch.Tensor = plain.detach().as_subclass(cls)
    vars(value).update(attributes)
    if plain.requires_grad:
        with tensors.ignoring_subclasses():
            value.requires_grad_()
    return value


TV_TENSOR = Adapter("torchvision", "TVTensor", fields, build)
