"""Building many small samples a field at a time gives what building each would."""

import collections

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from strategies import Point, arrays, examples, file_names, rearranged, tensors
from support import assert_same

from worker_cache._codec import small_samples
from worker_cache._codec.columns import Bodies
from worker_cache._codec.serialize import serialize

leaves = st.one_of(
    st.booleans(),
    st.integers(-9, 9),
    st.floats(),
    st.binary(),
    file_names,
    st.sampled_from([np.float16(1.5), np.longlong(3), np.bool_(True), np.str_("a")]),
    rearranged(arrays),
    rearranged(tensors()),
)
samples = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.text() | st.integers(), inner, max_size=3),
        st.dictionaries(st.text(), inner, max_size=2).map(collections.OrderedDict),
        st.builds(Point, inner, inner),
    ),
    max_leaves=3,
)


@examples(100)
@given(samples)
def test_samples_split_from_columns_are_exact(sample):
    layout, chunks = serialize(sample)
    split = small_samples.splitter(layout)
    assume(split is not None)
    assert_same(list(split(Bodies.of([memoryview(b"".join(chunks))] * 3))), [sample] * 3)
