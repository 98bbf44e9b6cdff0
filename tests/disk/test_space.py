import os
import shutil

import pytest
from support import LOADERS, Images, cache_warnings, disk_usage, epoch, isolated, mount_tmpfs, read_all

from worker_cache import CachedDataset, CacheFullWarning, DataLoader
from worker_cache._records.disk.sizes import parse_size
from worker_cache._system import space


@pytest.mark.parametrize("side", [16, 220])
def test_max_size_holds_under_eight_writers_and_half_the_reads_hit(backend, cache_dir, side):
    length = 3000 if side < 100 else 120
    limit = length * 3 * side**2 // 2
    dataset = CachedDataset(Images(length, side=side), cache_dir, backend=backend, max_size=limit)
    with cache_warnings() as found:
        for _ in range(2):
            epoch(DataLoader(dataset, batch_size=8, shuffle=True, num_workers=8), side)
    assert [type(each) for each in found] == [CacheFullWarning] and "max_size" in str(found[0])
    assert disk_usage(cache_dir) == pytest.approx(limit, rel=0.05)
    stats = dataset.stats()
    assert stats.hits == stats.entries and not stats.complete
    if side > 100:  # small records pay for their footers and for LMDB's half-empty pages
        assert stats.hits / length == pytest.approx(0.5, abs=0.06)


def test_warm_stops_at_the_budget(tally):
    dataset = CachedDataset(Images(2000, tally, side=32), max_size="100kB")
    with pytest.warns(CacheFullWarning):
        assert not dataset.warm(2, progress=False).complete
    assert len(tally.take()) < 200


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("free", [0, 20_000, 300_000])
def test_a_really_full_disk_gives_one_warning(backend, tmp_path, loader, free):
    def run():
        mount_tmpfs(tmp_path / "disk", "1m")
        # The free space is overstated, as a quota or another writer would make it, so that writes really fail.
        space.disk_space = lambda path: (1 << 40, 1 << 41)
        (tmp_path / "disk" / "ballast").write_bytes(bytes((1 << 20) - free))
        with cache_warnings(), pytest.MonkeyPatch.context() as patch:
            patch.setattr("warnings.showwarning", lambda message, category, *_: note(category))
            dataset = CachedDataset(Images(60, side=64), tmp_path / "disk" / "cache", backend=backend)
            for _ in range(3):
                assert epoch(loader(dataset, batch_size=4, num_workers=3), 64) == list(range(60))
            dataset.close()
        (tmp_path / "disk" / "ballast").unlink()
        later = CachedDataset(Images(60, side=64), tmp_path / "disk" / "cache", backend=backend, max_size="600k")
        with cache_warnings():
            read_all(later, 64)
        return later.stats().entries

    def note(category):
        with open(tmp_path / "warnings", "a") as file:
            file.write(f"{category.__name__}\n")

    assert isolated(run) > 25
    assert [name for name in (tmp_path / "warnings").read_text().split() if "Cache" in name] == ["CacheFullWarning"]


@pytest.mark.parametrize(("setting", "kept"), [(None, 20 * 2**20 // 20), ("8MB", 8_000_000)])
def test_the_reserve_stays_free(backend, tmp_path, setting, kept):
    def run():
        mount_tmpfs(tmp_path / "disk", "20m")
        del os.environ["WORKER_CACHE_RESERVE"]
        os.environ.update({"WORKER_CACHE_RESERVE": setting} if setting else {})
        dataset = CachedDataset(Images(2000, side=64), tmp_path / "disk", backend=backend)
        with pytest.warns(CacheFullWarning, match="reserve"):
            dataset.warm(4, progress=False)
        return shutil.disk_usage(tmp_path / "disk").free

    assert isolated(run) == pytest.approx(kept, rel=0.1)


def test_a_tmpfs_respects_free_memory(tmp_path):
    def run():
        mount_tmpfs(tmp_path / "disk", "1g")
        space.memory_space = lambda: (1_000_000 - disk_usage(tmp_path / "disk"), 10**9)
        with pytest.warns(CacheFullWarning, match="memory"):
            return CachedDataset(Images(200, side=64), tmp_path / "disk").warm(0, progress=False).size

    assert isolated(run) == pytest.approx(1_000_000, rel=0.05)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    for name, text in (("max", "1000"), ("current", "700"), ("stat", "inactive_file 150\nactive_file 50")):
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr(space, "_memory_groups", lambda: [(tmp_path, "memory.max", "memory.current", "")])
    assert space.memory_space() == (500, 1000)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("20GB", 20e9),
        ("20 gb", 20e9),
        ("1.5GiB", 1.5 * 2**30),
        ("500m", 500e6),
        (2e9, 2e9),
        ("2e9", 2e9),
        (" 1_000 bytes", 1000),
        (".5T", 5e11),
        ("8Gi", 2**33),
        (0, 0),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text, "max_size") == size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,5GB", "comma"),
        ("1,500 MB", "comma"),
        (0.5, "fraction"),
        ("1.5", "no unit"),
        ("50%", "not a size"),
        (-1, "not a size"),
        ("", "not a size"),
        (True, "not a size"),
        (float("nan"), "not a size"),
        ("2 gigs", "20GB"),
    ],
)
def test_unclear_sizes_are_refused(text, cause):
    with pytest.raises((ValueError, TypeError), match=f"max_size=.*{cause}"):
        CachedDataset(Images(), max_size=text)
