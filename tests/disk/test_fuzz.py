"""Malformed input gets a CacheError from every reader, and nothing worse."""

import contextlib
import json
import struct

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from strategies import examples
from support import assert_same
from xxhash import xxh3_64_intdigest

from worker_cache import CacheError
from worker_cache._codec import layout
from worker_cache._codec.deserialize import deserialize
from worker_cache._codec.serialize import serialize
from worker_cache._records.disk import manifest, record
from worker_cache._records.keys import named_key
from worker_cache._records.stores.mmap_store import MmapStore

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

SAMPLE = {"a": torch.ones(2, 3).T, 1: [np.zeros(300), "text", 2**80, Image.new("P", (2, 2)), np.int8(1), [0.5] * 40]}
edits = st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=4)
scalars = st.one_of(
    st.integers(-2, 30),
    st.sampled_from([2**31, 2**62, None, True, "uint8", "qint8", "O", "<f4", "V0", "q", "PosixPath", b"\x91\x00", 0.5]),
)
trees = st.recursive(
    scalars,
    lambda inner: (
        st.builds(lambda kind, rest: [kind, *rest], st.integers(0, 30), st.lists(inner, max_size=4))
        | st.lists(inner, max_size=3)
    ),
)


def edited(data, changes):
    data = bytearray(data)
    for place, value in changes:
        data[place % len(data)] = value
    return data


def read(raw):
    found = record.parse(memoryview(raw), 7, 0)
    layout.describe(found.layout)
    return deserialize(found.layout, found.body())


def packed(method=None):
    return record.pack(7, *serialize(SAMPLE), seed=0, stamp=0, writer=0, label=b"", method=method)[0]


@given(edits)
def test_any_edit_of_a_record_is_noticed(changes):
    if (raw := edited(packed(), changes)) != packed():
        with pytest.raises(CacheError):
            read(raw)


@examples(1000)
@given(edits, st.sampled_from([None, "lz4", "zstd"]))
def test_an_edited_record_with_a_good_checksum(changes, method):
    raw = edited(packed(method), [(-1 - place % 330, value) for place, value in changes])
    raw[-8:] = struct.pack("<Q", xxh3_64_intdigest(bytes(raw[:-8])))
    # Any error but CacheError fails the test. An edit to the stamp, the writer or the padding must change nothing.
    with contextlib.suppress(CacheError):
        found, original = (record.parse(memoryview(each), 7, 0) for each in (raw, packed(method)))
        body, sample = bytes(found.body()), read(raw)
        assert len(body) == found.size or not found.method
        if (found.layout, body) == (original.layout, bytes(original.body())):
            assert_same(sample, read(packed()))


@examples(1000)
@given(trees, st.binary(max_size=64))
def test_any_layout(tree, body):
    with contextlib.suppress(CacheError):
        assert isinstance(layout.describe(msgpack.packb(tree)), str)
    with contextlib.suppress(CacheError):
        deserialize(msgpack.packb(tree), memoryview(bytearray(body)))


@pytest.mark.parametrize(
    ("packed_layout", "words"),
    [
        (b"\x92\x0b\x91" * 200 + b"\x91\x00", "deeper than the limit"),
        (b"\x91" * 100_000, "malformed"),
        (b"\xdd\xff\xff\xff\xff", "malformed"),
        (bytes(layout.MAX_LAYOUT + 1), "larger than the limit"),
        (msgpack.packb([19, "uint8", [2**40, 2**20], None, False]), "shorter than its layout"),
        (msgpack.packb([19, "uint8", [4], [2**30], False]), "strides"),
        (msgpack.packb([17, "O", [1], None]), "objects"),
    ],
    ids=range(7),
)
def test_limits(packed_layout, words):
    with pytest.raises(CacheError, match=words):
        deserialize(packed_layout, memoryview(bytearray(64)))


@given(st.binary(min_size=1, max_size=200), st.integers(1, 80))
def test_any_index(tmp_path_factory, pattern, repeats):
    folder = tmp_path_factory.mktemp("index")
    for name, content in (("index", pattern * repeats), ("keys", pattern * repeats), ("data", bytes(1000))):
        (folder / name).write_bytes(content)
    store = MmapStore(folder, None)
    keys = [0, 5, named_key(b""), *store.dense_keys().tolist(), *store.named_keys().tolist(), *store.broken_keys()]
    for key, raw in zip(keys, store.read(keys), strict=True):
        if raw is not None:
            with pytest.raises(CacheError):
                record.parse(raw, key, 0)


@examples(300)
@given(edits)
def test_an_edited_manifest(tmp_path_factory, changes):
    folder = tmp_path_factory.getbasetemp()
    written = manifest.Manifest.of("dataset", "Data", "mmap", 3, {"attribute a": "1"})
    manifest.write(folder, written)
    (folder / manifest.NAME).write_bytes(edited((folder / manifest.NAME).read_bytes(), changes))
    with contextlib.suppress(CacheError):
        assert manifest.read(folder) == written


@pytest.mark.parametrize(
    "text",
    ["", "[]", "[" * 100_000, " " * (manifest.MAX_SIZE + 1), json.dumps({"format": 1}), "1" * 9999],
    ids=range(6),
)
def test_a_malformed_manifest(tmp_path, text):
    (tmp_path / manifest.NAME).write_text(text)
    with pytest.raises(CacheError, match="manifest"):
        manifest.read(tmp_path)
