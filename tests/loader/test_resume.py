"""A loader that is resumed from its state gives what the unbroken one would have."""

import io
import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import examples
from support import Images, Made, Stream, assert_same, cache_warnings, filled, identity, python, seed_all
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision.transforms import v2

from worker_cache import CachedDataset, CachedIterableDataset, DataLoader, NodeLocalSampler

LENGTH = 22


class Shuffler:
    """Draws its order at once, and counts its own epochs."""

    def __init__(self, kind):
        self.kind, self.epoch, self.rng = kind, 0, np.random.default_rng(5)

    def __len__(self):
        return LENGTH

    def __iter__(self):
        self.epoch += 1
        order = list(range(LENGTH))
        {"python": random, "own": self.rng, "epoch": random.Random(self.epoch)}[self.kind].shuffle(order)
        yield from order


class Lazy:
    def __len__(self):
        return LENGTH

    def __iter__(self):
        return (int(torch.randint(LENGTH, ())) for _ in range(LENGTH))


SAMPLERS = {
    "in order": dict,
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(torch.initial_seed())},
    "replacement": lambda: {"sampler": RandomSampler(range(LENGTH), replacement=True)},
    "weighted": lambda: {"sampler": WeightedRandomSampler(range(1, LENGTH + 1), LENGTH)},
    "subset": lambda: {"sampler": SubsetRandomSampler(range(LENGTH), torch.Generator().manual_seed(3))},
    "distributed": lambda: {"sampler": DistributedSampler(range(LENGTH), 2, 1)},
    "node local": lambda: {"sampler": NodeLocalSampler(range(LENGTH))},
    "lazy": lambda: {"sampler": Lazy()},
    "own generator": lambda: {"sampler": Shuffler("own")},
    "python's generator": lambda: {"sampler": Shuffler("python")},
    "counts its epochs": lambda: {"sampler": Shuffler("epoch")},
    "list": lambda: {"sampler": list(range(LENGTH))[::-1]},
}


def saved(state):
    """The state after a trip through a checkpoint."""
    file = io.BytesIO()
    torch.save(state, file)
    assert file.tell() < 50_000
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def endless(loader, epoch):
    """Batches through any number of epochs."""
    for number in itertools.count(epoch):
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(number)
        yield from loader


def broken_run(make_loaders, stops, total, *, same_seed=False):
    """The first `total` batches, with a new loader in a newly seeded program after each of the stops."""
    batches, state = [], None
    for number, (make, stop) in enumerate(zip(make_loaders, [*stops, total], strict=False)):
        seed_all(0 if same_seed else number * 99)
        loader = make()
        if state is not None:
            loader.load_state_dict(state)
        batches += itertools.islice(endless(loader, len(batches) // len(loader)), stop - len(batches))
        state = saved(loader.state_dict())
    return batches


@examples(120)
@given(
    st.sampled_from(sorted(SAMPLERS)),
    st.sampled_from(["gather", "fused", "transformed"]),
    st.lists(st.integers(0, 12), min_size=1, max_size=2).map(sorted),
    st.lists(st.integers(0, 2), min_size=3, max_size=3),
    st.booleans(),
)
def test_any_breaks_and_worker_counts_give_the_unbroken_run(sampler, route, stops, workers, drop_last):
    transform = {"gather": None, "fused": v2.RandomCrop(8, padding=3), "transformed": identity}[route]
    with filled(Images(LENGTH), transform=transform, fuse=route == "fused") as dataset:

        def maker(count):
            return lambda: DataLoader(dataset, 4, num_workers=count, drop_last=drop_last, **SAMPLERS[sampler]())

        assert_same(broken_run(map(maker, workers), stops, 15), broken_run([maker(workers[0])], [], 15))


def with_draws(sample):
    return *sample, torch.randint(1 << 50, ()), np.random.randint(1 << 50), random.getrandbits(50)


def half_filled(source, **options):
    dataset = CachedDataset(source, max_size=LENGTH // 2 * 3 * source.side**2, **options)
    with cache_warnings():
        dataset.warm(0, progress=False)
    return dataset


CROP = v2.RandomCrop(8, padding=3)
ROUTES = {
    "gather": lambda: filled(Images(LENGTH)),
    "fused": lambda: filled(Images(LENGTH), transform=CROP, fuse=True),
    "fused, half stored": lambda: half_filled(Images(LENGTH, side=64), transform=CROP, fuse=True),
    "draws in a transform": lambda: filled(Images(LENGTH), transform=with_draws),
    "draws, live": lambda: CachedDataset(Made(lambda index: with_draws((0, int(index))), LENGTH)),
    "draws, uncached": lambda: Made(lambda index: with_draws((0, int(index))), LENGTH),
}


@pytest.mark.timeout(600)
@examples(240)
@given(
    st.sampled_from(sorted(SAMPLERS)),
    st.sampled_from(sorted(ROUTES)),
    st.lists(st.integers(0, 14), min_size=1, max_size=3).map(sorted),
    st.sampled_from([(0, False), (1, False), (2, False), (1, True), (2, True)]),
    st.booleans(),
)
def test_a_resumed_run_has_the_same_order_and_fused_batches_and_no_draw_twice(
    sampler, route, stops, workers, same_seed
):
    dataset = ROUTES[route]()

    def make():
        return DataLoader(dataset, 4, num_workers=workers[0], persistent_workers=workers[1], **SAMPLERS[sampler]())

    with cache_warnings() as warned:
        got, want = broken_run([make] * 4, stops, 20, same_seed=same_seed), broken_run([make], [], 20)
    # With no workers, random steps take turns with this sampler, so its earlier draws cannot be made again.
    assert "sampler" not in str(warned) or (sampler, route[:5], workers[0]) == ("lazy", "draws", 0)
    if route.startswith("draws"):
        if "sampler" not in str(warned):
            assert_same([batch[1] for batch in got], [batch[1] for batch in want])
        for generator in (2, 3, 4):
            draws = torch.cat([batch[generator] for batch in got]).tolist()
            assert len(set(draws)) == len(draws)
    else:
        assert_same(got, want)


@pytest.mark.filterwarnings("ignore:.*Nothing is cached")
@pytest.mark.parametrize("stop", [2, 6])
def test_no_draw_is_repeated_before_the_new_run_has_seen_that_its_dataset_draws(stop):
    def make():
        return DataLoader(ROUTES["draws, live"](), 4)

    got = broken_run([make] * 2, [stop], 12, same_seed=True)
    for generator in (2, 3, 4):
        draws = torch.cat([batch[generator] for batch in got]).tolist()
        assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("kind", ["python", "epoch"])
def test_samplers_with_generators_and_epochs_of_their_own(kind):
    def make():
        return DataLoader(range(LENGTH), batch_sampler=BatchSampler(Shuffler(kind), 4, False))

    assert_same(broken_run([make, make], [8], 12), broken_run([make], [], 12))


def test_skipped_samples_are_not_read_and_the_programs_generator_is_left_alone(tally):
    first = DataLoader(Images(LENGTH, tally), 4, shuffle=True)
    seen = torch.cat([labels for _, labels in itertools.islice(first, 3)]).tolist()
    second = DataLoader(Images(LENGTH, tally), 4, shuffle=True)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    tally.take()
    before = torch.manual_seed(7).get_state()
    iter(second)  # Lightning may make an iterator that it never uses
    assert sorted(seen + torch.cat([labels for _, labels in second]).tolist()) == list(range(LENGTH))
    assert len(tally.take()) == LENGTH - 12 and torch.equal(torch.get_rng_state(), before)


def test_one_ranks_state_serves_another_with_its_fused_draws(monkeypatch):
    dataset = filled(Images(LENGTH), transform=v2.RandomCrop(8, padding=3), fuse=True)
    monkeypatch.setenv("WORLD_SIZE", "2")

    def loader_of(rank):
        monkeypatch.setenv("RANK", str(rank))
        torch.seed()
        return DataLoader(dataset, 2, sampler=DistributedSampler(dataset, 2, rank))

    first = loader_of(0)
    list(itertools.islice(endless(first, 0), 8))
    state = first.state_dict()
    want = list(itertools.islice(endless(loader_of(1), 0), 15))
    resumed = loader_of(1)
    resumed.load_state_dict(state)
    assert_same(list(itertools.islice(endless(resumed, 1), 7)), want[8:])


def test_a_state_that_does_not_fit_is_refused():
    loader = DataLoader(range(40), 4)
    next(iter(loader))
    for other, message in (
        (DataLoader(range(41), 4), "dataset length of 40, and this loader has 41"),
        (DataLoader(range(40), 5), "batch size of 4, and this loader has 5"),
        (DataLoader(range(40), 4, sampler=DistributedSampler(range(40), 2, 0)), "number of ranks of 1"),
    ):
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="not the state of"):
        loader.load_state_dict({"position": 3})
    list(loader)
    other = DataLoader(range(40), 5)
    with cache_warnings() as warned:
        other.load_state_dict(loader.state_dict())
    assert "nothing is lost" in str(warned) and len(list(other)) == 8


def test_a_sampler_that_cannot_repeat_itself_is_reported():
    class Unseeded(Lazy):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(LENGTH).tolist())

    first, second = (DataLoader(range(LENGTH), 8, sampler=Unseeded()) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with cache_warnings() as warned:
        list(second)
    assert "has not repeated the order" in str(warned)


def test_a_batch_that_raised_counts_as_received_and_a_later_epoch_starts_afresh():
    first = DataLoader(Made(lambda index: 1 / index), 2, sampler=DistributedSampler(range(8), 1, 0, shuffle=False))
    with pytest.raises(ZeroDivisionError):
        next(iter(first))
    second = DataLoader(range(8), 2, sampler=DistributedSampler(range(8), 1, 0, shuffle=False))
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 3
    second.load_state_dict(first.state_dict())
    second.sampler.set_epoch(1)
    assert len(list(second)) == 4


@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize(("workers", "stop"), [(0, 0), (0, 3), (2, 1), (2, 4), (3, 5), (3, 7)])
@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_shuffled_replay_resumes(loader, workers, stop, cache_dir, tally):
    def make():
        return loader(CachedIterableDataset(Stream(19, tally), cache_dir, shuffle=True), 3, num_workers=workers)

    first = make()
    list(first)
    batches = iter(first)
    list(itertools.islice(batches, stop))
    state = pickle.loads(pickle.dumps(first.state_dict()))
    want = list(batches)
    tally.take()
    second = make()
    second.load_state_dict(state)
    got = list(second)
    # After the last batch, our loader starts a new epoch, and torchdata's has an empty one first.
    if loader is DataLoader and stop in (0, 7):
        assert len(got) == 7
    else:
        assert_same(got, want)
    assert len(tally.take()) <= 2
    assert sorted(torch.cat([labels for _, labels in second]).tolist()) == list(range(19))


def test_a_replay_resumes_twice_and_with_another_worker_count(cache_dir):
    def make(workers):
        return DataLoader(CachedIterableDataset(Stream(19), cache_dir, shuffle=True), 3, num_workers=workers)

    loader, seen = make(2), []
    list(loader)
    for workers, count in ((0, 3), (1, 2)):
        seen += itertools.islice(loader, count)
        state, loader = saved(loader.state_dict()), make(workers)
        loader.load_state_dict(state)
    assert sorted(torch.cat([labels for _, labels in [*seen, *loader]]).tolist()) == list(range(19))


@pytest.mark.parametrize("wrap", [identity, CachedIterableDataset])
def test_a_stream_with_no_recording_says_that_it_starts_again(wrap):
    first, second = (DataLoader(wrap(Stream(12)), 3) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with cache_warnings() as warned:
        assert len(list(second)) == 4
    assert "cannot resume at batch 1" in str(warned)


class Resumable(IterableDataset):
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while self.position < 20:
            self.position += 1
            yield self.position - 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_stream_that_resumes_by_itself_leaves_no_partial_recording(workers, cache_dir):
    def make():
        return StatefulDataLoader(CachedIterableDataset(Resumable(), cache_dir, shuffle=True), 2, num_workers=workers)

    first = make()
    list(itertools.islice(first, 2))
    state = first.state_dict()
    del first
    second = make()
    second.load_state_dict(state)
    assert torch.cat(list(second)).tolist() == list(range(4, 20))
    for _ in range(2):
        assert sorted(torch.cat(list(make())).tolist()) == list(range(20))


LIGHTNING = """
    import os, signal, sys
    import lightning, torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from worker_cache import CachedDataset, DataLoader

    log, fatal_step, checkpoint = sys.argv[1], int(sys.argv[2]), sys.argv[3] or None

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            if self.global_step == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            with open(f"{log}{self.global_rank}", "a") as file:
                print(self.current_epoch, batch.tolist(), file=file)
            return self.layer(batch[:, None].float()).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    saving = ModelCheckpoint(log + "-checkpoints", "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=saving, **quiet)
    loader = DataLoader(CachedDataset(list(range(40)), "cache"), batch_size=4, shuffle=True, num_workers=1)
    if __name__ == "__main__":
        trainer.fit(Model(), loader, ckpt_path=checkpoint)
"""


@pytest.mark.soak
@pytest.mark.timeout(400)
def test_a_killed_lightning_run_of_two_ranks_goes_on_where_it_was(tmp_path):
    def run(log, fatal_step=-1, checkpoint=""):
        python(tmp_path, LIGHTNING, log, fatal_step, checkpoint, check=fatal_step < 0, GLOO_SOCKET_IFNAME="lo")
        return [(tmp_path / f"{log}{rank}").read_text().splitlines() for rank in range(2)]

    whole = run("whole")
    assert [len(steps) for steps in run("broken", fatal_step=7)] == [7, 7]
    assert run("broken", checkpoint="broken-checkpoints/step=7.ckpt") == whole
    assert run("at the end", checkpoint="whole-checkpoints/step=5.ckpt") == [steps[5:] for steps in whole]

    # Release 0.1.0 saved no state for its loader.
    old = torch.load(tmp_path / "whole-checkpoints/step=7.ckpt")
    old["loops"]["fit_loop"]["state_dict"].pop("combined_loader")
    torch.save(old, tmp_path / "old.ckpt")
    assert [len(steps) for steps in run("old", checkpoint="old.ckpt")] == [8, 8]


def test_a_look_at_one_batch_does_not_move_the_saved_position():
    loader = DataLoader(range(LENGTH), 2)
    batches = iter(loader)
    next(batches), next(batches), next(iter(loader)), next(batches)
    assert (loader.state_dict()["position"], loader.stats().batches) == (3, 3)


@pytest.mark.parametrize(
    ("step", "rest"), [(3, [3, 0, 1, 2, 3]), pytest.param(4, [0, 1, 2, 3], marks=pytest.mark.soak)]
)
def test_lightning_with_a_limit_on_its_batches_loses_none(step, rest, tmp_path):
    source = """
        import sys, lightning, torch
        from lightning.pytorch.callbacks import ModelCheckpoint
        from worker_cache import DataLoader

        class Model(lightning.LightningModule):
            def training_step(self, batch):
                seen.append(int(batch))
            def configure_optimizers(self):
                return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)

        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        for checkpoint in (None, f"saved/step={sys.argv[1]}.ckpt"):
            seen, saving = [], ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
            trainer = lightning.Trainer(max_epochs=2, limit_train_batches=4, callbacks=saving, **quiet)
            trainer.fit(Model(), DataLoader(range(6)), ckpt_path=checkpoint)
        print(seen)
    """
    assert python(tmp_path, source, step).stdout.splitlines()[-1] == str(rest)


@pytest.mark.parametrize("transform", [None, identity])
def test_a_sampler_that_is_its_own_iterator_is_not_started_again(transform):
    class Rewinding:
        def __iter__(self):
            self.batches = [[0, 1], [2, 3], [4]]
            return self

        def __next__(self):
            if not self.batches:
                raise StopIteration
            return self.batches.pop(0)

    loader = DataLoader(filled(list(range(5)), transform=transform), batch_sampler=Rewinding())
    assert torch.cat(list(loader)).tolist() == list(range(5))
