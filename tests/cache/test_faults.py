"""Crashes, damage and failing writes: right samples, no signal, no hang and no cleaning up by hand."""

import errno
import itertools
import json
import os
import random
import re
import shutil
import time

import pytest
from support import (
    Child,
    Images,
    Tally,
    cache_warnings,
    damage_sample,
    epoch,
    filled,
    flip,
    identity,
    isolated,
    read_all,
    snapshot,
    wait_until,
)

from worker_cache import CachedDataset, CacheError, CacheFullWarning, DataLoader, StaleCacheWarning, cached
from worker_cache._records.disk import record
from worker_cache._records.stores import lmdb_store


def kill_while_filling(tmp_path, backend, kills):
    rng, tally = random.Random(0), Tally(tmp_path / "tally")

    def wrap():
        return CachedDataset(Images(20_000, tally, side=32), tmp_path / "cache", backend=backend, spot_check=False)

    def fill():
        wrap().warm(2, progress=False)

    for number in range(kills):
        if number % 20 == 0:
            wrap().clear()
            tally.take()
        started = len(tally.rows())
        child = Child(fill)
        if rng.random() < 0.8:
            wait_until(lambda started=started: len(tally.rows()) > started)
        time.sleep(rng.random() * 0.05)
        child.kill()
        with wrap() as dataset:
            # Each kill may lose what its two workers were at, and no more.
            assert dataset.stats().entries >= len(tally.rows()) - 2 * (number % 20 + 1)
            stored = dataset._cache.contents()[0].tolist()
            epoch(DataLoader(dataset, batch_size=64, sampler=stored), 32)
            assert dataset.stats().misses == 0


def test_kill_9_while_filling(tmp_path, backend):
    kill_while_filling(tmp_path, backend, 6)


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_kill_9_hundreds_of_times(tmp_path, backend):
    kill_while_filling(tmp_path, backend, 300)


def survives(cache_dir, backend, side, length=150):
    """Every sample is right, and the damage is gone afterwards."""
    with cache_warnings() as found, CachedDataset(Images(length, side=side), cache_dir, backend=backend) as dataset:
        assert epoch(DataLoader(dataset, batch_size=50), side) == list(range(length))
        dataset.warm(0, progress=False)
    assert len(found) <= 1 and all(type(each) is StaleCacheWarning for each in found)
    with CachedDataset(Images(length, side=side), cache_dir, backend=backend) as dataset:
        epoch(DataLoader(dataset, batch_size=50), side)
        assert dataset.stats().misses == 0


def damage_at_random(tmp_path, backend, side, rounds):
    def run():
        rng = random.Random(side)
        filled(Images(150, side=side), tmp_path / "whole", backend=backend).close()
        for number in range(rounds):
            copy = shutil.copytree(tmp_path / "whole", tmp_path / f"copy{number}")
            files = [path for path in sorted(copy.glob("*/*")) if path.stat().st_size]
            path = rng.choice([*files, *[each for each in files if each.name.startswith("data")] * 3])
            size = path.stat().st_size
            if number % 4 == 0:
                os.truncate(path, rng.choice([0, size - 1, size * 99 // 100, rng.randrange(size)]))
            elif number % 4 == 1:
                flip(path, rng.randrange(size), rng.randrange(8))
            else:  # where the headers and pointers of a page are
                for _ in range(3):
                    flip(
                        path,
                        min(
                            rng.randrange(0, size, 4096) + rng.choice([rng.randrange(160), rng.randrange(4096)]),
                            size - 1,
                        ),
                        rng.randrange(8),
                    )
            survives(copy, backend, side)
            shutil.rmtree(copy)

    isolated(run, timeout=1700)


@pytest.mark.parametrize("side", [2, 32])
def test_flipped_bits_and_truncation_in_any_file(tmp_path, backend, side):
    damage_at_random(tmp_path, backend, side, 30)


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("side", [2, 32])
def test_a_thousand_kinds_of_damage(tmp_path, backend, side):
    damage_at_random(tmp_path, backend, side, 1000)


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.soak)])
def test_each_bit_of_lmdbs_meta_pages(tmp_path, step):
    def run():
        filled(Images(4), tmp_path / "whole", backend="lmdb").close()
        for offset in (*range(0, 152), *range(4096 + 40, 4096 + 152))[::step]:
            copy = shutil.copytree(tmp_path / "whole", tmp_path / f"copy{offset}")
            flip(next(copy.glob("*/data.mdb")), offset, offset % 3)
            survives(copy, "lmdb", 8, 4)

    isolated(run)


def test_only_the_damaged_entry_is_decoded_again(backend, cache_dir, tally):
    dataset = filled(Images(24, tally), cache_dir, backend=backend)
    tally.take()
    damage_sample(cache_dir, 9)
    with pytest.warns(StaleCacheWarning, match=r"checksum \(sample 9\)"):
        read_all(dataset)
    read_all(dataset)
    assert tally.take() == [9]


def test_an_index_that_reached_the_disk_before_its_data(backend, cache_dir):
    filled(Images(150, side=32), cache_dir, backend=backend).close()
    (data,) = cache_dir.glob("*/data*")
    size = data.stat().st_size
    os.truncate(data, size // 2)
    os.truncate(data, size)
    isolated(survives, cache_dir, backend, 32)


def test_an_index_that_points_to_another_sample(cache_dir):
    dataset = filled(Images(), cache_dir)
    slots = (dataset.path / "index").read_bytes()
    (dataset.path / "index").write_bytes(slots[16:32] + slots[:16] + slots[32:])
    with pytest.warns(StaleCacheWarning, match="another sample"):
        assert epoch(DataLoader(dataset, batch_size=4)) == list(range(24))


def test_files_of_another_cache_are_not_served(backend, tmp_path):
    ours, theirs = (filled(Images(side=side), tmp_path / str(side), backend=backend) for side in (8, 9))
    ours.close()
    for path in theirs.path.iterdir():
        shutil.copy(path, ours.path)
    survives(tmp_path / "8", backend, 8, 24)


def test_truncation_under_a_running_reader(backend, cache_dir):
    def run():
        dataset = filled(Images(150, side=32), cache_dir, backend=backend)
        batches = iter(DataLoader(dataset, batch_size=10, num_workers=1))
        next(batches)
        time.sleep(0.2)
        os.truncate(next(cache_dir.glob("*/data*")), 9000)
        with cache_warnings():
            return epoch(batches, 32)

    assert isolated(run) == list(range(10, 150))


@pytest.mark.parametrize("kept", [0.0, 0.5, 0.95])
@pytest.mark.parametrize("has_forked", [False, True])
def test_a_file_that_another_process_has_lengthened_is_cut_between_two_reads(backend, cache_dir, kept, has_forked):
    def run():
        dataset = CachedDataset(Images(300, side=32), cache_dir, backend=backend)
        dataset.warm(0, indices=range(10), progress=False)
        other = Child(lambda: (wait_until((cache_dir / "go").exists), dataset.warm(0, progress=False).entries))
        dataset[0]
        path = next(cache_dir.glob("*/data*"))
        seen = path.stat().st_size
        (cache_dir / "go").touch()
        other.result()
        if has_forked:
            isolated(int)
        os.truncate(path, int(seen + kept * (path.stat().st_size - seen)))
        with cache_warnings():
            read_all(dataset, 32)

    isolated(run)


def test_damage_to_named_keys(backend, cache_dir):
    def double(name):
        return name * 2

    def run(rng):
        function = cached(cache_dir, backend=backend)(double)
        with cache_warnings():
            assert [function(str(number)) for number in range(300)] == [str(number) * 2 for number in range(300)]
        path = next(cache_dir.glob("*/keys" if backend == "mmap" else "*/data.mdb"))
        for _ in range(40):
            flip(path, rng.randrange(path.stat().st_size), rng.randrange(8))

    for seed in range(4):
        isolated(run, random.Random(seed))


@pytest.mark.parametrize("failure", ["full", "short", "io", "memory"])
def test_the_nth_write_or_allocation_fails(backend, tmp_path, failure):
    """For every N, until a run needs fewer than N."""
    calls = itertools.count()

    def sabotage(patch, owner, name, nth):
        real = getattr(owner, name)

        def call(*args, **kwargs):
            if next(calls) != nth:
                return real(*args, **kwargs)
            if failure == "short" and name in ("write", "pwrite"):
                return real(args[0], bytes(args[1])[: len(args[1]) // 2], *args[2:])
            if failure == "memory":
                raise MemoryError
            raise OSError(errno.EIO if failure == "io" else errno.ENOSPC, "injected")

        patch.setattr(owner, name, call)

    if failure == "memory":
        targets = [(record, "pack"), (lmdb_store, "blank"), (os, "preadv")]
    else:
        targets = [(os, name) for name in ("write", "pwrite", "posix_fallocate", "mkdir", "replace")]
        targets += [(lmdb_store.lmdb, "open"), (lmdb_store.LmdbStore, "_retrying")]
    for nth in itertools.count():
        calls = itertools.count()
        with pytest.MonkeyPatch.context() as patch, cache_warnings() as found:
            for owner, name in targets:
                sabotage(patch, owner, name, nth)
            with CachedDataset(Images(4), tmp_path / str(nth), backend=backend) as dataset:
                read_all(dataset)
                read_all(dataset)
        if next(calls) <= nth:
            break
        assert len(found) <= 2 and (failure != "full" or CacheFullWarning in map(type, found) or not found)
        survives(tmp_path / str(nth), backend, 8, 4)
    assert nth >= 8


def test_many_processes_create_one_cache_at_once(backend, cache_dir, tally):
    def run():
        time.sleep(max(start - time.time(), 0))
        read_all(CachedDataset(Images(40, tally), cache_dir, backend=backend, spot_check=False))

    start = time.time() + 1
    for child in [Child(run) for _ in range(12)]:
        child.result()
    assert len(list(cache_dir.iterdir())) == 1 and sorted(tally.take()) == list(range(40))


def test_clear_while_others_read(backend, cache_dir, tmp_path):
    def read(transform, workers):
        dataset = CachedDataset(Images(60), cache_dir, backend=backend, transform=transform)
        while not (tmp_path / "stop").exists():
            assert len(epoch(DataLoader(dataset, batch_size=6, shuffle=True, num_workers=workers))) == 60
        return dataset.stats().misses

    children = [Child(read, *arguments) for arguments in ((None, 0), (None, 1), (identity, 0))]
    dataset = CachedDataset(Images(60), cache_dir, backend=backend)
    for number in range(25):
        wait_until(lambda number=number: dataset.stats().entries >= number % 5 * 15)
        dataset.clear()
    (tmp_path / "stop").touch()
    assert sum(child.result() for child in children) > 120


def test_a_newer_format_is_refused_and_left_untouched(backend, cache_dir):
    with filled(Images(), cache_dir, backend=backend) as dataset:
        manifest = dataset.path / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 4}))
    before = snapshot(cache_dir)
    with pytest.raises(CacheError, match=r"format version 4.*Upgrade"):
        CachedDataset(Images(), cache_dir, backend=backend)
    assert snapshot(cache_dir) == before


def test_a_flipped_version_is_damage_and_costs_no_entry(cache_dir):
    with filled(Images(), cache_dir) as dataset:
        manifest = dataset.path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 2', '"format": 3'))
    with pytest.warns(StaleCacheWarning, match="manifest"):
        assert CachedDataset(Images(), cache_dir).stats().complete


@pytest.mark.parametrize("place", [3, 14, 15])
@pytest.mark.parametrize("index", [0, 40, 88, 149])
def test_a_flipped_bit_in_an_lmdb_key_is_repaired(cache_dir, index, place):
    with filled(Images(150, side=2), cache_dir, backend="lmdb") as dataset:
        data, key = dataset.path / "data.mdb", index.to_bytes(16, "big") + b"\xff" * 4
    for found in re.finditer(re.escape(key), data.read_bytes()):
        flip(data, found.start() + place, 4)
    survives(cache_dir, "lmdb", 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bit_that_flips_after_a_warm_epoch_is_not_served(cache_dir, workers):
    dataset = filled(Images(40), cache_dir)
    loader = DataLoader(dataset, batch_size=8, num_workers=workers)
    time.sleep(0.05)  # until the records are remembered as checked
    epoch(loader)
    times = (dataset.path / "data").stat()
    damage_sample(cache_dir, 21)
    os.utime(dataset.path / "data", ns=(times.st_atime_ns, times.st_mtime_ns))
    time.sleep(0.05)
    with pytest.warns(StaleCacheWarning, match="damaged"):
        assert epoch(loader) == list(range(40))
