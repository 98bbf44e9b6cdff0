import collections
import dataclasses
import enum
import io
import os
import pathlib
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from PIL import Image
from strategies import Point, arrays, examples, file_names, rearranged, tensors
from support import Frame, Made, Tagged, assert_same, cache_warnings

from worker_cache import CachedDataset, CacheError
from worker_cache._codec.compare import difference
from worker_cache._codec.deserialize import deserialize
from worker_cache._codec.serialize import serialize


@dataclasses.dataclass(frozen=True)
class Box:
    corner: object
    label: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Colour(enum.Enum):
    RED = "red"
    BLUE = (0, 0, 1)


class Rights(enum.IntFlag):
    READ = 1
    WRITE = 2


def round_trip(sample, **options):
    layout, chunks = serialize(sample, **options)
    return deserialize(layout, memoryview(bytearray().join(chunks)), **options)


TORCH_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
PLAIN_DTYPES = [dtype for dtype in TORCH_DTYPES if not str(dtype).startswith("torch.q")]
hashables = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.text(),
    file_names,
    st.binary(),
    st.floats(allow_nan=False),
    file_names.map(pathlib.Path),
    st.sampled_from([Colour.RED, Colour.BLUE, Rights.READ | Rights.WRITE, torch.float16, range(1, 9, 2)]),
)
keys = hashables | st.tuples(hashables, hashables)
leaves = st.one_of(
    hashables,
    st.floats(),
    st.complex_numbers(),
    st.binary().map(bytearray),
    st.sets(keys, max_size=3),
    st.lists(st.integers(-(2**64), 2**64), min_size=32, max_size=34),
    st.lists(st.floats(), min_size=32, max_size=34),
    npst.scalar_dtypes().flatmap(npst.from_dtype),
    rearranged(arrays),
    rearranged(tensors()),
)
samples = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(keys, inner, max_size=4),
        st.dictionaries(st.text(), inner, max_size=3).map(collections.OrderedDict),
        st.builds(Point, inner, inner),
        st.builds(Box, inner, inner),
        st.builds(Slotted, inner),
    ),
    max_leaves=8,
)


@examples(500)
@given(samples)
def test_any_sample_comes_back_exactly(sample):
    copy = round_trip(sample)
    assert_same(copy, sample)
    assert difference(copy, round_trip(sample)) is None


@pytest.mark.parametrize("dtype", PLAIN_DTYPES, ids=str)
def test_every_torch_dtype(dtype):
    raw = (torch.arange(96) % 2).to(torch.uint8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        copy = round_trip(raw.view(dtype))
    assert copy.dtype == dtype and torch.equal(copy.view(torch.uint8), raw)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8, torch.qint32], ids=str)
def test_quantized_tensors(dtype):
    tensor = torch.quantize_per_tensor(torch.linspace(0, 1, 9), 0.1, 2, dtype)
    copy = round_trip(tensor)
    assert copy.dtype == dtype and torch.equal(copy, tensor)


@pytest.mark.parametrize(
    "sample",
    [
        torch.ones(3, requires_grad=True),
        torch.tensor([1 + 2j]).conj(),
        torch.arange(3).expand(4, 3),
        np.broadcast_to(np.arange(3), (4, 3)),
        np.array([1.5], np.longdouble),
        [np.str_("a"), np.bytes_(b""), np.str_(""), np.datetime64("2020-01-01"), np.bool_(True)],
        [True, 1, 1.0, (1,), [1], slice(1, None), torch.Size([2, 3]), frozenset({1}), pathlib.PureWindowsPath("c:/a")],
        [True] * 40,
    ],
)
def test_awkward_values(sample):
    assert_same(round_trip(sample), sample)


@pytest.mark.parametrize("mode", ["1", "L", "P", "PA", "RGB", "RGBA", "CMYK", "I", "I;16", "F"])
def test_images_keep_mode_palette_and_info(mode):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (5, 7, 3), np.uint8))
    picture = picture.quantize(9).convert(mode) if "P" in mode else picture.convert("L").convert(mode)
    picture.info["transparency"] = 3
    copy = round_trip(picture)
    assert copy == picture and copy.getpalette() == picture.getpalette() and copy.info == picture.info


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "GIF"])
def test_a_lazily_opened_image(kind):
    file = io.BytesIO()
    Image.linear_gradient("L").convert("RGB" if kind == "JPEG" else "P").save(file, kind, dpi=(72, 72))
    copy = round_trip(Image.open(file))
    assert copy.format == kind and copy.convert("RGB").tobytes() == Image.open(file).convert("RGB").tobytes()


def test_reads_are_private_and_small(backend):
    shared = torch.zeros(100_000)
    dataset = CachedDataset(Made(lambda i: (shared, shared[:2].long(), np.zeros(2))), backend=backend)
    for _ in range(3):
        big, small, array = sample = dataset[0]
        assert not big.any() and not small.any() and not array.any()
        for field in sample:
            field += 1
        torch.save(sample, io.BytesIO())
        torch.save(small, saved := io.BytesIO())
        assert saved.tell() < 5000
    assert not shared.any()
    shared.resize_(200_000)  # encoding has not pinned it


def test_pickle_keeps_back_references_and_subclasses():
    clip = [Frame(torch.arange(5000.0)), Frame(np.ones(3))]
    for frame in clip:
        frame.clip = clip
    tagged = torch.ones(2).as_subclass(Tagged)
    tagged.spacing = 0.5
    sparse = torch.eye(3).to_sparse()
    copy, tagged_copy, sparse_copy = round_trip((clip, tagged, sparse), allow_pickle=True)
    assert copy[0].clip is copy is copy[1].clip
    assert_same(copy[0].pixels, clip[0].pixels)
    assert type(tagged_copy) is Tagged and tagged_copy.spacing == 0.5
    assert torch.equal(sparse_copy.to_dense(), torch.eye(3))
    assert difference((copy, tagged_copy, sparse_copy), (clip, tagged, sparse)) is None
    copy[0].pixels[7] = 0
    assert difference(copy, clip) is not None


def _cycle():
    loop = []
    loop.append(loop)
    return loop


def _local():
    @dataclasses.dataclass
    class Local:
        pass

    return Local()


@pytest.mark.parametrize(
    ("value", "allow_pickle", "words"),
    [
        (threading.Lock(), False, r'\["meta"\]\[1\] \(a _thread.lock\).*transform='),
        (threading.Lock(), True, "pickle failed"),
        (Frame(1), False, "allow_pickle=True"),
        (np.array([None]), False, "dtype object"),
        (np.ma.array([1]), False, "MaskedArray"),
        (np.str_("a\0"), False, "str_"),
        (collections.defaultdict(list), False, "defaultdict"),
        (torch.ones(1, requires_grad=True) * 2, True, "detach"),
        # The meta device takes the path of CUDA, and needs no GPU.
        (torch.ones(1, device="meta"), False, "on meta.*training loop"),
        (Frame(torch.ones(1, device="meta")), True, "on meta.*training loop"),
        (_cycle(), False, "cycle"),
        (_local(), False, "top level"),
    ],
)
def test_refusals_name_the_field_and_the_cure(value, allow_pickle, words):
    with pytest.raises(CacheError, match=words):
        serialize({"meta": [0, value]}, allow_pickle=allow_pickle)


def test_an_uncacheable_sample_is_served_with_one_warning_and_stops_warm():
    dataset = CachedDataset(Made(lambda i: {"reader": threading.Lock() if i % 2 else None, "i": i}))
    with cache_warnings() as found:
        assert [dataset[i]["i"] for i in range(8)] == list(range(8))
    assert len(found) == 1 and 'sample 1: cannot cache the field ["reader"]' in str(found[0])
    assert dataset.stats().entries == 4
    with pytest.raises(CacheError, match=r'sample \d: cannot cache the field \["reader"\]'):
        dataset.warm(1, progress=False)


class Bomb:
    def __reduce__(self):
        return explode, ()


def explode():
    os.environ["BOMB"] = "exploded"
    return "exploded"


def test_without_allow_pickle_a_cache_runs_nothing(cache_dir, backend):
    options = {"fingerprint": "v1", "spot_check": False, "backend": backend}
    assert CachedDataset(Made(lambda i: Bomb()), cache_dir, allow_pickle=True, **options)[0] == "exploded"
    del os.environ["BOMB"]
    assert CachedDataset(Made(lambda i: i), cache_dir, **options)[0] == 0
    assert "BOMB" not in os.environ


def test_a_layout_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "suppport.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    layout, chunks = serialize(Point(1, 2))
    with pytest.raises(CacheError, match="not imported"):
        deserialize(layout.replace(b"\xaastrategies", b"\xa8suppport"), memoryview(bytearray().join(chunks)))
    assert "suppport" not in sys.modules


@pytest.mark.parametrize(
    ("other", "same"),
    [
        (lambda x: x * (1 + 1e-6), True),
        (lambda x: x * 1.001, False),
        (lambda x: x.double(), False),
        (lambda x: x[1:], False),
        (lambda x: x.index_fill(0, torch.tensor([5]), 0), False),
    ],
)
def test_comparison_allows_rounding_only(other, same):
    values = torch.cat([torch.linspace(1, 2, 50), torch.tensor([float("nan"), -3e38])])
    assert difference({"x": values}, {"x": other(values)}) == (None if same else "['x']")
