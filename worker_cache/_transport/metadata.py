"""Under torch's own loader: sends the metadata of a batch of MONAI's MetaTensors by value.

Collation turns each of about 40 header fields into a tiny tensor. Each would get a segment of shared memory and a
descriptor of its own, which takes three times as long as all the other work on the batch.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import torch

from worker_cache._codec import arrays, pickling
from worker_cache._codec.libraries import tensor_subclasses
from worker_cache._codec.libraries.monai import META_TENSOR
from worker_cache._torch import loaders

#: A header field has at most this many elements, as a 4 x 4 affine does.
_LARGEST_FIELD = 16


def send_by_value(reducers: dict[type, Callable[..., Any]]) -> bool:
    """`reducers` are those with which this worker's queue pickles. False if it has not imported MONAI."""
    classes = list(filter(META_TENSOR.fits, reducers))
    reducers.update(dict.fromkeys(classes, _reduce))
    return bool(classes)


def keeping_fields_private(shared_rule: loaders.Rule) -> loaders.Rule:
    """A rule for `default_collate` that stacks only larger tensors into shared memory."""

    def stack(batch: Any, **options: Any) -> Any:
        is_a_field = arrays.is_plain(batch[0]) and batch[0].numel() <= _LARGEST_FIELD
        return torch.stack(batch) if is_a_field else shared_rule(batch, **options)

    return stack


def _reduce(value: torch.Tensor) -> tuple[Any, ...]:
    voxels, attributes = tensor_subclasses.fields(value)
    stream, buffers = pickling.dumps(attributes)
    return _rebuild, (type(value), voxels, bytes(stream), list(map(bytearray, buffers)))


def _rebuild(cls: type, voxels: torch.Tensor, stream: bytes, buffers: list[bytearray]) -> torch.Tensor:
    return tensor_subclasses.build(cls, (voxels, pickle.loads(stream, buffers=buffers)))
