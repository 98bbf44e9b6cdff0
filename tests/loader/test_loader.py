"""Our loader against torch's, and the whole-batch gather."""

import collections
import inspect
import multiprocessing
import os
import random
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import examples
from support import (
    Images,
    Made,
    TorchLoader,
    assert_same,
    cache_warnings,
    damage_sample,
    epoch,
    filled,
    identity,
    image,
    random_state,
    seed_all,
    stand_in_gpu,
    wait_until,
)
from torch.utils.data import Subset, WeightedRandomSampler, default_collate, get_worker_info

from worker_cache import CachedDataset, DataLoader
from worker_cache._batching.maker import BatchMaker
from worker_cache._loader import threads as thread_executor
from worker_cache._system.files import File

Pair = collections.namedtuple("Pair", "image name")
SIZE = 13
GATHERED = {
    "tuple": lambda i: (image(i, 48), i),
    "bare": lambda i: image(i).to(torch.bfloat16),
    "string": lambda i: f"name {i}",
    "channels last": lambda i: (image(i).permute(2, 0, 1), image(i).numpy().T),
    "dict": lambda i: {
        "x": image(i).numpy(),
        "name": "é" * i,
        3: (i / 2, i > 4, np.float32(i), b"b" * i),
        "e": torch.ones(0, 2),
    },
    "named": lambda i: Pair(image(i), [str(i), np.int16(i), torch.tensor(i)]),
}
OTHER = {"mixed": lambda i: (i if i % 5 else i / 2,), "tokens": lambda i: list(range(i, i + 40))}


class LazySampler:
    """Draws from the global generator as it goes, so it shows how far a loader reads ahead."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return (torch.randint(self.size, ()) for _ in range(self.size))

    def __len__(self):
        return self.size


def augment(sample):
    return sample, torch.rand(1), np.random.rand(), random.random()


def reseed(worker_id):
    random.seed(worker_id)


def boxed(samples):
    return {"samples": samples, "draw": torch.rand(2)}


@st.composite
def loader_arguments(draw):
    arguments = {"num_workers": draw(st.sampled_from([0, 1, 2, 2]))}
    if arguments["num_workers"]:
        arguments["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        arguments["persistent_workers"] = draw(st.booleans())
        arguments["worker_init_fn"] = draw(st.sampled_from([None, None, reseed]))
        arguments["timeout"] = draw(st.sampled_from([0, 60]))
    arguments["batch_size"] = draw(st.sampled_from([None, 1, 3, 3, 5, 20]))
    arguments["drop_last"] = arguments["batch_size"] is not None and draw(st.booleans())
    arguments["collate_fn"] = draw(st.sampled_from([None, None, None, boxed]))
    order = draw(st.sampled_from(["plain", "shuffle", "weighted", "lazy", "batches"]))
    if order == "batches":
        arguments.update(batch_size=1, drop_last=False, batch_sampler=[[2, 2, 0], [np.int64(5)], [1, 4]])
    else:
        arguments["shuffle"] = order == "shuffle"
        arguments["sampler"] = {"weighted": WeightedRandomSampler([1] * 6, 9), "lazy": LazySampler(6)}.get(order)
    return arguments


def three_epochs(loader_class, dataset, arguments, own_generator):
    seed_all(7)
    generator = torch.Generator().manual_seed(3) if own_generator else None
    loader = loader_class(dataset, generator=generator, **arguments)
    seen = [len(loader)]
    for number in range(3):
        for step, batch in enumerate(loader):
            seen += [batch, torch.rand(1)]
            # What persistent workers did with the batches after a break is a race, in torch's loader too.
            if number == 1 and step == 1 and not arguments.get("persistent_workers"):
                break
    return seen, random_state(), generator and generator.get_state()


@examples(150)
@given(
    st.sampled_from(sorted({**GATHERED, **OTHER})),
    loader_arguments(),
    st.sampled_from(["uncached", "empty", "half", "full", "full", "earlier run"]),
    st.sampled_from([None, None, None, augment]),
    st.sampled_from(["mmap", "mmap", "lmdb"]),
    st.booleans(),
    st.booleans(),
)
def test_batches_and_random_state_equal_torchs(kind, arguments, state, transform, backend, subset, own_generator):
    make = {**GATHERED, **OTHER}[kind]
    plain = dataset = Made(lambda i: (transform or identity)(make(int(i))), SIZE)
    with CachedDataset(Made(make, SIZE), transform=transform, backend=backend) as cached:
        if state not in ("uncached", "empty"):
            cached.warm(0, indices=range(SIZE // 2 if state == "half" else SIZE), progress=False)
        if state != "uncached":
            dataset = (
                CachedDataset(Made(make, SIZE), transform=transform, backend=backend)
                if state == "earlier run"
                else cached
            )
        if subset:
            plain, dataset = (Subset(each, [12, 0, 3, 3, 7, 1, 9]) for each in (plain, dataset))
        got = three_epochs(DataLoader, dataset, arguments, own_generator)
        assert_same(got, three_epochs(TorchLoader, plain, arguments, own_generator))
        if state == "earlier run":
            (dataset.dataset if subset else dataset).close()


class Sharded(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        for index in range(11) if info is None else range(info.id, 11, info.num_workers):
            yield image(index, 64), torch.rand(1)


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("arguments", [{"batch_size": None}, {"batch_size": 3}, {"batch_size": 3, "drop_last": True}])
def test_iterable_datasets_equal_torchs(workers, arguments):
    def run(loader_class):
        seed_all(0)
        return [*loader_class(Sharded(), num_workers=workers, **arguments)], random_state()

    assert_same(run(DataLoader), run(TorchLoader))


def test_the_arguments_are_torchs_and_wrapping_is_idempotent():
    assert inspect.signature(DataLoader.__init__) == inspect.signature(TorchLoader.__init__)
    first = DataLoader(Images(), collate_fn=identity)
    assert isinstance(first, TorchLoader) and first.collate_fn == identity
    assert DataLoader(Images(), collate_fn=first.collate_fn).collate_fn is first.collate_fn
    nested = DataLoader(Images(2), num_workers=1, collate_fn=lambda samples: len(first.collate_fn(samples)))
    assert list(nested) == [1, 1]
    inside_a_worker = Made(lambda i: [batch.tolist() for batch in DataLoader(range(2), batch_size=2)], 1)
    assert list(DataLoader(inside_a_worker, batch_size=None, num_workers=1)) == [[[0, 1]]]


@pytest.fixture
def no_workers(monkeypatch):
    def refuse(*_):
        raise AssertionError("the slow path was taken")

    return lambda: (
        monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", refuse),
        monkeypatch.setattr(CachedDataset, "_read", refuse),
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", GATHERED)
def test_a_warm_epoch_is_gathered(kind, backend, workers, no_workers):
    plain = Made(GATHERED[kind], SIZE)
    want = list(TorchLoader(Subset(plain, range(1, 12)), batch_size=4, num_workers=workers))
    cached = filled(plain, backend=backend)
    no_workers()
    for _ in range(2):
        assert_same(list(DataLoader(Subset(cached, range(1, 12)), batch_size=4, num_workers=workers)), want)
    assert cached.stats().hits == 22


def test_large_batches_are_gathered_on_threads_in_order(no_workers, monkeypatch):
    cached, threads, read = filled(Images(200, side=128)), set(), BatchMaker.make_from_stored
    no_workers()
    monkeypatch.setattr(thread_executor, "_QUICK_SECONDS", 1e-6)  # so that the machine's speed does not decide
    monkeypatch.setattr(
        BatchMaker, "make_from_stored", lambda *given: threads.add(threading.get_ident()) or read(*given)
    )
    loader = DataLoader(cached, batch_size=16, num_workers=2)
    kept = list(loader)
    kept[0][0].zero_()
    assert epoch(loader, 128) == list(range(200)) == [*range(16), *epoch(kept[1:], 128)]
    assert threads - {threading.get_ident()}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stored", [0, 9, 24])
def test_the_position_counts_the_batches_that_the_loop_has_received(workers, stored):
    cached = CachedDataset(Images())
    cached.warm(0, indices=range(stored), progress=False)
    loader = DataLoader(cached, batch_size=4, num_workers=workers, persistent_workers=workers > 0)
    for _ in range(2):
        batches = iter(loader)
        assert len(batches) == 6 and [loader.state_dict()["position"] for _ in batches] == [1, 2, 3, 4, 5, 0]


def fails_at_two(index):
    return 1 // (index - 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_goes_on_after_an_error(workers):
    batches = iter(DataLoader(CachedDataset(Made(fails_at_two, 4)), num_workers=workers))
    assert [int(next(batches)), int(next(batches))] == [-1, -1]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(map(int, batches)) == [1]


@pytest.mark.parametrize(
    "end", [lambda loader: loader._iterator._shutdown_workers(), lambda loader: setattr(loader, "_iterator", None)]
)
def test_frameworks_can_end_persistent_workers_as_they_end_torchs(end):
    before = set(multiprocessing.active_children())
    loader = DataLoader(Images(), num_workers=2, persistent_workers=True)
    epoch(loader)
    assert len(set(multiprocessing.active_children()) - before) == 2
    end(loader)
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_take_over_at_a_damaged_entry(backend, tally, persistent):
    cached = filled(Images(40, tally), backend=backend, spot_check=False)
    tally.take()
    damage_sample(cached.path, 21)
    loader = DataLoader(cached, batch_size=4, num_workers=2, persistent_workers=persistent)
    with cache_warnings() as found:
        assert epoch(loader) == epoch(loader) == list(range(40))
    assert os.getpid() not in tally.pids() and tally.take() == [21]
    assert len(found) == 1 and "sample 21" in str(found[0])
    assert (cached.stats().hits, cached.stats().misses) == (79, 1)


def test_a_file_that_is_cut_and_regrown_between_epochs(cache_dir):
    cached = filled(Images(40), cache_dir)
    loader = DataLoader(cached, batch_size=4, num_workers=2)
    epoch(loader)
    size = (cached.path / "data").stat().st_size
    with cache_warnings():
        os.truncate(cached.path / "data", size // 2 + 100)
        cached.__getitems__(range(39, -1, -1))
        assert epoch(loader) == list(range(40))
        os.truncate(cached.path / "data", 10)
        assert epoch(loader) == list(range(40))


def add_transform(worker_id):
    get_worker_info().dataset.transform = lambda sample: -1


def test_a_worker_init_fn_that_changes_the_samples_keeps_its_workers():
    loader = DataLoader(filled(Images(4)), batch_size=4, num_workers=1, worker_init_fn=add_transform)
    assert next(iter(loader)).tolist() == [-1] * 4


def test_a_users_collation_rule_is_honoured(monkeypatch):
    rules = torch.utils.data._utils.collate.default_collate_fn_map
    loader = DataLoader(filled(Images(4)), batch_size=4)
    assert next(iter(loader))[1].tolist() == [0, 1, 2, 3]
    monkeypatch.setitem(rules, int, lambda batch, collate_fn_map: sum(batch))
    assert next(iter(loader))[1] == 6


@pytest.mark.parametrize("workers", [0, 2])
def test_ragged_samples_and_bad_indices_fail_as_in_torch(workers):
    with pytest.raises(RuntimeError, match=r"equal size|resize"):
        list(DataLoader(filled(Made(torch.ones)), batch_size=4, num_workers=workers))
    with pytest.raises(IndexError):
        list(DataLoader(filled(Images(4)), sampler=[0, 1, 9], num_workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("transform", [None, identity])
def test_pin_memory_reaches_every_tensor(monkeypatch, workers, transform):
    cached = filled(Images(40, side=128), transform=transform)
    if not torch.cuda.is_available():
        stand_in_gpu(monkeypatch, lambda tensor: setattr(tensor, "pinned", pinner()))
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: hasattr(self, "pinned"))
    batches = list(DataLoader(cached, batch_size=4, num_workers=workers, pin_memory=True))
    assert all(field.is_pinned() for batch in batches for field in batch)
    assert epoch(batches, 128) == list(range(40))
    if workers and not torch.cuda.is_available():
        assert {field.pinned for batch in batches for field in batch} == {(False, 1)}


def pinner():
    return threading.current_thread() is threading.main_thread(), torch.get_num_threads()


def first_is_slow(index):
    time.sleep(1.5 if index == 0 else 0)
    return index


def test_in_order_and_timeout():
    order = [int(batch) for batch in DataLoader(Made(first_is_slow), num_workers=2, in_order=False)]
    assert order[0] != 0 and sorted(order) == list(range(8))
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(Made(first_is_slow), num_workers=1, timeout=0.2))


class Transforms:
    """Large outputs: fresh, in a reused buffer, seen by NumPy, in a reused dict, changed later, or of mixed dtypes."""

    def __init__(self, kind):
        self.kind, self.buffer, self.kept = kind, torch.zeros(3, 64, 64), {}

    def __call__(self, sample):
        fresh = sample[0].float()
        if self.kind == "buffer":
            return self.buffer.copy_(fresh)[:], sample[1]
        if self.kind == "dict":
            self.kept["image"] = fresh
            return self.kept
        if self.kind in ("previous", "alias", "numpy"):
            self.buffer += 1
            self.buffer = {"previous": identity, "alias": torch.detach, "numpy": torch.Tensor.numpy}[self.kind](fresh)
        if self.kind == "dtypes" and sample[1] % 2:
            fresh = fresh.double()
        return {"image": fresh.permute(1, 2, 0).clone(), "label": sample[1]} if self.kind == "fresh" else (fresh, 1)


@pytest.mark.parametrize("kind", ["fresh", "buffer", "dict", "previous", "alias", "numpy", "dtypes"])
def test_large_transformed_samples_equal_torchs(kind):
    dataset = Subset(filled(Images(30, side=64), transform=Transforms(kind)), range(1, 28))
    assert_same(*(list(loader(dataset, batch_size=4, num_workers=1)) for loader in (DataLoader, TorchLoader)))


def test_a_collate_function_may_keep_what_it_stacks():
    kept = []

    def with_previous(samples):
        kept.append(default_collate(samples))
        return kept[0]

    loader = DataLoader(Images(24, side=64), batch_size=4, num_workers=1, collate_fn=with_previous)
    assert epoch(loader, 64) == [0, 1, 2, 3] * 6


@pytest.mark.parametrize("transform", [None, identity], ids=["gathered", "through workers"])
def test_the_disk_is_asked_for_exactly_the_coming_records(monkeypatch, transform):
    cached, order, asked = filled(Images(40), transform=transform), [31, 2, 17, 8], []
    monkeypatch.setattr(File, "will_need", lambda self, *extent: asked.append(extent))
    assert epoch(DataLoader(cached, batch_size=4, sampler=order, num_workers=1)) == order
    wait_until(lambda: len(asked) >= len(order), timeout=10)
    size = (cached.path / "data").stat().st_size // 40
    assert asked == [(index * size, size) for index in order]
