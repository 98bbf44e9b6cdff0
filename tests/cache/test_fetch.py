"""Records are checksummed once and then served where they lie, and whatever happens to them is still noticed."""

import itertools
import os
import threading
import time

import numpy as np
import pytest
import torch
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
    isolated,
)
from torch.utils.data import ConcatDataset, default_collate

from worker_cache import CachedDataset, CacheError, DataLoader
from worker_cache._codec.serialize import serialize
from worker_cache._records import fetch, mapped_files
from worker_cache._records.disk import record
from worker_cache._system import files, limits


def settled(*args, **options):
    dataset = filled(*args, **options)
    time.sleep(0.05)  # until the file's time stamp can show another write
    return dataset


def test_every_flipped_bit_and_wrong_key_is_noticed():
    options = {"seed": 5, "stamp": 0, "writer": 0, "label": b"", "method": None}
    raw = record.pack(3, *serialize((1, "a")), **options)[0]
    assert record.parse(memoryview(raw), 3, 5).layout == serialize((0, ""))[0]
    wrong = [(raw, 2, 5), (raw, 3, 6), (raw[16:], 3, 5), (raw[:-16], 3, 5), (b"", 3, 5)]
    for bit in range(8 * len(raw)):
        wrong.append((bytearray(raw), 3, 5))
        wrong[-1][0][bit // 8] ^= 1 << bit % 8
    for data, key, seed in wrong:
        with pytest.raises(CacheError):
            record.parse(memoryview(data), key, seed)


@pytest.mark.parametrize("shift", [-1000, -16, 16, 1000, 2**62, 2**63 - 200, 2**63])
@pytest.mark.parametrize("word", ["offset", "length"])
def test_a_wrong_extent_in_the_index_is_noticed(word, shift):
    cached = filled(Images(16))
    index = np.memmap(cached.path / "index", "<u8").reshape(-1, 2)
    column = ["offset", "length"].index(word)
    index[5, column] = (int(index[5, column]) + shift) % 2**64
    time.sleep(0.05)
    with cache_warnings():
        assert epoch(DataLoader(cached, 16)) == list(range(16))
    assert cached.stats().misses == 1


@pytest.mark.parametrize("odd", [(1.0, "a"), (True, "a"), [1, "a"]])
def test_one_record_of_another_layout_is_noticed(odd, backend):
    source = [(2, "b")] * 9 + [odd]
    assert_same(list(DataLoader(settled(source, backend=backend), 10)), list(TorchLoader(source, 10)))


def test_a_record_is_checksummed_again_only_after_a_write_or_a_read_from_disk(checksummed, monkeypatch):
    cached = filled(Images(40))

    def checks_in_an_epoch():
        time.sleep(0.05)
        checksummed.take()
        epoch(DataLoader(cached, batch_size=8))
        return len(set(checksummed.take()))

    assert [checks_in_an_epoch(), checks_in_an_epoch()] == [40, 0]
    for _ in range(2):
        flip(cached.path / "data", 3)
    assert [checks_in_an_epoch(), checks_in_an_epoch()] == [40, 0]
    monkeypatch.setattr(limits, "blocks_read", itertools.count().__next__)
    assert checks_in_an_epoch() == 40


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_run_checksums_each_record_once_whichever_executor_reads_it(backend, compression, shards, checksummed):
    parts = [settled(Images(24 + 8 * each), backend=backend, compression=compression) for each in range(shards)]
    dataset = ConcatDataset(parts) if shards > 1 else parts[0]
    checksummed.take()
    for options in ({"collate_fn": lambda samples: default_collate(samples)}, {}):
        for workers in (2, 0):
            epoch(DataLoader(dataset, 8, shuffle=True, num_workers=workers, **options))
    assert len(checksummed.take()) == len(dataset)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "collate_fn": identity}])
def test_pages_that_come_from_the_disk_in_mid_batch_are_checked_again(options, monkeypatch):
    cached = settled(Images(16))
    want = list(TorchLoader(Images(16), 16, **options))
    # The disk gives other bytes than it was given, with no write to the file, and only once the batch is being made.
    monkeypatch.setattr(files, "revision", lambda stat: 1)
    monkeypatch.setattr(fetch.Records, "read_ahead", lambda *_: None)
    list(DataLoader(cached, 16))
    damage_sample(cached.path, 5)
    monkeypatch.setattr(limits, "blocks_read", itertools.count().__next__)
    with cache_warnings():
        assert_same(list(DataLoader(cached, 16, **options)), want)


def test_small_lmdb_records_that_a_writer_has_moved_are_not_served_from_their_old_place(monkeypatch):
    cached = CachedDataset(Images(200), backend="lmdb")
    cached.warm(0, indices=range(0, 200, 2), progress=False)
    # The writes go unseen, as they do for a moment among many shards.
    monkeypatch.setattr(files, "revision", lambda stat: 1)
    loader = DataLoader(cached, 20, sampler=range(0, 200, 2))
    epoch(loader)
    cached.warm(0, progress=False)
    assert epoch(loader) == list(range(0, 200, 2)) and cached.stats().misses == 0


def test_a_worker_does_not_keep_a_huge_file_mapped(monkeypatch):
    cached = settled(Images(64))
    monkeypatch.setattr(mapped_files, "_SMALL_MAPPINGS", 0)
    monkeypatch.setattr(mapped_files, "_RECORDS_FOR_EACH_MAPPING", 20)
    maps, real = [], fetch.map_data
    monkeypatch.setattr(fetch, "map_data", lambda *given: maps.append(1) or real(*given))
    loader = DataLoader(cached, 8, num_workers=1, collate_fn=lambda samples: len(maps))
    assert list(loader) == [1, 1, 2, 2, 2, 3, 3, 3]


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


class Scaled(Made):
    def __init__(self, length):
        super().__init__(float, length)
        self.scale = 1

    def __getitem__(self, index):
        return torch.tensor(self.scale * (self.make(index) + 1))


def test_a_thread_that_still_reads_the_cache_lends_nothing_to_a_dataset_that_has_changed(monkeypatch):
    dataset = filled(Scaled(64))
    time.sleep(0.1)  # a file that has just been written to is not mapped
    batches = iter(DataLoader(dataset, 16, num_workers=1, prefetch_factor=1))
    next(batches)
    real = mapped_files.MappedFiles.unchanged

    def with_a_batch_right_after(*arguments):
        monkeypatch.setattr(mapped_files.MappedFiles, "unchanged", real)
        unchanged = real(*arguments)
        next(batches)
        return unchanged

    dataset.scale = -1
    monkeypatch.setattr(mapped_files.MappedFiles, "unchanged", with_a_batch_right_after)
    with cache_warnings():
        assert torch.stack(dataset.__getitems__(range(16))).tolist() == [-1 - index for index in range(16)]


@pytest.mark.parametrize(("name", "value"), [("scale", -1), ("transform", torch.neg)])
def test_with_no_workers_a_change_to_a_member_shows_in_the_next_batch(name, value):
    members = [filled(Scaled(length)) for length in (16, 24)]
    loader = DataLoader(ConcatDataset(members), 8)
    list(loader)
    batches = iter(loader)
    assert next(batches).min() > 0
    for member in members:
        setattr(member, name, value)
    with cache_warnings():
        assert torch.cat(list(batches)).max() < 0


def test_a_worker_that_is_forked_while_a_thread_reads_ahead_does_not_hang(monkeypatch):
    first, second = (filled(Images(length), transform=identity) for length in (32, 48))
    time.sleep(0.1)
    parent, is_inside, may_leave, real = os.getpid(), threading.Event(), threading.Event(), fetch.CheckedRecords

    def slow_in_the_parent(*arguments):
        if os.getpid() == parent:
            is_inside.set()
            may_leave.wait(60)
        return real(*arguments)

    monkeypatch.setattr(fetch, "CheckedRecords", slow_in_the_parent)
    monkeypatch.setattr(limits, "blocks_read", itertools.count().__next__)
    batches = iter(DataLoader(first, 16, num_workers=1))
    try:
        assert is_inside.wait(10)
        assert epoch(DataLoader(second, 16, num_workers=1, timeout=10)) == list(range(48))
    finally:
        may_leave.set()
    assert epoch(batches) == list(range(32))


@pytest.mark.parametrize("options", [{}, {"collate_fn": list}])
def test_a_write_between_the_check_and_the_copy_spoils_no_batch(backend, options, monkeypatch):
    cached = settled(Images(16, side=64), backend=backend)
    want = list(TorchLoader(Images(16, side=64), 16, **options))
    real = fetch.Records.fetch

    def with_damage_right_after(*arguments):
        monkeypatch.setattr(fetch.Records, "fetch", real)
        found = real(*arguments)
        damage_sample(cached.path, 5, side=64)
        return found

    monkeypatch.setattr(fetch.Records, "fetch", with_damage_right_after)
    with cache_warnings() as warned:
        assert_same(list(DataLoader(cached, 16, **options)), want)
    assert ["checksum" in str(each) for each in warned] == [True]


def test_a_file_that_is_cut_while_a_batch_is_collated_is_not_touched_again():
    def run():
        cached = settled(Images(16, side=64))
        cuts = [cached.path / "data"]

        def cutting(samples):
            while cuts:
                os.truncate(cuts.pop(), 100)
            return default_collate(samples)

        with cache_warnings():
            return epoch(DataLoader(cached, 16, collate_fn=cutting), 64)

    assert isolated(run) == list(range(16))


@pytest.mark.timeout(10)
def test_a_shorter_file_in_the_place_of_the_open_one_is_not_taken_for_a_cut(monkeypatch):
    cached = settled(Images(16))
    data, real = cached.path / "data", fetch.Records.fetch

    def with_the_file_replaced(*arguments):
        monkeypatch.setattr(fetch.Records, "fetch", real)
        data.unlink()
        data.touch()
        time.sleep(0.05)
        return real(*arguments)

    monkeypatch.setattr(fetch.Records, "fetch", with_the_file_replaced)
    assert epoch(DataLoader(cached, 16)) == list(range(16))
