"""What no identity can see: source data, changes after wrapping, and randomness."""

import multiprocessing
import os
import random
import time
import uuid

import albumentations
import numpy as np
import pandas
import pytest
import torch
from support import (
    LOADERS,
    Child,
    Images,
    Made,
    TorchLoader,
    cache_warnings,
    epoch,
    filled,
    identity,
    image,
    random_state,
    read_all,
    seed_all,
)
from torch.utils.data import ConcatDataset, Subset

from worker_cache import CachedDataset, CacheWarning, DataLoader, StaleCacheWarning


@pytest.mark.parametrize("workers", [0, 3])
def test_changed_source_data_is_caught_before_any_sample_is_served(backend, cache_dir, monkeypatch, workers):
    old = filled(Images(), cache_dir, backend=backend)
    monkeypatch.setenv("SALT", "1")
    new = CachedDataset(Images(), cache_dir, backend=backend)
    with cache_warnings() as found:
        for _ in range(2):
            epoch(DataLoader(new, batch_size=2, num_workers=workers), salt=1)
    assert [type(each) for each in found] == [StaleCacheWarning] and "decodes differently" in str(found[0])
    assert new.path != old.path and new.stats().hits == 24 and old.stats().complete


class Split(Images):
    """Its samples depend on a handle alone."""

    def __init__(self, salt, tally=None):
        super().__init__(24, tally)
        self.salt = multiprocessing.RawValue("i", salt)

    def __getitem__(self, index):
        super().__getitem__(index)
        return image(index, 8, self.salt.value), index


@pytest.fixture
def split(cache_dir, backend, tally):
    return lambda salt: CachedDataset(Split(salt, tally), cache_dir, backend=backend)


def test_two_splits_neither_mix_nor_evict(split, tally, cache_dir):
    first, second = split(0), split(1)
    with cache_warnings():
        first[0], second[23]  # no index in common yet
        read_all(first, salt=0)
        read_all(second, salt=1)
    tally.take()
    for salt in (0, 1, 1, 0):
        again = split(salt)
        read_all(again, salt=salt)
        assert again.stats().misses == 0 and len(tally.take()) <= 16
    split(1).clear()
    assert first.stats().complete and second.stats().entries == 0 and len(list(cache_dir.iterdir())) == 2


def test_two_splits_that_start_at_the_same_moment(split):
    def run(salt):
        dataset = split(salt)
        time.sleep(start - time.time())
        with cache_warnings():
            for _ in range(2):
                assert sorted(epoch(DataLoader(dataset, shuffle=True), salt=salt)) == list(range(24))
        return dataset.path

    start = time.time() + 1.5
    paths = [child.result() for child in [Child(run, salt) for salt in (0, 1, 0, 1)]]
    assert not {*paths[::2]} & {*paths[1::2]}


def test_string_indices_are_checked_before_anything_is_added(cache_dir, monkeypatch):
    def wrap():
        return CachedDataset(Made(lambda name: name + os.environ.get("SALT", "")), cache_dir)

    first = wrap()
    assert first["a"] == "a"
    with monkeypatch.context() as patch, pytest.warns(StaleCacheWarning, match="sample 'a'"):
        patch.setenv("SALT", "!")
        assert wrap()["b"] == "b!"
    assert first["b"] == "b"


def test_rounding_is_not_a_change(cache_dir, monkeypatch):
    dataset = Made(lambda i: torch.linspace(1, 2, 9) * (1 + float(os.environ.get("SALT", 0))))
    filled(dataset, cache_dir)
    monkeypatch.setenv("SALT", "1e-6")
    again = CachedDataset(dataset, cache_dir)
    again[0]
    assert again.stats().hits == 1


def test_slow_decodes_get_all_of_their_checks(cache_dir, tally, monkeypatch):
    filled(Images(12, tally), cache_dir, spot_check=False)
    tally.take()
    # Every decode seems to take seconds.
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 3 * len(tally.rows()))
    read_all(CachedDataset(Images(12, tally), cache_dir))
    assert len(tally.take()) == 6


class Files(torch.utils.data.Dataset):
    def __init__(self, folder, tally):
        self.paths, self.tally = sorted(folder.iterdir()), tally

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.tally.add(index)
        return int(self.paths[index].read_text())


@pytest.fixture
def files(tmp_path, tally):
    (tmp_path / "files").mkdir()
    for index in range(12):
        (tmp_path / "files" / f"{index:02}").write_text(str(index))
    return Files(tmp_path / "files", tally)


@pytest.mark.parametrize("how", ["gather", "torch", "warm"])
def test_source_files_rebuild_exactly_what_changed(backend, files, tally, how):
    dataset = filled(files, backend=backend, source_files=lambda i: [files.paths[i]], spot_check=False)
    loader = (TorchLoader if how == "torch" else DataLoader)(
        dataset, batch_size=3, num_workers=0 if how == "torch" else 2
    )
    list(loader)
    tally.take()
    files.paths[7].write_text("700")
    os.utime(files.paths[2], ns=(0, 1))
    with cache_warnings() as found:
        if how == "warm":
            dataset.warm(2, progress=False)
            assert len(tally.rows()) == 2
        for _ in range(2):
            assert torch.cat(list(loader)).tolist() == [*range(7), 700, *range(8, 12)]
    assert sorted(tally.take()) == [2, 7] and len(found) == 1 and "source file" in str(found[0])


class Resize:
    side = 8


class Progressive(Images):
    def __init__(self, tally=None):
        super().__init__(24, tally)
        self.resize, self.config, self.order = Resize(), {"salt": 0}, list(range(24)) * 2
        self.array, self.calls, self.epoch, self.phase = np.arange(24), 0, 0, 0

    def __getitem__(self, index):
        super().__getitem__(index)
        self.calls += 1
        salt = self.config["salt"] + (self.phase >= 20)
        return image(self.order[self.array[index]], self.resize.side, salt), index


CHANGES = {
    "resize.side": lambda dataset: setattr(dataset.resize, "side", 4),
    "config": lambda dataset: dataset.config.update(salt=1),
    "order": lambda dataset: dataset.order.reverse(),
    "array": lambda dataset: np.random.default_rng(0).shuffle(dataset.array),
    "phase": lambda dataset: setattr(dataset, "phase", 20),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_wrapping_means_uncached_reads(name, workers):
    dataset, plain = CachedDataset(Progressive()), Progressive()
    dataset.warm(0, indices=range(12), progress=False)
    for each in (dataset, plain):
        CHANGES[name](each)
    with cache_warnings() as found:
        for _ in range(2):
            images = torch.cat([batch[0] for batch in DataLoader(dataset, batch_size=4, num_workers=workers)])
            assert torch.equal(images, torch.stack([plain[index][0] for index in range(24)]))
    assert len(found) == 1 and f"changed after it was wrapped ({name})" in str(found[0])
    assert dataset.stats().entries == 12


SETTINGS = {"offset": 0}


class Table(torch.utils.data.Dataset):
    factor = 1

    def __init__(self, make):
        self.labels, self.noisy, self.lazy = make([0] * 500), -1, None
        self.shared = multiprocessing.Value("i")

    def __len__(self):
        return 500

    def __getitem__(self, index):
        self.lazy = self.lazy or 1
        label = int(self.labels[index]) + (index == self.noisy)
        return label + SETTINGS["offset"] + self.factor + self.shared.value + self.lazy


def one_label(make):
    return lambda dataset, patch: setattr(dataset, "labels", make([0] * 333 + [1] + [0] * 166))


def objects(values):
    return np.array(values, object)


def flags(values):
    return torch.tensor(values, dtype=torch.bool)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        *((make, one_label(make)) for make in (list, tuple, np.array, objects, flags)),
        (torch.tensor, lambda dataset, patch: dataset.labels[333].fill_(1)),
        (list, lambda dataset, patch: patch.setitem(SETTINGS, "offset", 1)),
        (list, lambda dataset, patch: patch.setattr(Table, "factor", 2)),
        (list, lambda dataset, patch: setattr(dataset.shared, "value", 1)),
        (list, lambda dataset, patch: setattr(dataset, "lazy", 2)),
    ],
)
def test_tables_globals_and_shared_values_are_watched(make, change, monkeypatch):
    dataset = filled(Table(make))
    before = dataset[333]
    change(dataset.dataset, monkeypatch)
    with pytest.warns(StaleCacheWarning, match="changed after it was wrapped"):
        assert dataset[333] == before + 1


def test_an_equal_copy_of_a_table_is_no_change():
    dataset = filled(Table(list))
    dataset.labels = list(dataset.labels)
    assert dataset[0] == 2 and dataset.stats().hits == 1


@pytest.mark.parametrize("stored", [0, 100])
def test_a_changed_dataset_never_adds_to_the_unchanged_ones_cache(cache_dir, stored):
    for late in (True, False, False):
        noisy = CachedDataset(Table(list), cache_dir)
        if late:
            noisy.warm(0, indices=range(stored), progress=False)
        noisy.noisy = 333
        with cache_warnings() as found:
            noisy.warm(2, progress=False)
            assert noisy[333] == 3
        assert len(found) == (late and stored > 0)
    assert noisy.stats().hits == 1 and CachedDataset(Table(list), cache_dir)[333] == 2


def test_a_tensor_that_moves_to_shared_memory():
    def run():
        dataset = filled(torch.utils.data.TensorDataset(torch.ones(8, 3, 256, 256)))
        dataset.tensors[0].share_memory_()  # as pickling for a spawned worker does
        return dataset[0][0].sum().item(), dataset.stats().hits

    assert Child(run).result() == (3 * 256 * 256, 1)


def test_a_change_reaches_spawned_workers_and_can_be_undone():
    dataset = filled(Progressive())
    dataset.resize.side = 4
    with cache_warnings():
        epoch(DataLoader(dataset, batch_size=4, num_workers=1, multiprocessing_context="forkserver"), side=4)
    dataset.resize.side = 8
    read_all(dataset)
    assert dataset.stats().hits == 24


@pytest.mark.parametrize("loader", LOADERS)
def test_an_epoch_counter_that_decoding_ignores_costs_one_check(loader, tally):
    dataset = CachedDataset(Progressive(tally))
    for number in range(25):
        dataset.epoch = number
        epoch(loader(dataset, batch_size=8, num_workers=number % 3))
    assert len(tally.take()) <= 24 + 8 and dataset.stats().misses == 24


def test_matching_samples_never_vouch_for_a_setting_that_decoding_reads(tally):
    dataset = CachedDataset(Progressive(tally))
    with cache_warnings() as found:
        for number in (*range(22), 0):
            dataset.phase = number
            read_all(dataset, salt=int(number >= 20))
    assert len(tally.take()) - dataset.stats().misses <= 2 and dataset.stats().hits == 24
    assert len(found) == 1 and "changed after it was wrapped (phase)" in str(found[0])


def test_a_counter_that_decoding_keeps_is_not_a_change(tally):
    inner = Progressive(tally)
    dataset = CachedDataset(inner)
    for index in [*range(24)] * 3:
        assert torch.equal(dataset[index][0], inner[index][0])
    assert dataset.stats().misses == 24 and len(tally.take()) <= 24 * 4 + 2


class Flips(Images):
    def __init__(self, draw):
        super().__init__(200, delay=0.001)
        self.draw, self.rng = draw, np.random.default_rng(0)

    def __getitem__(self, index):
        picture, label = super().__getitem__(index)
        return picture.flip(2) if self.draw(self, index) < 0.05 else picture, label


DRAWS = {
    "python": lambda self, index: random.random(),
    "numpy": lambda self, index: np.random.rand(),
    "torch": lambda self, index: torch.rand(()),
    "own generator": lambda self, index: self.rng.random(),
    "one class only": lambda self, index: random.random() if index >= 100 else 1,
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_rare_flip_is_found_in_every_run(name, cache_dir):
    for _ in range(2):
        run = CachedDataset(Flips(DRAWS[name]), cache_dir)
        with cache_warnings() as found:
            for _ in range(2):
                list(DataLoader(run, batch_size=20, num_workers=2))
        assert len(found) == 1 and "only=" in str(found[0])
        assert "live: Flips.__getitem__" in repr(run)


def test_a_warning_points_at_the_users_line():
    with pytest.warns(CacheWarning) as caught:
        list(DataLoader(CachedDataset(Made(lambda i: random.random())), num_workers=1))
    assert caught.pop(CacheWarning).filename == __file__


def test_a_draw_that_we_cannot_see_is_noticed_by_decoding_twice():
    dataset = CachedDataset(Made(lambda i: uuid.uuid4().bytes, 1))
    with pytest.warns(CacheWarning, match="two different results"):
        assert dataset[0] != dataset[0]


def seeded_by_index(index):
    torch.manual_seed(index)
    return torch.rand(3), random.Random(index).random()


def test_deterministic_code_gets_no_warning(cache_dir):
    with cache_warnings() as found:
        for _ in range(2):
            list(DataLoader(CachedDataset(Made(seeded_by_index), cache_dir, transform=lambda x: torch.rand(1))))
    assert found == []


def test_checks_leave_the_generators_as_they_found_them(cache_dir):
    plain = Made(lambda i: (random.random(), np.random.rand(), torch.rand(1)))
    states = []
    for dataset in (plain, CachedDataset(plain, cache_dir, freeze_random=True)):
        seed_all(0)
        list(map(dataset.__getitem__, range(8)))
        states.append(random_state())
    CachedDataset(plain, cache_dir, transform=identity, freeze_random=True)[0]
    assert states[0] == states[1] == random_state()


class Embedded(Images):
    def __init__(self):
        super().__init__(4)
        self.model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(1, 1)) for _ in range(60)))

    def __getitem__(self, index):
        return self.model(torch.ones(1)).item()


def test_a_change_deep_inside_is_noticed():
    inner = Embedded()
    dataset = filled(ConcatDataset([Subset(inner, range(4))]))
    inner.model[-1].load_state_dict({"0.weight": torch.zeros(1, 1), "0.bias": torch.tensor([50.0])})
    with pytest.warns(StaleCacheWarning):
        assert dataset[3] == 50


@pytest.mark.parametrize("members", [4, 40])
def test_a_change_to_one_member_of_a_concatenation_is_not_left_to_a_few_samples(members):
    parts = [Images(5) for _ in range(members)]
    dataset = filled(ConcatDataset(parts))
    parts[1].side = 4
    with pytest.warns(StaleCacheWarning, match="cannot vouch"):
        assert dataset[5][0].shape == (3, 4, 4)


class Framed(Images):
    def __getitem__(self, index):
        return int(self.table["label"].iloc[index])


def test_assigning_a_column_of_a_data_frame_is_noticed():
    inner = Framed()
    inner.table = pandas.DataFrame({"label": range(24), "other": range(24), "name": "x"})
    dataset = filled(inner)
    assert dataset[3] == 3 and dataset.stats().hits == 1
    inner.table["label"] = inner.table["label"] + 1
    with pytest.warns(StaleCacheWarning):
        assert dataset[3] == 4


class Validation:
    """Its pixels come from $SALT, which stands for its files."""

    def __init__(self, *steps):
        self.transform = albumentations.Compose([albumentations.SmallestMaxSize(6), *steps, albumentations.Normalize()])

    def __len__(self):
        return 24

    def __getitem__(self, index):
        pixels = image(index, 8, int(os.environ.get("SALT", 0))).permute(1, 2, 0).numpy()
        return self.transform(image=pixels)["image"]


def test_idle_draws_get_no_warning_and_do_not_hide_stale_values(cache_dir, monkeypatch):
    for _ in range(2):
        old = filled(Validation(albumentations.CenterCrop(4, 4)), cache_dir, fingerprint="v1")
    monkeypatch.setenv("SALT", "1")
    with cache_warnings() as found:
        new = filled(Validation(albumentations.CenterCrop(4, 4)), cache_dir, fingerprint="v1")
    assert [type(each) for each in found] == [StaleCacheWarning] and new.path != old.path


@pytest.mark.parametrize(
    "step",
    [albumentations.HorizontalFlip(p=0.05), albumentations.RandomRotate90(p=1), albumentations.GaussNoise(p=1)],
    ids=lambda step: type(step).__name__,
)
def test_a_hidden_step_of_albumentations_runs_live(step):
    pipeline = Validation(step).transform
    with pytest.warns(CacheWarning, match="draws random numbers"):
        filled(Made(lambda index: pipeline(image=image(index).permute(1, 2, 0).numpy())["image"] / 2, 24))


def rarely_flipped(index):
    picture = image(index, 8, int(os.environ.get("SALT", 0)))
    return picture.flip(2) if random.random() < 0.05 else picture


def noisy_with_a_label(index):
    return torch.rand(3), index + int(os.environ.get("SALT", 0))


@pytest.mark.parametrize("make", [rarely_flipped, noisy_with_a_label])
@pytest.mark.parametrize("length", [1, 40])
def test_stale_values_are_found_among_frozen_draws(make, length, cache_dir, monkeypatch):
    seed_all(1)
    with cache_warnings():
        old, same = (filled(Made(make, length), cache_dir, freeze_random=True) for _ in range(2))
    monkeypatch.setenv("SALT", "1")
    with cache_warnings() as found:
        new = filled(Made(make, length), cache_dir, freeze_random=True)
    assert old.path == same.path != new.path and StaleCacheWarning in map(type, found)
