"""Many caches in one process, and datasets that are far longer or larger than what is read of them."""

import os
import sys
import tracemalloc

import pytest
import torch
from support import Images, Made, TorchLoader, cache_warnings, filled, isolated, limit_files
from torch.utils.data import ConcatDataset

from worker_cache import CachedDataset, DataLoader
from worker_cache._codec import layout
from worker_cache._system import limits
from worker_cache._system.files import File


class Shard:
    def __init__(self, number):
        self.number = number

    def __len__(self):
        return 2

    def __getitem__(self, index):
        with open(os.devnull):
            return torch.tensor(2 * self.number + index)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("backend", "is_temporary", "count"),
    [("mmap", True, 300), ("lmdb", False, 300), pytest.param("mmap", True, 1000, marks=pytest.mark.soak)],
)
def test_more_shards_than_the_limit_of_256_files_fill_and_train(backend, is_temporary, count, cache_dir):
    def run():
        limit_files(256)
        shards = [
            CachedDataset(Shard(each), None if is_temporary else cache_dir, backend=backend) for each in range(count)
        ]
        routes = []
        for loader in (DataLoader, DataLoader, TorchLoader):
            batches = loader(ConcatDataset(shards), 100, shuffle=True, num_workers=2)
            assert sorted(torch.cat(list(batches)).tolist()) == list(range(2 * count))
            routes += [batches.stats().route] if loader is DataLoader else []
        return routes, {(stats.hits, stats.misses, stats.complete) for stats in map(CachedDataset.stats, shards)}

    assert isolated(run, timeout=380) == (["workers", "gather"], {(4, 2, True)})


@pytest.mark.parametrize("is_temporary", [False, True])
def test_a_closed_wrapper_holds_no_descriptor(is_temporary, backend, cache_dir):
    def run():
        kept = [filled(Images(2))]
        before = limits.open_files()
        for length in range(20, 24):
            with (
                cache_warnings(),
                CachedDataset(Images(length), None if is_temporary else cache_dir, backend=backend) as data,
            ):
                list(DataLoader(data, 20)), list(DataLoader(data, 20))
                kept.append(data)
        return limits.open_files() - before

    assert isolated(run) == 0


def test_other_code_beside_an_open_dataset_is_still_explained(cache_dir, monkeypatch):
    first = CachedDataset(Shard(0), cache_dir)
    monkeypatch.setattr(Shard, "__getitem__", lambda self, index: index)
    with cache_warnings() as warned:
        assert CachedDataset(Shard(0), cache_dir).path != first.path
    assert "Starting a new cache" in str(warned)


@pytest.mark.parametrize("length", [10**7, 10**9, sys.maxsize])
def test_time_and_memory_follow_the_entries(length, cache_dir, monkeypatch):
    last = min(length, 2**32) - 1
    with CachedDataset(Made(int, length), cache_dir) as dataset:
        dataset[0], dataset[last]
    sizes, real = [], File.read
    monkeypatch.setattr(
        File, "read", lambda file, offset, size: sizes.append(len(data := real(file, offset, size))) or data
    )
    tracemalloc.start()
    with CachedDataset(Made(int, length), cache_dir) as dataset:
        assert dataset[last] == last and (dataset.stats().entries, dataset.stats().complete) == (2, False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 9e6 and sum(sizes) < 2e6


def volume(index):
    return {"voxels": torch.full((8, 1000, 1000), index, dtype=torch.uint8), "name": f"scan {index}"}


def test_gathering_a_large_sample_takes_at_most_two_copies(backend):
    loader = DataLoader(filled(Made(volume, 2), backend=backend))
    batches = iter(loader)
    tracemalloc.start()
    batch = next(batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert loader.stats().route == "gather" and batch["name"] == ["scan 0"] and peak < 2.5 * 8e6


def test_the_layout_of_a_sample_with_many_fields_is_read_once(monkeypatch):
    dataset = filled(Made(lambda index: {f"f{field}": torch.tensor([index]) for field in range(5000)}, 2))
    monkeypatch.setattr(layout, "unpack", None)
    assert [int(dataset[index]["f4999"]) for index in range(2)] == [0, 1] and dataset.stats().hits == 2
