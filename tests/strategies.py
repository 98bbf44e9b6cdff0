"""Hypothesis strategies for the values in a sample."""

import collections
import os

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

Point = collections.namedtuple("Point", "x y")
COMMON = [torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.complex64]
shapes = npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)


def examples(in_soak):
    """`make soak` tries that many examples, and `make test` a quarter of them."""
    return settings(max_examples=in_soak * settings.default.max_examples // 100)


@st.composite
def rearranged(draw, values):
    value = draw(values)
    order = draw(st.permutations(range(value.ndim)))
    value = value.permute(tuple(order)) if isinstance(value, torch.Tensor) else value.transpose(order)
    if value.ndim and draw(st.booleans()):
        value = value[..., :: draw(st.sampled_from([2] if isinstance(value, torch.Tensor) else [2, -1]))]
    return value


@st.composite
def tensors(draw):
    tensor = torch.zeros(draw(shapes), dtype=draw(st.sampled_from(COMMON)))
    if size := tensor.numel() * tensor.element_size():
        tensor.view(-1).view(torch.uint8)[:] = torch.tensor(list(draw(st.binary(min_size=size, max_size=size))))
    return tensor


dtypes = st.one_of(
    npst.scalar_dtypes(),
    npst.byte_string_dtypes(),
    npst.unicode_string_dtypes(),
    npst.array_dtypes(allow_subarrays=True),
    st.sampled_from([np.dtype("q"), np.dtype("V3"), np.dtype("u1,f8", align=True)]),
)
arrays = dtypes.flatmap(
    lambda dtype: npst.arrays(dtype, shapes, elements=st.binary(min_size=3, max_size=3) if dtype == "V3" else None)
)
file_names = st.binary(min_size=1, max_size=8).map(os.fsdecode)
