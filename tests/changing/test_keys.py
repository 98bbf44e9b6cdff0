"""With `key=`, datasets that differ only in which samples they have share one cache."""

import copy
import os
import pickle
import shutil
import time

import datasets
import monai
import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import LOADERS, QUICK_START_METHODS, Made, TorchLoader, assert_same, cache_warnings, filled
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from worker_cache import CachedDataset, CacheError, DataLoader, StaleCacheWarning


class Scans:
    def __init__(self, numbers, scale=1, tally=None):
        self.numbers, self.scale, self.tally = list(numbers), scale, tally
        self.labels = np.array(self.numbers, int) % 3
        self.count, self.class_counts = len(self.numbers), np.bincount(self.labels)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.tally:
            self.tally.add(self.numbers[index])
        return np.full(4, self.numbers[index] * self.scale), self.labels[index]

    def key(self, index):
        return self.numbers[index], self.labels[index]


def misses_of(dataset, folder, key=None, **options):
    """In a new run, whose samples must be the dataset's."""
    with CachedDataset(dataset, folder, key=key or dataset.key, **options) as data:
        assert_same(list(data[:]), [dataset[index] for index in range(len(dataset))])
        return data.stats().misses


@given(st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=25), min_size=2, max_size=4), st.booleans())
def test_any_selections_decode_each_sample_once(tmp_path_factory, selections, is_lmdb):
    folder, seen = tmp_path_factory.mktemp("cache"), set()
    for numbers in selections:
        scans = Scans(numbers)
        data = CachedDataset(scans, folder, key=scans.key, backend="lmdb" if is_lmdb else "mmap")
        assert data.stats().complete == seen.issuperset(numbers)
        values = [batch[:, 0] for batch, _ in DataLoader(data, 9)]
        assert torch.cat(values).tolist() == numbers
        assert data.stats().misses == len(set(numbers) - seen)
        seen.update(numbers)
        assert (data.stats().complete, data.stats().entries) == (True, len(seen))
    assert len(os.listdir(folder)) == 1


class Frame:
    def __init__(self, rows):
        frame = pandas.DataFrame({"name": [f"scan{each}" for each in range(30)], "label": range(30)})
        self.frame = frame[frame.label.isin(rows)]

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return self.frame.iloc[index].to_dict()


class Around:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class Columns:
    def __init__(self, rows):
        self.columns = {"name": list(map(str, rows)), "value": torch.tensor(rows)}

    def __len__(self):
        return len(self.columns["name"])

    def __getitem__(self, index):
        return self.columns["name"][index], self.columns["value"][index]


def doubled(row):
    return {"value": 2 * row["value"]}


KINDS = {
    "a filtered data frame": Frame,
    "a dataset inside another": lambda rows: Around(Scans(rows)),
    "a dict of columns": Columns,
    "a closure": lambda rows: Made(lambda index: rows[index], len(rows)),
    "a list": list,
    "tensors": lambda rows: TensorDataset(torch.tensor(rows), torch.tensor(rows) + 1),
    "a concatenation": lambda rows: ConcatDataset([Scans(rows[:5]), Scans(rows[5:])]),
    "MONAI": lambda rows: monai.data.Dataset([{"value": each} for each in rows], doubled),
    "Hugging Face": lambda rows: datasets.Dataset.from_dict({"value": range(30)}).select(rows),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_identity_leaves_out_what_lists_the_samples(kind, cache_dir):
    for rows, new in ((list(range(12)), 12), (list(range(4, 20)), 8)):
        assert misses_of(KINDS[kind](rows), cache_dir, rows.__getitem__) == new


class Row:
    def __init__(self, number):
        self.number = number

    def load(self):
        return self.number


def test_a_setting_or_the_code_of_a_row_starts_a_new_cache(cache_dir, monkeypatch):
    misses_of(Scans(range(10)), cache_dir)
    with pytest.warns(StaleCacheWarning, match="attribute scale changed from 1 to 10"):
        assert misses_of(Scans(range(10), scale=10), cache_dir, spot_check=False) == 10
    rows = list(map(Row, range(10)))
    dataset = Made(lambda index: rows[index].load(), 10)
    misses_of(dataset, cache_dir, int)
    monkeypatch.setattr(Row, "load", lambda self: -self.number)
    with pytest.warns(StaleCacheWarning, match=r"Row\.load changed"):
        assert misses_of(dataset, cache_dir, int, spot_check=False) == 10


@pytest.mark.parametrize("table", [list, np.array, pandas.Series, lambda values: pandas.DataFrame([values]).T[0]])
def test_a_table_that_has_no_row_for_each_sample_stays_in_the_identity(table, cache_dir):
    def dataset(names):
        return Made(lambda index: int(names[index % 2]), 10)

    misses_of(dataset(table([5, 6])), cache_dir, int)
    with pytest.warns(StaleCacheWarning, match="Starting a new cache"):
        assert misses_of(dataset(table([5, 7])), cache_dir, int, spot_check=False) == 10


@pytest.mark.parametrize("kind", ["a concatenation", "a dict", "a data frame", "Hugging Face"])
def test_the_one_bad_pair_among_many_is_found_in_any_table(kind, cache_dir):
    values = [*range(20), *range(15), 99, *range(16, 20)]
    by_position, frame = dict(enumerate(values)), pandas.DataFrame({"value": values})
    dataset = {
        "a concatenation": ConcatDataset([Around(values[:20]), Around(values[20:])]),
        "a dict": Made(lambda index: by_position[index], 40),
        "a data frame": Made(lambda index: frame.value[index], 40),
        "Hugging Face": Around(datasets.Dataset.from_dict({"value": values})),
    }[kind]
    with pytest.raises(CacheError, match="both sample 15 and sample 35"):
        CachedDataset(dataset, cache_dir, key=lambda index: index % 20)[0]


def test_indices_may_be_sparse_numbers(cache_dir):
    names = {0: "a", 10: "b", 20: "c"}
    data = CachedDataset(Made(lambda index: names[index] * 2, 3), cache_dir, key=names.__getitem__)
    assert ([data[index] for index in (0, 10, 20, 10)], data.stats().hits) == (["aa", "bb", "cc", "bb"], 1)


def test_a_fingerprint_leaves_out_the_length_too(cache_dir):
    assert [misses_of(Scans(range(count)), cache_dir, fingerprint="v1") for count in (8, 11)] == [8, 3]


def test_photographs_are_added_and_removed_on_the_fused_route(photos, tmp_path):
    def new_run():
        folder = ImageFolder(tmp_path / "photos", T.Compose([T.RandomCrop(8), T.PILToTensor()]))
        data = CachedDataset(folder, tmp_path / "cache", key=folder.samples.__getitem__, fuse=True)
        loader = DataLoader(data, 20, num_workers=2)
        ((_, _),), ((images, labels),) = loader, loader
        assert labels.tolist() == folder.targets
        return data.stats().misses, loader.stats().route, images[0].unique().tolist()

    shutil.copytree(photos, tmp_path / "photos")
    new_run()
    Image.new("RGB", (9, 9), (7, 7, 7)).save(tmp_path / "photos/0/0.png")
    os.remove(tmp_path / "photos/1/03.png")
    assert new_run() == (1, "fused", [7])


def test_a_new_cache_for_another_list_names_key(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    CachedDataset(ImageFolder(root), tmp_path / "cache").close()
    os.remove(root / "1/03.png")
    with pytest.warns(StaleCacheWarning, match=r"key=dataset\.samples\.__getitem__"):
        CachedDataset(ImageFolder(root), tmp_path / "cache").close()
    with cache_warnings() as found:
        CachedDataset(ImageFolder(root, T.Resize(8)), tmp_path / "cache")
    assert len(found) == 1 and "key=" not in str(found[0])


def wrapped(numbers, folder, **options):
    scans = Scans(numbers)
    return filled(scans, folder, key=scans.key, **options)


SHAPES = {
    "alone": lambda folder, **options: wrapped(range(40), folder, **options),
    "in a subset": lambda folder, **options: Subset(wrapped(range(50), folder, **options), range(40)),
    "in a concatenation": lambda folder, **options: ConcatDataset(
        [wrapped(range(15), folder, **options), wrapped(range(15, 40), folder, **options)]
    ),
    "beside an unkeyed one": lambda folder, **options: ConcatDataset(
        [wrapped(range(15), folder, **options), filled(Scans(range(15, 40)), folder, **options)]
    ),
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_keyed_datasets_take_the_threads_and_are_checksummed_once(shape, shuffle, cache_dir, checksummed):
    loader = DataLoader(SHAPES[shape](cache_dir), 10, shuffle=shuffle, num_workers=2)
    time.sleep(0.05)  # until the files' times can show another write
    for _ in range(2):
        checksummed.take()
        values, labels = map(torch.cat, zip(*loader, strict=True))
        assert sorted(values[:, 0].tolist()) == list(range(40)) and torch.equal(values[:, 0] % 3, labels)
    assert (loader.stats().route, checksummed.take()) == ("gather", [])


class Counting(Scans):
    def key(self, index):
        self.tally.add("key")
        return super().key(index)


@pytest.mark.parametrize("loader", [DataLoader, pytest.param(TorchLoader, marks=pytest.mark.soak)])
@pytest.mark.parametrize("method", QUICK_START_METHODS)
def test_keys_are_resolved_once_and_not_in_the_workers(loader, method, cache_dir, tally):
    scans = Counting(range(20), tally=tally)
    data = CachedDataset(scans, cache_dir, key=scans.key)
    tally.take()
    for _ in range(2):
        batches = loader(data, 5, num_workers=2, multiprocessing_context=method)
        assert torch.cat([values[:, 0] for values, _ in batches]).tolist() == list(range(20))
    assert "key" not in tally.take() and data.stats().misses == 20


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("workers", [0, 2])
def test_two_samples_under_one_key_get_an_error_that_shows_both(loader, workers, cache_dir):
    scans = Scans([*range(30), *range(30)])
    filled(scans, cache_dir, key=scans.numbers.__getitem__).close()
    scans.labels[47] = 77
    data = CachedDataset(scans, cache_dir, key=scans.numbers.__getitem__)
    for _ in range(2):
        with pytest.raises(CacheError, match=r"(?s)key= gives 17 to both sample 17 and sample 47.*\(2\).*\(77\)"):
            next(iter(loader(data, 10, num_workers=workers)))


def test_rows_that_differ_under_one_key_are_never_mixed_up(cache_dir):
    """More pairs are in doubt than can be decoded, and only the last one differs."""

    class Annotated(Scans):
        def __getitem__(self, index):
            return self.notes[index][0]

    scans = Annotated([*range(20), *range(20)])
    scans.notes = [(-1 if place == 39 else number, f"row {place}") for place, number in enumerate(scans.numbers)]
    assert misses_of(scans, cache_dir) == 40


def test_the_spot_check_finds_what_a_key_leaves_out(cache_dir):
    class Numbered(Scans):
        def __getitem__(self, index):
            return self.numbers[index], index

    misses_of(Numbered(range(200)), cache_dir)
    with pytest.warns(StaleCacheWarning, match="key= leaves out"):
        misses_of(Numbered([*range(198), 500, 198, 199]), cache_dir)


def test_warm_and_estimate_are_about_this_datasets_keys(cache_dir, tally):
    first, second = Scans(range(100), tally=tally), Scans([*range(95, 105)] * 2, tally=tally)
    whole = filled(first, cache_dir, key=first.key).estimate(0).size
    data = CachedDataset(second, cache_dir, key=second.key)
    assert not data.stats().complete
    assert data.estimate(0).size == pytest.approx(whole / 10, abs=1)
    tally.take()
    stats = data.warm(2, progress=False)
    assert (stats.complete, stats.entries) == (True, 105)
    assert len(tally.take()) <= 5 + 16


def test_clear_and_warm_give_back_the_space_of_unused_entries(cache_dir):
    before = wrapped(range(2000), cache_dir).stats().size
    data = wrapped(range(10), cache_dir)
    data.clear()
    assert data.warm(0, progress=False).size < before / 10 and data.stats().entries == 10


def test_a_negative_index_means_each_datasets_own_sample(cache_dir):
    assert [wrapped(numbers, cache_dir)[-1][0][0] for numbers in (range(5), range(9))] == [4, 8]


def test_a_subset_gives_its_parents_index_to_key(cache_dir):
    scans = Scans(range(10, 30))
    assert [misses_of(Subset(scans, some), cache_dir, scans.key) for some in ([3, 1], [1, 7])] == [2, 1]


def test_rows_that_are_changed_after_wrapping_never_get_the_old_keys(cache_dir):
    for numbers in ([1, 2, 3], [2, 1, 3], [1, 2, 3]):
        scans = Scans(numbers)
        data = CachedDataset(scans, cache_dir, key=scans.numbers.__getitem__, spot_check=False)
        scans.labels = np.array([7, 8, 9])
        assert [(values[0], label) for values, label in data[:]] == list(zip(numbers, [7, 8, 9], strict=True))
    assert misses_of(Scans([1, 2, 3]), cache_dir, [1, 2, 3].__getitem__, spot_check=False) == 3


def test_copies_and_pickles_keep_their_keys(cache_dir):
    data = wrapped(range(10), cache_dir)
    saved, twin = pickle.dumps(data), copy.deepcopy(data)
    assert twin[3][0][0] == 3
    del data, twin
    restored = pickle.loads(saved)
    assert (restored[4][0][0], restored.stats().misses) == (4, 0)


def test_a_bad_key_names_the_cause(cache_dir):
    with pytest.raises(TypeError, match="key must be a function"):
        CachedDataset(Scans(range(3)), cache_dir, key="path")
    with pytest.raises(TypeError, match="the result of key= is or holds a object"):
        CachedDataset(Scans(range(3)), cache_dir, key=lambda index: (index, object()))
    with pytest.raises(KeyError, match="0"):
        CachedDataset(Scans(range(3)), cache_dir, key={}.__getitem__)[0]
