"""Reading many small records at once gives what reading each would, and notices what that would."""

import collections
import itertools
import os
import time

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from strategies import Point, arrays, file_names, rearranged, tensors
from support import (
    Images,
    Made,
    TorchLoader,
    assert_same,
    cache_warnings,
    damage_sample,
    epoch,
    filled,
    flip,
    identity,
    image,
)

from worker_cache import CacheError, DataLoader
from worker_cache._batching.view import view_of
from worker_cache._codec import columns, rows
from worker_cache._codec.serialize import serialize
from worker_cache._records.disk import record
from worker_cache._records.stores import mmap_store
from worker_cache._records.stores.protocol import Block
from worker_cache._system import limits, processes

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


@settings(max_examples=300)
@given(samples)
def test_samples_split_from_columns_are_exact(sample):
    layout, chunks = serialize(sample)
    split = rows.splitter(layout)
    assume(split is not None)
    assert_same(list(split(columns.SeparateBodies([memoryview(b"".join(chunks))] * 3))), [sample] * 3)


def block_of(samples, keys):
    options = {"seed": 5, "stamp": 0, "writer": 0, "label": b"", "method": None}
    return Block.joined(
        [record.pack(key, *serialize(each), **options)[0] for key, each in zip(keys, samples, strict=True)]
    )


def test_every_flipped_bit_wrong_key_and_wrong_extent_is_noticed():
    keys = np.array([3, 1, 2])
    block = block_of([(1, "a"), (2, "longer"), (3, "")], keys.tolist())
    assert record.parse_alike(block, keys, 5).layout == serialize((0, ""))[0]
    wrong = [(block, np.array([3, 2, 1]), 5), (block, keys, 6)]
    for bit in range(8 * len(block.data)):
        data = block.data.copy()
        data[bit // 8] ^= 1 << bit % 8
        wrong.append((block._replace(data=data), keys, 5))
    for step in (-(2**63), -1000, -16, 16, 1000, 2**62, 2**63 - 200):
        shift = np.array([0, step, 0])
        wrong.append((block._replace(starts=block.starts + shift), keys, 5))
        wrong.append((block._replace(lengths=block.lengths + shift), keys, 5))
    for arguments in wrong:
        with pytest.raises(CacheError):
            record.parse_alike(*arguments)


@pytest.mark.parametrize("odd", [(1.0, "a"), (1, b"a"), (1, "a", None), [1, "a"]])
def test_one_record_of_another_layout_is_noticed(odd):
    assert record.parse_alike(block_of([(1, "a"), odd], [0, 1]), np.array([0, 1]), 5) is None


def varied(index):
    return {
        "x": image(index).permute(1, 2, 0),
        "y": (index, torch.tensor(index / 2), "é" * index, np.arange(3) + index),
    }


@pytest.mark.parametrize("mapped", [True, False])
def test_a_batch_is_read_together_and_counted(backend, monkeypatch, mapped):
    monkeypatch.setattr(mmap_store, "_MAPPED_FILE", 1 << 30 if mapped else 0)
    cached, keys = filled(Made(varied, 40), backend=backend), list(range(39, 0, -2))
    monkeypatch.setattr(processes, "is_helper", lambda: True)
    view_of(cached).read(keys, together=True)  # this shows that the records are small
    monkeypatch.setattr("worker_cache._cache.cache.deserialize", None)
    for _ in range(2):
        found = view_of(cached).read(keys, together=True)
        assert_same(found, list(map(varied, keys)))
        found[0]["x"].zero_()
        assert_same(found[1], varied(keys[1]))
    assert cached.stats().hits == 60


@pytest.fixture
def checksummed(monkeypatch):
    """The keys of the records that are checksummed as a block."""
    keys, real = [], record.parse_alike
    monkeypatch.setattr(record, "parse_alike", lambda *given: keys.extend(given[1].tolist()) or real(*given))
    return keys


def test_a_record_is_checksummed_again_only_after_a_write_or_a_read_from_disk(checksummed, monkeypatch):
    cached, blocks = filled(Images(40)), itertools.repeat(0)
    monkeypatch.setattr(limits, "blocks_read", lambda: next(blocks))

    def checks_in_an_epoch():
        time.sleep(0.05)  # until the file's time stamp can show another write
        checksummed.clear()
        epoch(DataLoader(cached, batch_size=8))
        return len(set(checksummed))

    assert [checks_in_an_epoch(), checks_in_an_epoch()] == [40, 0]
    for _ in range(2):
        flip(cached.path / "data", 3)
    assert [checks_in_an_epoch(), checks_in_an_epoch()] == [40, 0]
    blocks = itertools.count()
    assert checks_in_an_epoch() == 40


def test_records_that_cannot_be_read_as_a_block_are_tried_less_and_less_often(checksummed):
    cached = filled(Made(lambda i: torch.zeros(999), 400), compression="lz4")
    assert len(list(DataLoader(cached, batch_size=2, num_workers=2))) == 200
    assert cached.stats().hits == 400 and 2 <= len(checksummed) <= 24


def edits_in_place(sample):
    return sample[0].add_(1).flip(1), sample[1]


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_transformed_batches_equal_torchs(backend, compression):
    cached = filled(
        Made(lambda i: (torch.full((99, 2), i), i), 70),
        backend=backend,
        compression=compression,
        transform=edits_in_place,
    )
    assert_same(*(list(loader(cached, batch_size=32, num_workers=1)) for loader in (DataLoader, TorchLoader)))


@pytest.mark.parametrize("transform", [None, identity])
def test_damage_and_changed_files_are_decoded_again(backend, tally, tmp_path, transform):
    paths = [tmp_path / f"{index}.raw" for index in range(64)]
    for path in paths:
        path.touch()
    cached = filled(
        Images(64, tally), backend=backend, spot_check=False, transform=transform, source_files=paths.__getitem__
    )
    tally.take()
    loader = DataLoader(cached, batch_size=32, num_workers=1)
    damage_sample(cached.path, 21)
    with cache_warnings() as found:
        assert epoch(loader) == list(range(64)) and tally.take() == [21]
        os.utime(paths[50], (1, 1))
        assert epoch(loader) == list(range(64)) and tally.take() == [50]
    assert len(found) == 2
