"""A second user, network file systems, containers and hosts with other pages."""

import ctypes
import errno
import fcntl
import mmap
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import Child, Images, cache_warnings, epoch, filled, isolated, python, read_all, snapshot, wait_until

from worker_cache import CachedDataset, CacheError, DataLoader
from worker_cache._cli.main import main
from worker_cache._records.disk import temporary


@pytest.fixture
def common_folder():
    if os.getuid():
        pytest.skip("needs root, to become a second user")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        yield folder


def as_second_user(function):
    def run():
        os.setgroups([])
        os.setgid(60002)
        os.setuid(60002)
        ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # dumpable, as after an ordinary login
        return function()

    return isolated(run)


def test_a_second_user_reads_a_cache_that_they_cannot_write(common_folder, backend):
    for _ in range(2):  # the second user cannot import from everywhere, so everything is used once beforehand
        with filled(Images(), common_folder, backend=backend) as dataset:
            epoch(DataLoader(dataset, 4))
    before = snapshot(common_folder)

    def use():
        dataset = filled(Images(), common_folder, backend=backend)
        epoch(DataLoader(dataset, 4))
        return dataset.stats()

    assert (as_second_user(use).hits, snapshot(common_folder)) == (24, before)


def test_a_second_user_is_told_why_a_partial_cache_does_not_fill(common_folder):
    with CachedDataset(Images(), common_folder) as dataset:
        dataset.warm(0, indices=range(9), progress=False)

    def use():
        dataset = CachedDataset(Images(), common_folder)
        with cache_warnings() as warned:
            read_all(dataset)
        with pytest.raises(CacheError, match="you cannot write to it"):
            dataset.warm(0)
        return list(map(str, warned))

    (warning,) = as_second_user(use)
    assert "you cannot write to it" in warning


@pytest.mark.parametrize("command", [["prune", "--max-size", "1"], ["clear"]])
def test_deleting_goes_on_past_what_is_not_ones_own_and_can_be_tried_dry(command, common_folder):
    with filled(Images(), common_folder) as first:
        main([*command, common_folder, "--dry-run"])

    def use():
        filled(list(range(5)), common_folder).close()
        main([*command, common_folder, "--dry-run", "--yes"])
        count = len(os.listdir(common_folder))
        main([*command, common_folder, "--yes"])
        return count

    assert as_second_user(use) == 2 and os.listdir(common_folder) == [first.path.name]


@pytest.mark.parametrize("name", ["data", "index"])
def test_a_stale_handle_is_opened_again(name, cache_dir, monkeypatch):
    filled(Images(), cache_dir).close()
    dataset, real = CachedDataset(Images(), cache_dir, read_only=True), os.fstat

    def fstat_on_nfs(fd):
        if not real(fd).st_nlink and str(cache_dir) in os.readlink(f"/proc/self/fd/{fd}"):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(fd)

    batches = iter(DataLoader(dataset, 20))
    next(batches)
    monkeypatch.setattr(os, "fstat", fstat_on_nfs)
    Path(shutil.copy(dataset.path / name, cache_dir / "new")).replace(dataset.path / name)
    assert epoch(batches) == [20, 21, 22, 23]
    epoch(DataLoader(dataset, 20))
    hits = dataset.stats().hits
    assert epoch(DataLoader(dataset, 20)) == list(range(24)) and dataset.stats().hits == hits + 24


def test_clearing_works_where_an_open_file_is_only_renamed(backend, cache_dir, tally, monkeypatch):
    dataset, real = filled(Images(6, tally), cache_dir, backend=backend), Path.unlink

    def unlink_on_nfs(path, missing_ok=False):
        if not (path.name.startswith("data") and path.exists()):
            return real(path, missing_ok)
        path.rename(path.with_name(".nfs0001"))

    monkeypatch.setattr(Path, "unlink", unlink_on_nfs)
    dataset.clear()
    assert dataset.stats().entries == 0
    read_all(dataset)
    assert (dataset.stats().misses, dataset.stats().entries) == (6, 6)


def refuse_locks():
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    real = fcntl.fcntl
    fcntl.flock = fcntl.lockf = refuse
    fcntl.fcntl = lambda fd, command, *more: refuse() if command == fcntl.F_GETLK else real(fd, command, *more)


def test_where_locks_fail_no_live_cache_is_reclaimed(cache_dir, tmp_path):
    def train():
        refuse_locks()
        datasets = filled(Images()), filled(Images(), cache_dir)
        (tmp_path / "ready").touch()
        wait_until((tmp_path / "done").exists)
        return [dataset.stats().entries for dataset in datasets]

    def tidy():
        refuse_locks()
        filled(Images(3)).close()
        main(["prune", str(cache_dir), "--max-size", "1", "--yes"])
        return temporary.leftovers(temporary.home())

    trainer = Child(train)
    wait_until((tmp_path / "ready").exists)
    assert isolated(tidy) == []
    (tmp_path / "done").touch()
    assert trainer.result() == [24, 24]


def test_an_lmdb_cache_opens_on_a_host_with_larger_pages(cache_dir, monkeypatch):
    filled(Images(), cache_dir, backend="lmdb").close()
    monkeypatch.setattr(mmap, "PAGESIZE", 65536)
    dataset = CachedDataset(Images(), cache_dir, backend="lmdb")
    read_all(dataset)
    assert dataset.stats().hits == 24


CONTAINER = """
    import sys, warnings
    from support import *
    with cache_warnings() as warned:
        dataset = CachedDataset(Images(), "cache", backend="lmdb", fingerprint="v1")
        read_all(dataset)
    Path(sys.argv[1]).write_text(f"{dataset.stats().hits if not warned else warned}")
    wait_until(Path("second").exists)
"""


def test_containers_with_equal_process_ids_share_an_lmdb_cache_or_are_told_why_not(tmp_path):
    container = ["unshare", "--pid", "--fork", "--mount", "--propagation", "private", "--mount-proc"]
    if subprocess.run([*container, "true"]).returncode:
        pytest.skip("needs the right to make namespaces")
    first = Child(lambda: python(tmp_path, CONTAINER, "first", name="first.py", inside=container).returncode)
    wait_until((tmp_path / "first").exists)
    python(tmp_path, CONTAINER, "second", name="second.py", inside=container)
    first.result()
    outcome = (tmp_path / "second").read_text()
    assert outcome == "24" or "a process in another container" in outcome
