"""Under our loader, nothing runs out, and no failure is a hang."""

import itertools
import logging
import multiprocessing.connection
import os
import re
import resource
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from support import (
    QUICK_START_METHODS,
    START_METHODS,
    Frame,
    Images,
    Made,
    Tagged,
    TorchLoader,
    assert_same,
    epoch,
    identity,
    isolated,
    limit_files,
    mount_tmpfs,
    python,
    random_state,
)
from workloads import RECIPES, Fields, run_recipe, stays_flat

from worker_cache import CachedDataset, CacheError, DataLoader, fd_budget


def assert_runs_out(name, wrap=identity):
    # The timeout stands in for torch's hang.
    with pytest.raises(AssertionError, match=r"Too many open files|ancdata|EOFError|timed out"):
        isolated(lambda: run_recipe(name, TorchLoader, wrap, timeout=4))


@pytest.mark.parametrize("name", RECIPES)
def test_our_loader_passes_where_torchs_runs_out(name):
    assert_runs_out(name)
    isolated(run_recipe, name, DataLoader)


@pytest.mark.parametrize("method", QUICK_START_METHODS)
def test_a_cached_dataset_saves_torchs_loader(tmp_path, method):
    script = f"""
        from support import TorchLoader
        from workloads import *
        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(PRELOAD)
            for name in RECIPES:
                print(run_recipe(name, TorchLoader, CachedDataset, multiprocessing_context={method!r}))
    """
    assert python(tmp_path, script).stdout.split() == ["file_descriptor"] * 3


def test_a_spawned_worker_that_switched_is_seen_to_exit():
    def run():
        dataset = CachedDataset(Images(2), sharing="file_system")
        batches = iter(TorchLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
        (worker,), kept = batches._workers, list(batches)
        # If not, torch waits five seconds for each worker in every epoch.
        return len(kept), len(multiprocessing.connection.wait([worker.sentinel], 10))

    assert isolated(run) == (2, 1)


def test_sharing_none_leaves_the_strategy_alone():
    assert_runs_out("keep every batch", lambda dataset: CachedDataset(dataset, sharing=None))


def with_strategy(sample):
    return sample, torch.multiprocessing.get_sharing_strategy()


@pytest.mark.parametrize(("sharing", "want"), [("auto", "file_descriptor"), ("file_system", "file_system")])
def test_auto_switches_only_when_it_must(sharing, want):
    def strategies():
        limit_files(256)
        dataset = CachedDataset(Images(2000), transform=with_strategy, sharing=sharing)
        return {batch[1][0] for batch in TorchLoader(dataset, batch_size=200, num_workers=2)}

    assert isolated(strategies) == {want}


def test_the_switch_is_logged(tmp_path):
    def run():
        logger = logging.getLogger("worker_cache")
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.FileHandler(tmp_path / "log"))
        run_recipe("keep every batch", TorchLoader, CachedDataset)

    isolated(run)
    assert "switched to the file_system sharing strategy" in (tmp_path / "log").read_text()


def large(index):
    return torch.full((3, 224, 224), float(index)), index


@pytest.mark.parametrize("collate_fn", [None, lambda samples: torch.utils.data.default_collate(samples)])
def test_38_mb_batches_with_a_64_mb_dev_shm(collate_fn, capfd):
    def run(loader_class, timeout):
        mount_tmpfs("/dev/shm", "64m")
        train, validation = (
            loader_class(Made(large, 640), 64, num_workers=4, collate_fn=collate_fn, timeout=timeout) for _ in "tv"
        )
        batches = itertools.chain.from_iterable(zip(train, validation, strict=True))
        return sum(torch.equal(images[:, 2, -1, -1], labels.float()) for images, labels in batches)

    assert isolated(run, DataLoader, 60) == 20
    # torch raises, loses a worker or hangs, depending on where it runs out.
    with pytest.raises(AssertionError) as caught:
        isolated(run, TorchLoader, 15)
    assert re.search(r"shared memory|No space|Bus error", str(caught.value) + capfd.readouterr().err)


def odd_batch(samples):
    frames = [Frame(torch.arange(9000.0).view(3, -1).T), Frame(np.arange(9000)[::2])]
    frames[0].clip = frames
    tagged = torch.ones(2).as_subclass(Tagged)
    tagged.spacing = 2
    ragged = [torch.ones(size, dtype=torch.bfloat16) for size in (0, 1, 5000)]
    return frames, tagged, ragged, torch.eye(3).to_sparse(), torch.nn.Parameter(torch.ones(2)), "x" * 100_000


def test_any_batch_arrives_as_plain_tensors_that_the_trainer_owns():
    batches = list(DataLoader(Images(6), num_workers=1, collate_fn=odd_batch))
    want = odd_batch(None)
    for frames, tagged, ragged, sparse, parameter, text in batches:
        assert frames[0].clip is frames and tagged.spacing == 2 and type(tagged) is Tagged
        assert_same([frames[0].pixels, frames[1].pixels, ragged], [want[0][0].pixels, want[0][1].pixels, want[2]])
        assert_same((parameter, sparse.to_dense(), text), (want[4], torch.eye(3), want[5]))
        assert not any(each.is_shared() for each in (frames[0].pixels, tagged, parameter, *ragged))
        frames[0].pixels.zero_()
        frames[1].pixels[:] = 0


def test_batches_travel_by_value_when_there_is_no_slot():
    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
        return epoch(DataLoader(Images(24, side=64), batch_size=4, num_workers=2), 64)

    assert isolated(run) == list(range(24))


FLAT = """
    import sys
    from workloads import *
    if __name__ == "__main__":
        print(stays_flat(sys.argv[1], sys.argv[2] == "True", int(sys.argv[3])))
"""


def in_private_shm(*arguments):
    mount_tmpfs("/dev/shm", "64m")
    return int(python(*arguments).stdout)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("method", QUICK_START_METHODS)
def test_resources_stay_flat(tmp_path, method, persistent):
    epochs = 50 if persistent else 8
    assert isolated(in_private_shm, tmp_path, FLAT, method, persistent, epochs, timeout=175) == 32 * epochs


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("method", START_METHODS)
def test_resources_stay_flat_over_50_starts_of_the_workers(method):
    assert isolated(lambda: (mount_tmpfs("/dev/shm", "64m"), stays_flat(method, False, 50))[1], timeout=880) == 1600


@pytest.mark.parametrize("method", START_METHODS)
def test_killing_the_whole_tree_leaves_nothing(tmp_path, method):
    script = f"""
        import psutil
        from support import *
        if __name__ == "__main__":
            loader = DataLoader(Images(99, side=64), 4, num_workers=2, multiprocessing_context={method!r})
            for step, batch in enumerate(loader):
                if step == 3:
                    for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        process.kill()
    """

    def run():
        mount_tmpfs("/dev/shm", "64m")
        return python(tmp_path, script, check=False).returncode, os.listdir("/dev/shm")

    assert isolated(run) == (-9, [])


def test_the_soft_limit_is_raised_only_when_needed():
    def run():
        limit_files(psutil.Process().num_fds() + 40, 4096)
        before = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        epoch(DataLoader(Images(), num_workers=2))
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == before
        return epoch(DataLoader(Images(), num_workers=16))

    assert isolated(run) == list(range(24))


def test_too_many_workers_fail_at_once_with_a_count_that_fits():
    def run():
        dataset = CachedDataset(Images(side=64))
        limit_files(psutil.Process().num_fds() + 50)
        with pytest.raises(CacheError, match=r"64 workers need \d+ open files.*hard limit") as caught:
            iter(DataLoader(dataset, num_workers=64))
        assert not psutil.Process().children()
        fit = int(str(caught.value).split("num_workers=")[1].split(",")[0])
        return fit, epoch(DataLoader(dataset, 2, num_workers=fit), 64)

    fit, served = isolated(run)
    assert fit >= 4 and served == list(range(24))


def raise_local(index):
    class Local(ValueError):
        pass

    raise Local("mine")


def cuda_after_fork(index):
    # What torch raises on a machine with a GPU.
    raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must ...")


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda i: (time.sleep(0.3), os.kill(os.getpid(), signal.SIGKILL)), RuntimeError, "out of memory.*num_workers"),
        (lambda i: (time.sleep(0.3), os._exit(3)), RuntimeError, "exited unexpectedly.*num_workers=0"),
        (lambda i: threading.Lock(), CacheError, "pickling it failed.*lock"),
        (cuda_after_fork, RuntimeError, "CUDA was used in a forked worker.*training loop"),
        (raise_local, ValueError, "Local: mine"),
        (lambda i: {}["missing"], KeyError, "missing"),
    ],
)
def test_failures_are_errors_with_a_cause(make, error, words):
    def run():
        with pytest.raises(error, match=f"(?s){words}"):
            list(DataLoader(Made(make), num_workers=1, collate_fn=identity))

    isolated(run, timeout=30)


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_an_unpicklable_transform_under_spawn():
    dataset = CachedDataset(Images(), transform=lambda sample: sample)
    with pytest.raises(CacheError, match=r"transform.*cannot be pickled.*lambda.*top level"):
        iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))


@pytest.mark.parametrize(
    ("loader_class", "fields", "workers"), [(TorchLoader, 30, 2), (TorchLoader, 10, 4), (DataLoader, 30, 4)]
)
def test_fd_budget_predicts_the_peak(loader_class, fields, workers):
    def run():
        state = random_state()
        loader = loader_class(Fields(60, fields, pause=1.0), batch_size=2, num_workers=workers)
        budget = fd_budget(loader)
        assert random_state() == state
        time.sleep(0.2)
        start = peak = psutil.Process().num_fds()
        for _ in loader:
            tree = [psutil.Process(), *psutil.Process().children()]
            peak = max(peak, *(process.num_fds() for process in tree))
        return budget, peak - start

    budget, peak = isolated(run)
    assert 0.6 * budget.needed <= peak <= budget.needed
    assert budget.strategy == "file_descriptor" and "That fits" in str(budget)


def test_fd_budget_names_the_strategy_that_fits(tally):
    def run():
        limit_files(256)
        dataset, arguments = RECIPES["identity collate"]
        fd_budget(TorchLoader(Images(tally=tally), num_workers=1))
        return fd_budget(TorchLoader(dataset, **arguments)), os.getpid()

    budget, pid = isolated(run)
    assert (budget.limit, budget.strategy) == (256, "file_system") and budget.needed > 640 and pid not in tally.pids()
    assert "worker_cache.DataLoader" in str(budget)
    assert fd_budget(TorchLoader(Images())).needed == 0
