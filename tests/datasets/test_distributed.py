"""Jobs, ranks and nodes."""

import collections
import json
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    Child,
    Images,
    cache_warnings,
    epoch,
    filled,
    isolated,
    mount,
    python,
    read_all,
    snapshot,
    wait_until,
)

from worker_cache import CachedDataset, CacheError, CacheWarning, DataLoader, NodeLocalSampler, StaleCacheWarning
from worker_cache._system import locks, space


@pytest.mark.parametrize("how", ["single", "batches", "warm"])
def test_three_jobs_in_the_same_order_decode_each_sample_once(backend, cache_dir, tally, how):
    def job():
        dataset = CachedDataset(Images(90, tally, delay=0.01), cache_dir, backend=backend)
        if how == "warm":
            assert dataset.warm(1, progress=False).complete
        elif how == "batches":
            epoch(DataLoader(dataset, batch_size=10, num_workers=1))
        read_all(dataset)

    for child in [Child(job) for _ in range(3)]:
        child.result()
    shares = collections.Counter(pid for pid, _ in tally.rows())
    assert 90 <= len(tally.take()) <= 90 + 3 * 8
    assert how == "single" or sum(count >= 10 for count in shares.values()) >= 2


class Stalls(Images):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == 3 and os.environ.get("STALL"):
            time.sleep(600)
        return sample


@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL, None], ids=["stopped", "killed", "stuck"])
def test_a_lost_decoder_does_not_hold_up_the_others(backend, cache_dir, tally, fate, monkeypatch):
    def wrap():
        return CachedDataset(Stalls(8, tally), cache_dir, backend=backend, spot_check=False)

    child = Child(lambda: (os.environ.update(STALL="1"), read_all(wrap())))
    try:
        wait_until(lambda: len(tally.rows()) == 4)
        if fate:
            os.kill(child.pid, fate)
        # Only for one that is stuck should the wait run out.
        monkeypatch.setattr("worker_cache._validity.decoder.Decoder.patience", lambda self: 600 if fate else 0.3)
        read_all(wrap())
    finally:
        child.kill()
    assert sorted(tally.take()) == [0, 1, 2, 3, 3, 4, 5, 6, 7]


RANKS = """
    import json, sys
    import torch.distributed as dist
    from support import *
    from worker_cache import NodeLocalSampler

    dist.init_process_group("gloo")
    if sys.argv[1] == "temporary":
        dataset = CachedDataset(Images(80, Tally("tally"), delay=0.02))
        dist.barrier()
        report = [str(dataset.path), dataset.warm(1).complete]
    else:
        dataset = CachedDataset(Images(80), sys.argv[1])
        sampler, report = NodeLocalSampler(dataset), []
        for number in range(2):
            sampler.set_epoch(number)
            served = epoch(DataLoader(dataset, batch_size=4, sampler=sampler, num_workers=1))
            dist.barrier()
            report.append([served, dataset.stats().misses, dataset.stats().entries])
    Path(f"rank{dist.get_rank()}").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(folder, argument, port, nodes=1, node=0):
    options = f"--nnodes {nodes} --node-rank {node} --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    launcher = ["-m", "torch.distributed.run", *options.split()]
    return python(folder, RANKS, argument, name=f"node{node}.py", launcher=launcher, GLOO_SOCKET_IFNAME="lo")


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank?"))]


def test_torchruns_ranks_share_a_temporary_cache_and_its_warming(tmp_path, tally):
    output = torchrun(tmp_path, "temporary", free_port()).stderr
    (path, complete), other = reports(tmp_path)
    assert other == [path, True] and complete and not os.path.exists(path)
    assert len(tally.pids()) >= 2 and 80 <= len(tally.take()) <= 80 + 2 * 8
    assert sum("80/80" in bar for bar in output.split("\n\n")) == 1 and "Warning" not in output


def test_each_of_two_nodes_stores_half(tmp_path):
    port = free_port()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node: torchrun(tmp_path, f"cache{node}", port, 2, node), (0, 1)))
    ranks = reports(tmp_path)
    for first, second in ranks:
        assert first[0] != second[0] and first[1:] == second[1:] == [20, 40]
    for number in (0, 1):
        assert sorted(index for rank in ranks for index in rank[number][0]) == list(range(80))


def test_ranks_with_no_launcher_are_told_to_name_a_folder(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "2")
    monkeypatch.setattr("worker_cache._system.processes.lineage", lambda **_: iter([os.getpid()]))
    with pytest.warns(CacheWarning, match="cache_dir"):
        CachedDataset(Images())


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("length", "nodes"), [(101, [2, 2]), (50, [3, 1, 2]), (3, [2, 2, 2]), (10, [1])])
def test_the_sampler_deals_evenly_and_covers_the_dataset(monkeypatch, length, nodes, shuffle, drop_last):
    world, dealt, shares = sum(nodes), [], set()
    for size in nodes:
        for local in range(size):
            for name, value in {
                "RANK": len(dealt),
                "WORLD_SIZE": world,
                "LOCAL_RANK": local,
                "LOCAL_WORLD_SIZE": size,
            }.items():
                monkeypatch.setenv(name, str(value))
            sampler = NodeLocalSampler(range(length), shuffle=shuffle, drop_last=drop_last)
            sampler.set_epoch(5)
            dealt.append(list(sampler))
            shares.update(sampler.indices)
            assert len(dealt[-1]) == len(sampler) == (length // world if drop_last else -(-length // world))
            assert set(dealt[-1]) <= set(sampler.indices)
    served = [index for part in dealt for index in part]
    assert shares == set(range(length))
    assert len(set(served)) == (len(served) if drop_last else length)


LAUNCHERS = {
    "mpirun": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
    "by hand": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("node_of_rank", ["0101010101010101", "01230123", "012012012", "01010", "00110011", "0000"])
def test_however_ranks_are_dealt_the_data_is_covered_or_the_sampler_raises(launcher, node_of_rank, monkeypatch):
    if (launcher, node_of_rank) == ("by hand", "01010"):
        pytest.skip("no rank can tell this from consecutive ranks on nodes of different sizes")
    served = set()
    for rank, node in enumerate(node_of_rank):
        place = (rank, len(node_of_rank), node_of_rank[:rank].count(node), node_of_rank.count(node))
        for name, value in zip(LAUNCHERS[launcher], place, strict=True):
            monkeypatch.setenv(name, str(value))
        try:
            served.update(NodeLocalSampler(range(720)))
        except RuntimeError:
            assert launcher == "by hand"
            return
    assert len(served) == 720


def test_a_sampler_made_before_the_ranks_start_takes_its_place_later(monkeypatch):
    samplers = [NodeLocalSampler(range(12)) for _ in range(2)]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="cannot tell this process's rank"):
        iter(samplers[0])
    served = []
    for rank, sampler in enumerate(samplers):
        for name, value in (("RANK", rank), ("LOCAL_RANK", rank), ("LOCAL_WORLD_SIZE", 2)):
            monkeypatch.setenv(name, str(value))
        assert len(sampler) == 6
        served += sampler
    assert sorted(served) == list(range(12))


def test_the_sampler_says_when_it_cannot_place_a_rank(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(RuntimeError, match="LOCAL_WORLD_SIZE"):
        NodeLocalSampler(range(9))


def test_a_copied_cache_opens_on_a_read_only_mount_without_locks(backend, tmp_path):
    filled(Images(), tmp_path / "built", backend=backend).close()
    copy = shutil.copytree(tmp_path / "built", tmp_path / "copy")
    before = snapshot(copy)

    def run():
        mount("--bind", copy, copy)
        mount("-o", "remount,bind,ro", copy)
        locks.Locks.at = None
        dataset = CachedDataset(Images(), copy, backend=backend, read_only=True)
        read_all(dataset)
        epoch(DataLoader(dataset, batch_size=4, num_workers=2))
        inodes = {f":{path.stat().st_ino} " for path in before}
        with open("/proc/locks") as table:
            assert not any(inode in line for line in table for inode in inodes)
        return dataset.stats()

    stats = isolated(run)
    assert (stats.hits, stats.misses) == (48, 0) and snapshot(copy) == before


def test_read_only_writes_nothing_and_shows_what_does_not_match(backend, cache_dir, monkeypatch):
    with CachedDataset(Images(), cache_dir, backend=backend) as partial:
        partial[0]
    before = snapshot(cache_dir)
    dataset = CachedDataset(Images(), cache_dir, backend=backend, read_only=True)
    read_all(dataset)
    for action in (dataset.warm, dataset.clear):
        with pytest.raises(CacheError, match="read_only"):
            action()
    with pytest.raises(CacheError, match=r"attribute side changed from 8 to 9.*fingerprint="):
        CachedDataset(Images(side=9), cache_dir, backend=backend, read_only=True)
    monkeypatch.setenv("SALT", "1")
    with pytest.warns(StaleCacheWarning, match="read-only"):
        read_all(CachedDataset(Images(), cache_dir, backend=backend, read_only=True), salt=1)
    assert snapshot(cache_dir) == before


@pytest.mark.parametrize("kind", ["nfs4", "lustre"])
def test_a_writable_cache_on_a_network_file_system_is_warned_of(cache_dir, monkeypatch, kind):
    monkeypatch.setattr(space, "filesystem_type", lambda path: kind)
    with cache_warnings() as found:
        filled(Images(), cache_dir)
        CachedDataset(Images(), cache_dir, read_only=True)
    assert len(found) == 1 and kind in str(found[0]) and "local disk" in str(found[0])
