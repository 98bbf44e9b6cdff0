import os
import signal

import numpy as np
import pytest
import torch
from support import START_METHODS, Child, Images, Made, Tally, random_state, read_all, seed_all, wait_until

from worker_cache import CachedDataset


@pytest.mark.parametrize("method", START_METHODS)
def test_warm_decodes_only_what_is_missing_and_only_in_workers(backend, tally, method):
    dataset = CachedDataset(Images(40, tally), backend=backend, spot_check=False)
    assert dataset.warm(2, indices=np.arange(0, 40, 4), progress=False).entries == 10
    tally.take()
    state = random_state()
    assert dataset.warm(2, progress=False, multiprocessing_context=method).complete
    assert os.getpid() not in tally.pids() and random_state() == state
    assert sorted(tally.take()) == [index for index in range(40) if index % 4]
    dataset.warm(progress=False)
    read_all(dataset)
    assert tally.take() == []


def test_the_default_is_a_worker_for_each_usable_cpu(tally):
    def warm():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        CachedDataset(Images(20, tally, delay=0.005)).warm(progress=False)

    Child(warm).result()
    assert len(tally.pids()) == 1


def test_the_bar_shows_rate_bytes_and_time_left(capsys, monkeypatch):
    CachedDataset(Images(30, delay=0.01)).warm(2)
    bar = capsys.readouterr().err
    assert "30/30" in bar and "samples/s" in bar and "kB" in bar and "<00:00" in bar
    monkeypatch.setenv("LOCAL_RANK", "1")
    CachedDataset(Images(5)).warm(0)
    assert capsys.readouterr().err == ""


def test_ctrl_c_keeps_what_is_done(backend, cache_dir, tally):
    def warm():
        # A shell starts its background jobs with Ctrl-C ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            CachedDataset(Images(300, tally, delay=0.01), cache_dir, backend=backend, spot_check=False).warm(
                2, progress=False
            )

    child = Child(warm)
    wait_until(lambda: len(tally.rows()) > 30)
    os.killpg(child.pid, signal.SIGINT)
    child.result()
    dataset = CachedDataset(Images(300, tally, delay=0.01), cache_dir, backend=backend, spot_check=False)
    assert 28 <= dataset.stats().entries < 300
    assert dataset.warm(4, progress=False).complete and len(tally.take()) <= 302


def broken_header(index):
    if index == 5:
        raise ValueError("bad header")
    return index


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failing_sample_is_named_with_the_users_traceback(workers):
    dataset = CachedDataset(Made(broken_header))
    with pytest.raises(ValueError, match=r"(?s)sample 5.*in broken_header.*bad header"):
        dataset.warm(workers, progress=False)


class NeedsHandle(Images):
    def __getitem__(self, index):
        self.handle.write("")
        return super().__getitem__(index)


def open_handle(worker_id):
    torch.utils.data.get_worker_info().dataset.handle = open(os.devnull, "w")  # noqa: SIM115


def test_worker_init_fn_finds_the_dataset():
    dataset = CachedDataset(NeedsHandle())
    assert dataset.estimate(2, worker_init_fn=open_handle).size > 0
    assert dataset.warm(2, worker_init_fn=open_handle, progress=False).complete


@pytest.mark.filterwarnings("ignore:.*Nothing is cached")
def test_warm_without_workers_leaves_the_generators_alone():
    seed_all(1)
    state = random_state()
    CachedDataset(Made(lambda i: torch.rand(1).item() + np.random.rand())).warm(0, progress=False)
    assert random_state() == state


SHAPES = {
    "small": lambda i: (np.zeros(100, np.uint8), i),
    "medium": lambda i: (np.zeros(900, np.uint8), i),
    "large": lambda i: (np.zeros(9000, np.uint8), i),
    "ragged": lambda i: np.zeros(int(np.random.default_rng(i).uniform(1000, 8000)), np.float32),
    "sorted": lambda i: np.zeros(10 * i, np.uint8),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_estimate_is_within_a_fifth(backend, shape):
    dataset = CachedDataset(Made(SHAPES[shape], 4000 if shape == "small" else 1500), backend=backend)
    estimate = dataset.estimate(0)
    assert dataset.stats().entries == 0 and estimate.seconds > 0 and str(estimate).startswith("about ")
    assert estimate.size == pytest.approx(dataset.warm(0, progress=False).size, rel=0.2)


def test_the_estimate_decodes_a_few_samples_in_a_worker(tmp_path):
    tally = Tally(tmp_path / "tally")
    estimate = CachedDataset(Images(1000, tally, delay=0.01)).estimate(1)
    assert os.getpid() not in tally.pids() and len(tally.take()) == 16 and estimate.seconds >= 10


def test_bad_arguments():
    with pytest.raises(ValueError, match="num_workers=-1"):
        CachedDataset(Images()).warm(-1)

    class Unsized:
        def __getitem__(self, name):
            return name

    with pytest.raises(TypeError, match="indices="):
        CachedDataset(Unsized()).warm()
    assert CachedDataset(Unsized()).warm(0, indices=["a", "b"], progress=False).entries == 2
