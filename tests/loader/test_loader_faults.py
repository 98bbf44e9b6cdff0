"""Our loader against torch's when an error, a stall, a Ctrl-C or a fork strikes, on each of its executors."""

import contextlib
import gc
import inspect
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
from multiprocessing.process import BaseProcess

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import examples
from support import (
    Images,
    Made,
    Stream,
    TorchLoader,
    assert_same,
    filled,
    identity,
    image,
    isolated,
    stand_in_gpu,
    wait_until,
)
from torch.utils.data import ConcatDataset, default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torchvision.transforms import v2

from worker_cache import CachedDataset, CachedIterableDataset, DataLoader, prefetch

LENGTH, SIDE = 16, 160
#: It is fused, and leaves the pixels as they are.
NO_FLIP = v2.RandomHorizontalFlip(0)


def images():
    return Images(LENGTH, side=SIDE)


def half_filled():
    dataset = CachedDataset(images(), max_size=LENGTH // 2 * 3 * SIDE * SIDE)
    for index in range(LENGTH // 2 - 2):
        dataset[index]
    return dataset


def replayed():
    stream = CachedIterableDataset(Stream(LENGTH))
    list(stream)
    return stream


#: By name, a dataset and the loader's arguments. A timeout keeps even quick batches on threads.
EXECUTORS = {
    "inline": (lambda: filled(images()), {}),
    "inline, with a transform": (lambda: filled(images(), transform=identity, backend="lmdb"), {}),
    "inline, filling": (lambda: CachedDataset(images()), {}),
    "inline, filling LMDB": (lambda: CachedDataset(images(), backend="lmdb"), {}),
    "inline, a stream": (replayed, {}),
    "inline, fused": (lambda: filled(images(), transform=NO_FLIP, fuse=True), {}),
    "threads": (lambda: filled(images()), {"num_workers": 2, "timeout": 60}),
    "threads, fused": (lambda: filled(images(), transform=NO_FLIP, fuse=True), {"num_workers": 2, "timeout": 60}),
    "threads, shards": (
        lambda: ConcatDataset([filled(Images(length, side=SIDE), backend="lmdb") for length in (3, 4, 9)]),
        {"num_workers": 2, "timeout": 60},
    ),
    "threads, then workers": (half_filled, {"num_workers": 1}),
    "workers": (lambda: filled(images(), transform=identity), {"num_workers": 2}),
    "workers, persistent": (images, {"num_workers": 1, "persistent_workers": True}),
}
each_executor = pytest.mark.parametrize("executor", EXECUTORS)
pytestmark = pytest.mark.filterwarnings("ignore:.*is full", "ignore:.*in the same order in every epoch")


def new_loader(executor):
    make, options = EXECUTORS[executor]
    return DataLoader(make(), batch_size=4, **options)


def torchs_epoch(loader):
    parts = getattr(loader.dataset, "datasets", [loader.dataset])
    plain = [getattr(part, "dataset", part) for part in parts]
    return list(TorchLoader(plain[0] if len(plain) == 1 else ConcatDataset(plain), batch_size=4))


class Moments:
    """Counts the points at which this thread would handle a signal, and calls `strike` at one of them."""

    def __init__(self, number=0, strike=None):
        self.count, self.number, self.strike, self.place, self.pid = 0, number, strike, None, os.getpid()

    def __call__(self, frame, event, _):
        # A generator that is being closed handles no signal before its `except` clause.
        is_call = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (is_call or event == "c_return") and os.getpid() == self.pid:
            self.count += 1
            if self.count == self.number:
                callers = traceback.extract_stack(frame, limit=12)
                self.place = " > ".join(f"{os.path.basename(each.filename)}:{each.lineno}" for each in callers)
                self.strike()

    def during_an_epoch(self, loader):
        try:
            sys.setprofile(self)
            return [[field.clone() for field in batch] for batch in loader]
        finally:
            sys.setprofile(None)


def trials(executor, count):
    """Loaders in the same state, each with a seeded moment of its next epoch, and the batches that torch gives."""
    is_first_epoch = "filling" in executor
    loader = new_loader(executor)
    want = torchs_epoch(loader)
    if not is_first_epoch:
        list(loader)
    (whole := Moments()).during_an_epoch(loader)
    count = count * settings.default.max_examples // 25
    for number in random.Random(0).sample(range(1, whole.count), min(count, whole.count - 1)):
        if is_first_epoch:
            loader.dataset.clear()
            loader = new_loader(executor)
        yield loader, number, want


def on_another_thread(function):
    """Its result in a list, if it has one in time. A lock that this thread has kept would not stop this thread."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(30)
    return results


@each_executor
@pytest.mark.hypothesis  # so that the soak tries more moments
def test_a_ctrl_c_reaches_the_loop_and_leaves_the_loader_whole(executor):
    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gc.disable()  # or the finalizers of other libraries would run at any moment
        struck = 0
        for loader, number, want in trials(executor, 12 if "workers" in executor else 50):
            moments = Moments(number, lambda: signal.raise_signal(signal.SIGINT))
            with contextlib.suppress(KeyboardInterrupt):
                moments.during_an_epoch(loader)
                assert moments.place is None, f"a Ctrl-C was lost in {moments.place}"
            struck += moments.place is not None
            epochs = on_another_thread(lambda loader=loader: list(loader))
            assert epochs, f"after a Ctrl-C in {moments.place}, the next epoch fails or hangs"
            assert_same(epochs[0], want)
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert struck > 5

    isolated(run, timeout=170)


def test_a_ctrl_c_at_any_moment_leaves_prefetch_whole():
    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gc.disable()
        want = [[torch.tensor(number)] for number in range(4)]
        ahead = prefetch(want, 1)
        (whole := Moments()).during_an_epoch(ahead)
        for number in range(1, whole.count):
            moments = Moments(number, lambda: signal.raise_signal(signal.SIGINT))
            with contextlib.suppress(KeyboardInterrupt):
                moments.during_an_epoch(ahead)
                assert moments.place is None, f"a Ctrl-C was lost in {moments.place}"
            assert on_another_thread(lambda: list(ahead)) == [want], f"after a Ctrl-C in {moments.place}"

    isolated(run)


@each_executor
@pytest.mark.hypothesis
def test_a_child_that_is_forked_at_any_moment_can_use_the_loader(executor):
    def run():
        for loader, number, want in trials(executor, 2 if "workers" in executor else 5):
            child = multiprocessing.get_context("fork").Process(
                target=lambda loader=loader, want=want: assert_same(list(loader), want)
            )
            forker = threading.Thread(target=child.start)
            # The fork has to wait if this thread holds one of our locks.
            moments = Moments(number, lambda forker=forker: (forker.start(), forker.join(0.2)))
            assert_same(moments.during_an_epoch(loader), want)
            if moments.place is not None:
                forker.join(30)
                child.join(30)
                assert child.exitcode == 0, f"the child that was forked in {moments.place} has failed, or it hangs"

    isolated(run, timeout=170)


@each_executor
def test_a_forked_child_goes_on_with_its_parents_epoch_unless_workers_have_it(executor):
    loader = new_loader(executor)
    want = torchs_epoch(loader)
    batches = iter(loader)
    next(batches)

    def rest():
        if not batches._workers:
            return assert_same(list(batches), want[1:])
        with pytest.raises(RuntimeError, match="belong to the parent"):
            next(batches)

    isolated(rest)
    assert_same(list(batches), want[1:])


class Failing:
    """Raises for some samples, in one of the places where a loader runs code that is not its own."""

    def __init__(self, place, indices):
        self.place, self.indices = place, indices

    def check(self, place, *indices):
        if place == self.place and (bad := self.indices.intersection(indices)):
            raise ArithmeticError(f"sample {min(bad)} is bad")

    def decode(self, index):
        self.check("decode", index)
        return image(index), index

    def transform(self, sample):
        self.check("transform", sample[1])
        return sample

    def collate(self, samples):
        self.check("collate", *(label for _, label in samples))
        return default_collate(samples)

    def pin(self, tensor):
        self.check("pin", *(tensor.tolist() if tensor.ndim == 1 else ()))


def outcomes(loader):
    batches, seen = iter(loader), []
    while len(seen) <= len(loader):
        try:
            seen.append(next(batches))
        except StopIteration:
            break
        except ArithmeticError as error:
            seen.append(str(error).strip().endswith("is bad"))
    return seen


@examples(100)
@given(
    st.sampled_from(["decode", "transform", "collate", "pin"]),
    st.frozensets(st.integers(0, LENGTH - 1), min_size=1, max_size=3),
    st.sampled_from([0, LENGTH // 2, LENGTH, LENGTH]),
    st.sampled_from([{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True, "timeout": 60}]),
    st.booleans(),
)
def test_an_error_takes_the_place_of_its_batch_and_the_epoch_goes_on(place, indices, stored, options, fuse):
    failing = Failing(place, indices)
    transform = failing.transform if place == "transform" else NO_FLIP if fuse else None
    options = {**options, "collate_fn": failing.collate if place == "collate" else None, "pin_memory": place == "pin"}
    plain = Made(lambda index: failing.transform(failing.decode(index)), LENGTH)
    with CachedDataset(Made(failing.decode, LENGTH), transform=transform, fuse=fuse) as cached:
        for index in range(stored):
            with contextlib.suppress(ArithmeticError):
                cached[index]
        with pytest.MonkeyPatch.context() as monkeypatch:
            if place == "pin":
                stand_in_gpu(monkeypatch, failing.pin)
            ours, theirs = DataLoader(cached, 3, **options), TorchLoader(plain, 3, **options)
            for _ in range(2):
                assert_same(outcomes(ours), outcomes(theirs))
            # Left to the collector, as they are after an error, torch takes five seconds to end each worker.
            for loader in (ours, theirs) if options.get("persistent_workers") else ():
                loader._iterator._shutdown_workers()


class Stall:
    """As `source_files` or inside a decode, it stands for a network mount that has stopped answering."""

    def __init__(self, path):
        self.path = path

    def __call__(self, index):
        while index == 9 and os.path.exists(self.path):
            time.sleep(0.01)
        return __file__


@pytest.mark.parametrize("route", ["gather", "fused", "workers", "uncached"])
def test_a_stall_times_out_and_its_batch_comes_when_it_is_over(route, tmp_path):
    stall = Stall(str(tmp_path / "stalled"))
    transform = {"fused": NO_FLIP, "workers": identity}.get(route)
    dataset = filled(Images(LENGTH), transform=transform, fuse=route == "fused", source_files=stall)
    list(DataLoader(dataset, 4))  # this compiles
    if route == "uncached":
        dataset = Made(lambda index: stall(index) and (image(index), index), LENGTH)
    loader = DataLoader(dataset, 4, num_workers=1, timeout=2)
    open(stall.path, "w").close()
    batches = iter(loader)
    got = list(itertools.islice(batches, 2))
    with pytest.raises(RuntimeError, match="DataLoader timed out after 2 seconds"):
        next(batches)
    assert loader.state_dict()["position"] == 2
    os.remove(stall.path)
    assert_same([*got, *batches], list(TorchLoader(Images(LENGTH), 4)))
    assert loader.stats().route == route.replace("uncached", "workers")


@each_executor
def test_the_iterator_has_what_trainers_use_on_torchs(executor):
    others = set(multiprocessing.active_children())
    batches = iter(new_loader(executor))
    next(batches)
    assert isinstance(batches, _BaseDataLoaderIter) and batches._num_yielded == 1
    assert set(batches._workers) == set(multiprocessing.active_children()) - others
    assert bool(batches._workers) == executor.startswith("workers")
    batches._shutdown_workers()
    assert list(batches) == [] and set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_cleanly_as_soon_as_their_iterator_and_loader_are_dropped(persistent):
    def run():
        gc.disable()
        loader = DataLoader(Images(), 2, num_workers=2, persistent_workers=persistent)
        batches = iter(loader)
        workers = batches._workers
        next(batches)
        del batches, loader
        return [worker.exitcode for worker in workers]

    assert isolated(run) == [0, 0]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
def test_workers_end_cleanly_when_the_collector_finds_their_loader(monkeypatch, persistent, pinned):
    """A worker's error leaves the loader in a cycle. Here one worker has had a task and the other has not."""

    def run():
        gc.disable()
        mishaps = []
        monkeypatch.setattr(threading, "excepthook", lambda raised: mishaps.append(repr(raised.exc_value)))
        monkeypatch.setattr(BaseProcess, "terminate", lambda worker: mishaps.append("a worker had to be terminated"))
        stand_in_gpu(monkeypatch, identity)
        options = {"num_workers": 2, "persistent_workers": persistent, "pin_memory": pinned}
        batches = iter(DataLoader(Images(4), sampler=[9], **options))
        workers = batches._workers
        with contextlib.suppress(IndexError):
            next(batches)
        del batches
        gc.collect()
        wait_until(lambda: not any(thread.name == "QueueFeederThread" for thread in threading.enumerate()))
        return mishaps, [worker.exitcode for worker in workers]

    assert isolated(run) == ([], [0, 0])


def test_a_ctrl_c_while_a_worker_is_given_its_indices_leaves_no_lock_held():
    def interrupt(frame, event, _):
        if event == "c_return" and frame.f_code is threading.Condition.__enter__.__code__:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        batches = iter(DataLoader(Images(), 2, num_workers=1))
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(interrupt)
            next(batches)
        return on_another_thread(batches._shutdown_workers)

    assert isolated(run) == [None]


class TooLong(Stream):
    def __len__(self):
        return 5


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_a_stream_that_yields_more_than_its_length_is_reported(options):
    loader = DataLoader(TooLong(8), batch_size=None, **options)
    list(loader)
    len(loader)
    with pytest.warns(UserWarning, match="was reported to be 5"):
        assert len(list(iter(loader))) == 8
