"""What the wrapper passes on never drops the cache or the transform in silence."""

import inspect
import pickle

import datasets
import pytest
import torch
from support import LOADERS, Images, Made, cache_warnings, epoch, filled
from torch.utils.data import Subset, random_split

from worker_cache import CachedDataset, CacheWarning, DataLoader


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("shuffle", (0,)),
        ("select", ([1],)),
        ("train_test_split", (0.5,)),
        ("to_iterable_dataset", ()),
        ("map", (dict,)),
    ],
)
def test_a_method_that_returns_a_dataset_is_warned_of(name, arguments):
    dataset = CachedDataset(datasets.Dataset.from_dict({"x": [1, 2]}), transform=len)
    with pytest.warns(CacheWarning, match=rf"{name}\(\).*the cache or its transform=.*before wrapping"):
        getattr(dataset, name)(*arguments)


class Fluent(Images):
    def train(self):
        self.mode = "train"
        return self

    def collate(self, samples):
        """Counts."""
        return len(samples)


def test_other_methods_are_the_datasets_own():
    dataset = CachedDataset(Fluent())
    assert dataset.train() is dataset and dataset.mode == "train"
    method = dataset.collate
    assert inspect.ismethod(method) and method == dataset.dataset.collate and method.__doc__ == "Counts."
    assert list(inspect.signature(method).parameters) == ["samples"] and pickle.loads(pickle.dumps(method))([1]) == 1
    assert CachedDataset(Made(method)).path.name == CachedDataset(Made(dataset.dataset.collate)).path.name


def test_a_slice_is_a_subset_with_the_cache():
    dataset = filled(Images())
    assert type(dataset[2:9:3]) is Subset and epoch(DataLoader(dataset[2:9:3], 2)) == [2, 5, 8]
    assert epoch(DataLoader(dataset[-2:])) == [22, 23] and dataset.stats().misses == 0


@pytest.mark.parametrize("name", ["transform", "target_transform", "side"])
def test_a_setting_that_lands_on_the_wrapped_subset_is_warned_of(name):
    split = CachedDataset(random_split(Images(), [20, 4])[0])
    setattr(split.dataset, name, len)
    with cache_warnings() as found:
        epoch(DataLoader(split, 4, num_workers=1))
    assert len(found) == 1 and f"`{name}` was set on the Subset" in str(found[0])


class Undecided:
    """MONAI's Compose reseeds itself when it is asked for its length, and so for its truth value."""

    def __bool__(self):
        raise AssertionError("it was asked for its truth value")

    def __call__(self, *arguments):
        return arguments[0]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("loader", LOADERS)
def test_no_object_of_the_users_is_asked_for_its_truth_value(loader, workers):
    class Data(Made):
        __bool__ = Undecided.__bool__

    for transform in (None, Undecided()):
        dataset = CachedDataset(Data(Undecided()), transform=transform)
        for _ in range(2):
            assert torch.cat(list(loader(dataset, 4, num_workers=workers))).tolist() == list(range(8))
