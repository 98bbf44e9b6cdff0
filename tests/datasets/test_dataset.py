import copy
import gc
import os
import pickle
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import (
    LOADERS,
    Child,
    Images,
    Made,
    TorchLoader,
    assert_same,
    epoch,
    filled,
    image,
    isolated,
    mount,
    python,
    read_all,
    wait_until,
)
from torch.utils.data import ConcatDataset, Subset

from worker_cache import CachedDataset, CacheError, DataLoader


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        {"num_workers": 2, "multiprocessing_context": "forkserver"},
        pytest.param({"num_workers": 2, "multiprocessing_context": "spawn"}, marks=pytest.mark.soak),
    ],
    ids=["none", "persistent", "fork", "forkserver", "spawn"],
)
def test_three_epochs_decode_n_0_0(backend, tally, options):
    dataset = CachedDataset(Images(24, tally), backend=backend, spot_check=False)
    loader = TorchLoader(dataset, batch_size=4, shuffle=True, **options)
    decodes = []
    for _ in range(3):
        assert sorted(epoch(loader)) == list(range(24))
        assert (os.getpid() in tally.pids()) <= (not options["num_workers"])
        decodes.append(len(tally.take()))
    assert decodes == [24, 0, 0]
    stats = dataset.stats()
    assert (stats.hits, stats.misses, stats.entries, stats.complete) == (48, 24, 24, True)
    assert str(stats).startswith("24 entries, ") and str(stats).endswith("complete; 48 hits, 24 misses (66% hits)")


@pytest.mark.parametrize("loader", LOADERS)
def test_a_later_run_reuses_the_cache_after_a_few_checks_in_a_worker(backend, cache_dir, tally, loader):
    isolated(lambda: filled(Images(60, tally), cache_dir, backend=backend).stats().entries)
    assert 60 <= len(tally.take()) <= 62
    dataset = CachedDataset(Images(60, tally), cache_dir, backend=backend)
    for _ in range(2):
        assert epoch(loader(dataset, batch_size=8, num_workers=2)) == list(range(60))
    assert os.getpid() not in tally.pids()
    assert 1 <= len(tally.take()) <= 6
    assert (dataset.stats().hits, dataset.stats().misses) == (120, 0)


def test_threads_share_one_decode(backend, tally):
    dataset = CachedDataset(Images(30, tally, delay=0.002), backend=backend, spot_check=False)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(read_all, [dataset] * 6))
    assert sorted(tally.take()) == list(range(30))
    assert (dataset.stats().hits, dataset.stats().misses) == (150, 30)


def test_the_transform_runs_on_every_read_and_is_not_stored():
    dataset = CachedDataset(Made(lambda i: torch.zeros(2)), transform=lambda x: x.add_(torch.rand(2)))
    assert not torch.equal(dataset[0], dataset[0])
    dataset.transform = None
    assert not dataset[0].any()


def test_setting_a_transform_over_the_datasets_own_is_warned_of():
    inner = Images()
    inner.transform = len
    with pytest.warns(match="does not replace it"):
        CachedDataset(inner).transform = repr


class Batched(Images):
    def __getitems__(self, indices):
        raise AssertionError("the cache was bypassed")

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_attributes_are_forwarded_but_reads_are_not():
    inner = Batched()
    dataset = CachedDataset(inner)
    dataset.set_epoch(3)
    dataset.note = "hello"
    assert (dataset.dataset, dataset.epoch, inner.note, dataset.side) == (inner, 3, "hello", 8)
    del dataset.note
    assert not hasattr(dataset, "note")
    assert epoch(TorchLoader(dataset, batch_size=5)) == list(range(24))
    with pytest.raises(AttributeError, match="cannot be replaced"):
        dataset.dataset = Images()


def test_a_subclass_is_not_bypassed():
    class Labelled(CachedDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[1] + 100

    dataset = Labelled(Images(4))
    for _ in range(2):
        assert next(iter(DataLoader(dataset, batch_size=4))).tolist() == [100, 101, 102, 103]


def test_every_kind_of_integer_is_one_index(backend):
    dataset = CachedDataset(Made(lambda index: index), backend=backend)
    for index in (torch.tensor(3), np.uint8(3), np.int64(3), 3):
        assert_same(dataset[index], 3)
    assert (dataset.stats().entries, dataset.stats().hits) == (1, 3)
    assert dataset[-1] == -1 and dataset[7] == 7


def test_strings_bytes_and_tuples_never_collide(backend, cache_dir):
    indices = [1, "1", b"1", (1,), ("1",), ((1,),), (1, 2), (12,), (), "", 2**70, -1, "\udcff"]
    for hits in (0, len(indices)):
        dataset = CachedDataset(Made(repr), cache_dir, backend=backend)
        assert dataset.__getitems__(indices) == list(map(repr, indices))
        assert dataset.stats().hits == hits
    assert dataset[(np.int32(1), np.int64(2))] == "(1, 2)" and dataset.stats().entries == len(indices)


def test_plain_iteration_ends_and_errors_are_not_cached():
    assert len(list(CachedDataset(Images(5)))) == 5
    failure = KeyError("mine")

    def make(index):
        if os.environ.get("FAIL"):
            raise failure
        return index

    dataset = CachedDataset(Made(make))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyError) as caught:
        patch.setenv("FAIL", "1")
        dataset[2]
    assert caught.value is failure and dataset[2] == 2


def test_subsets_share_their_parents_cache(cache_dir, tally):
    base = Images(10, tally)
    first = filled(Subset(base, [1, 3, 5]), cache_dir, spot_check=False)
    second = CachedDataset(Subset(Subset(base, range(10)), torch.tensor([5, 3, 0])), cache_dir, spot_check=False)
    assert first.path == second.path and first.stats().complete and not second.stats().complete
    assert [second[i][1] for i in (0, 1, -1)] == [5, 3, 0]
    assert tally.take() == [1, 3, 5, 0]
    first.dataset.dataset = Images()
    with pytest.raises(CacheError, match="replaced"):
        first[0]


def test_inside_a_concatenation():
    parts = [CachedDataset(Images(length)) for length in (3, 4)]
    for _ in range(2):
        assert epoch(DataLoader(ConcatDataset(parts), batch_size=2, num_workers=2)) == [0, 1, 2, 0, 1, 2, 3]
    assert [part.stats().hits for part in parts] == [3, 4]


def test_containers_can_be_datasets(cache_dir):
    assert CachedDataset([1, 2], cache_dir)[1] == 2
    with pytest.warns(match="contents changed"):
        assert CachedDataset([1, 3], cache_dir, spot_check=False)[1] == 3
    assert CachedDataset(torch.arange(3))[2] == 2


def test_clear_reaches_persistent_workers_and_spares_other_files(backend, cache_dir, tally):
    dataset = CachedDataset(Images(8, tally), cache_dir, backend=backend, spot_check=False)
    loader = TorchLoader(dataset, batch_size=2, num_workers=2, persistent_workers=True)
    epoch(loader)
    (dataset.path / "notes.txt").write_text("mine")
    dataset.clear()
    assert dataset.stats().entries == 0 and (dataset.path / "notes.txt").exists()
    epoch(loader)
    assert len(tally.take()) == 16 and dataset.stats().complete


def test_a_temporary_cache_is_private_and_goes_with_its_last_user(backend):
    with CachedDataset(Images(), backend=backend) as first:
        read_all(first)
        path = first.path
        assert path.is_relative_to(os.environ["WORKER_CACHE_DIR"])
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        second = CachedDataset(Images(), backend=backend)
    assert second.stats().entries == 24 and first.stats().entries == 24
    with pytest.raises(CacheError, match="closed"):
        first[0]
    del second
    gc.collect()
    assert not path.parent.exists()


def test_temporary_caches_go_at_exit_and_after_a_kill(tmp_path):
    script = """
        import os, sys
        from support import *
        dataset = CachedDataset(Images())
        loader = DataLoader(dataset, num_workers=1, persistent_workers=True, collate_fn=identity)
        list(loader)
        print(dataset.path, flush=True)
        if sys.argv[1:]:
            del loader
            os.kill(os.getpid(), 9)
    """
    killed = python(tmp_path, script, "kill", check=False).stdout.strip()
    assert os.path.exists(killed)
    finished = python(tmp_path, script)
    assert not os.path.exists(killed) and not os.path.exists(finished.stdout.strip()) and not finished.stderr


def test_a_live_temporary_cache_is_not_reclaimed(tmp_path):
    def hold():
        dataset = filled(Images())
        (tmp_path / "ready").touch()
        wait_until((tmp_path / "go").exists)
        return dataset.stats().entries

    child = Child(hold)
    wait_until((tmp_path / "ready").exists)
    CachedDataset(Images(3)).close()
    (tmp_path / "go").touch()
    assert child.result() == 24


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_a_persistent_cache_follows_the_umask(backend, cache_dir, umask, mode):
    isolated(lambda: (os.umask(umask), filled(Images(), cache_dir, backend=backend).stats()))
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache_dir.glob("*/*")} == {mode}


def test_the_wrapper_adds_little_to_a_pickle(backend):
    inner = Images(3000, side=1)
    dataset = filled(inner, backend=backend)
    assert len(pickle.dumps(dataset)) - len(pickle.dumps(inner)) < 2000


def test_copies_are_independent_and_an_old_pickle_is_wrapped_afresh(cache_dir):
    dataset = filled(Images(), cache_dir)
    for duplicate in (copy.copy(dataset), copy.deepcopy(dataset)):
        duplicate.transform = len
        assert duplicate[0] == 2
        duplicate.close()
    assert_same(dataset[0], (image(0), 0))
    revived = pickle.loads(isolated(lambda: pickle.dumps(CachedDataset(Images(), cache_dir))))
    read_all(revived)
    assert revived.stats().hits == 24


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"dataset": Stream()}, TypeError, "CachedIterableDataset"),
        ({"dataset": iter([])}, TypeError, "CachedIterableDataset"),
        ({"dataset": Images}, TypeError, "instance"),
        ({"dataset": "/data"}, TypeError, "dataset first"),
        ({"backend": "redis"}, ValueError, "'mmap' or 'lmdb'"),
        ({"compression": "gzip"}, ValueError, "'lz4' or 'zstd'"),
        ({"sharing": "yes"}, ValueError, "'auto'"),
        ({"transform": [len]}, TypeError, "transform must be a function"),
        ({"source_files": ["a"]}, TypeError, "source_files must be a function"),
        ({"fingerprint": 3}, TypeError, "string"),
        ({"cache_dir": len}, TypeError, "transform="),
        ({"cache_dir": "s3://bucket"}, ValueError, "local folder"),
        ({"cache_dir": __file__}, CacheError, "is a file"),
        ({"cache_dir": "/proc/cache"}, CacheError, "cannot write"),
        ({"read_only": True}, ValueError, "cache_dir"),
    ],
)
def test_wrong_arguments_fail_at_wrapping(arguments, error, words):
    with pytest.raises(error, match=words):
        CachedDataset(**{"dataset": Images(), **arguments})


def test_an_unwritable_folder_fails_at_wrapping(tmp_path):
    def wrap():
        mount("-t", "tmpfs", "-o", "ro", "tmpfs", tmp_path)
        with pytest.raises(CacheError, match=r"cannot write.*read_only=True"):
            CachedDataset(Images(), tmp_path)

    isolated(wrap)


@pytest.mark.parametrize("compression", ["lz4", "zstd"])
def test_compression_shrinks_what_it_can_and_stores_the_rest_raw(backend, compression, tmp_path):
    def flat(index):
        return torch.full((100_000,), index), f"name {index}"

    packed = filled(Made(flat), tmp_path / "flat", backend=backend, compression=compression)
    assert packed.stats().size < 8 * 800_000 / 20
    # The method is in each record, so it is not part of the identity.
    for dataset in (packed, CachedDataset(Made(flat), tmp_path / "flat", backend=backend)):
        assert_same(next(iter(DataLoader(dataset, batch_size=8))), next(iter(TorchLoader(Made(flat), batch_size=8))))
        assert dataset.stats().misses == 0 and dataset[1][0].add_(1)[0] == 2
    sizes = [
        filled(Images(side=32), tmp_path / str(each), backend=backend, compression=each).stats().size
        for each in (None, compression)
    ]
    assert sizes[0] == sizes[1]
