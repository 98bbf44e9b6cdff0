"""`loader.stats()`, and the routes that a ConcatDataset takes."""

import gc
import time
import weakref

import pytest
import torch
from support import (
    Images,
    Made,
    Stream,
    TorchLoader,
    assert_same,
    cache_warnings,
    damage_sample,
    filled,
    identity,
    seeded_epochs,
)
from torch.utils.data import ConcatDataset, Subset
from torchvision.transforms import v2

from worker_cache import CachedDataset, CachedIterableDataset, DataLoader
from worker_cache._records.stores import lmdb_store, mmap_store

CROP = v2.RandomCrop(8, padding=2)


@pytest.mark.parametrize(
    ("make", "options", "route", "reason", "cure"),
    [
        (lambda: filled(Images()), {}, "gather", "", "fastest route"),
        (lambda: filled(Images(), transform=CROP, fuse=True), {"num_workers": 0}, "fused", "", "num_workers"),
        (lambda: filled(Images()), {"collate_fn": identity}, "workers", "collate_fn=identity", "Leave out collate_fn"),
        (lambda: filled(Images()), {"batch_size": None}, "workers", "batch_size is None", "batch_size"),
        (lambda: filled(Images(), transform=identity), {"num_workers": 0}, "inline", "transform= runs identity", "GPU"),
        (lambda: filled(Images(), transform=CROP), {}, "workers", "RandomCrop", "fuse=True"),
        (
            lambda: filled(Images(), transform=v2.Compose([CROP, v2.ElasticTransform(sigma=1)]), fuse=True),
            {},
            "workers",
            "runs ElasticTransform",
            "GPU",
        ),
        (lambda: CachedDataset(Images()), {}, "workers", "not every sample is in the cache", "next epoch"),
        (
            lambda: filled(Made(lambda index: range(index, index + 2))),
            {"num_workers": 0},
            "inline",
            "sample by sample",
            "Store",
        ),
        (Images, {}, "workers", "not a CachedDataset", "Wrap it"),
        (lambda: CachedIterableDataset(Stream()), {}, "workers", "stream", "next epoch"),
    ],
)
def test_the_route_its_reason_and_the_cure(make, options, route, reason, cure):
    loader = DataLoader(make(), **{"batch_size": 4, "num_workers": 2, **options})
    assert "No batch" in str(loader.stats())
    count = len(list(loader))
    stats = loader.stats()
    assert (stats.route, stats.batches, bool(stats.reason)) == (route, count, bool(reason))
    assert reason in stats.reason and reason in str(stats) and cure in str(stats).splitlines()[-1]
    assert 0 < stats.waited <= stats.seconds


def test_a_slow_loop_is_told_that_the_loader_is_not_the_bottleneck():
    loader = DataLoader(CachedDataset(Images(8)), 4, collate_fn=identity)
    list(loader)
    assert "0% of reads were hits" in str(loader.stats())
    for _ in loader:
        time.sleep(0.2 + 10 * loader.stats().waited)
    assert "100% of reads were hits" in str(loader.stats()) and "not the bottleneck" in str(loader.stats())


def shards(wrap):
    first, second, third = (wrap(Images(length)) for length in (5, 9, 14))
    return Subset(
        ConcatDataset([first, ConcatDataset([Subset(second, [7, 2, 3]), Subset(first, [])]), third]), range(1, 22)
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_concatenation_of_filled_caches_is_gathered(workers, backend, cache_dir):
    with cache_warnings():
        shards(lambda each: filled(each, cache_dir, backend=backend))
    dataset = shards(lambda each: CachedDataset(each, cache_dir, backend=backend))
    assert_same(seeded_epochs(dataset, DataLoader, 3, num_workers=workers), seeded_epochs(shards(identity), count=3))
    loader = DataLoader(dataset, 4, num_workers=workers)
    list(loader)
    assert loader.stats().route == "gather" and dataset.dataset.datasets[-1].stats().hits == 4 * 14


def test_a_concatenation_is_fused_alike_while_it_fills_and_after():
    dataset = shards(lambda each: CachedDataset(each, transform=CROP, fuse=True))
    filling = seeded_epochs(dataset, DataLoader, num_workers=2)
    assert_same(seeded_epochs(dataset, DataLoader, num_workers=2), filling)
    loader = DataLoader(dataset, 4, num_workers=2)
    list(loader)
    assert loader.stats().route == "fused"


def test_members_with_different_steps_are_not_mixed_up():
    parts = [filled(Images(4), transform=v2.RandomHorizontalFlip(chance), fuse=True) for chance in (0, 1)]
    loader = DataLoader(ConcatDataset(parts), 8)
    pixels = next(iter(loader))[0]
    assert torch.equal(pixels[:4], pixels[4:].flip(3)) and "different steps" in loader.stats().reason


@pytest.mark.parametrize("harm", ["damage", "clear", "change"])
def test_what_happens_to_one_member_is_noticed(harm):
    sources = [Images(8), Images(9)]
    parts = [filled(each) for each in sources]
    loader = DataLoader(ConcatDataset(parts), 6, num_workers=1)
    time.sleep(0.05)  # a file that has just been written is checked for every batch
    list(loader), list(loader)
    if harm == "change":
        for source in sources:
            source.side = 4
    elif harm == "damage":
        damage_sample(parts[1].path, 3)
    else:
        parts[1].clear()
    with cache_warnings():
        assert_same(list(loader), list(TorchLoader(ConcatDataset(sources), 6)))
    assert loader.stats().route == "workers"


@pytest.mark.parametrize("side", [2, 100])
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_checked_members_are_read_without_their_stores(backend, compression, side, monkeypatch):
    sources = [Made(lambda index, base=base: torch.full((side, side), base + index), 8) for base in (0, 10, 20)]
    parts = [filled(each, backend=backend, compression=compression) for each in sources]
    loader = DataLoader(ConcatDataset(parts), 8, num_workers=2)
    time.sleep(0.05)
    list(loader)
    for store in (mmap_store.MmapStore, lmdb_store.LmdbStore):
        monkeypatch.setattr(store, "read", None)
        monkeypatch.setattr(store, "locate", None)
    assert_same(list(loader), list(TorchLoader(ConcatDataset(sources), 8)))
    assert loader.stats().route == "gather"


def test_a_loader_that_is_dropped_in_mid_epoch_lets_go_of_its_dataset_at_once():
    dataset = filled(Images())
    reference = weakref.ref(dataset)
    gc.disable()
    try:
        next(iter(DataLoader(dataset, 4)))
        del dataset
        assert reference() is None
    finally:
        gc.enable()
