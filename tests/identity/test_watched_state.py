"""Kinds of state that are easy to overlook, and threads that are not the user's."""

import collections
import functools
import multiprocessing
import sys
import types

import pytest
import scipy.sparse
import torch
import tqdm
from support import cache_warnings

from worker_cache import CachedDataset

LENGTH = 40


class Holder:
    limit = 20

    def __init__(self, read, **state):
        vars(self).update(state, read=read)

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return self.read(self, index)


class Lazy:
    labels = None

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        if self.labels is None:
            self.labels = list(range(LENGTH))
        return self.labels[index]


class LazyProperty(Lazy):
    @functools.cached_property
    def labels(self):
        return list(range(LENGTH))


@pytest.mark.parametrize("kind", [Lazy, LazyProperty])
def test_labels_that_the_user_loads_and_edits_stay_out_of_the_plain_cache(cache_dir, kind):
    edited = CachedDataset(kind(), cache_dir, spot_check=False)
    edited.dataset[0]
    edited.labels[33] = -1
    assert list(edited[:])[33] == -1
    assert list(CachedDataset(kind(), cache_dir, spot_check=False)[:]) == list(range(LENGTH))


class RarelyWrites(Lazy):
    def __init__(self):
        self.labels, self.hides = torch.arange(LENGTH)[:, None].share_memory_(), False

    def __getitem__(self, index):
        label = self.labels[index]
        if self.hides:
            label[0] = 0
        return int(label)


def setting(name, value):
    return lambda dataset: setattr(dataset, name, value)


def with_module():
    module = sys.modules["settings_of_a_test"] = types.ModuleType("settings_of_a_test")
    module.scale = 1
    return Holder(lambda self, index: index * self.config.scale, config=module)


def two_parts():
    def read(self, index):
        return index if self.step is None else self.step(index)

    return torch.utils.data.ConcatDataset([Holder(read, step=functools.partial(max, 5)), Holder(read, step=None)])


CASES = {
    "None for a default": (lambda: Holder(lambda self, index: min(index, self.limit or 99)), setting("limit", None)),
    "None moves": (
        lambda: Holder(lambda self, index: len(range(index)[slice(*self.span)]), span=(None, 9)),
        setting("span", (9, None)),
    ),
    "another name for one object": (
        lambda: Holder(lambda self, index: len(self.first) + len(self.second or ()), first=[1], second=None),
        lambda dataset: setattr(dataset, "second", dataset.first),
    ),
    "a step of another part": (two_parts, lambda both: setattr(both.datasets[1], "step", both.datasets[0].step)),
    "a module of settings": (with_module, lambda dataset: setattr(dataset.config, "scale", 2)),
    "a deque": (
        lambda: Holder(lambda self, index: self.labels[index], labels=collections.deque(range(LENGTH))),
        lambda dataset: dataset.labels.rotate(),
    ),
    "a sparse matrix": (
        lambda: Holder(lambda self, index: self.rows[index].sum(), rows=scipy.sparse.eye(LENGTH, format="csr")),
        lambda dataset: dataset.rows.data.__setitem__(33, 5),
    ),
    "a method of a string": (
        lambda: Holder(lambda self, index: self.caption(index), caption="a photo of {}".format),
        setting("caption", "a sketch of {}".format),
    ),
    "a shared tensor that decoding could write": (RarelyWrites, lambda dataset: dataset.labels[33].fill_(0)),
}


def assert_noticed(plain, edit):
    dataset = CachedDataset(plain, spot_check=False)
    before = list(dataset[:])
    edit(plain)
    with cache_warnings() as found:
        assert list(dataset[:]) == [plain[index] for index in range(len(plain))] != before
        dataset.stats()
    assert len(found) == 1


@pytest.mark.parametrize("case", CASES)
def test_an_edit_is_noticed(case):
    make, edit = CASES[case]
    assert_noticed(make(), edit)


@pytest.mark.parametrize("make", [lambda manager: manager.dict({0: 1}), lambda manager: manager.list([1])])
def test_a_managers_containers_are_watched(make):
    with multiprocessing.Manager() as manager:
        plain = Holder(lambda self, index: index * self.epoch[0], epoch=make(manager))
        assert_noticed(plain, lambda dataset: dataset.epoch.__setitem__(0, 2))


def test_a_progress_bars_thread_is_not_blamed_for_what_decoding_writes():
    dataset = CachedDataset(Holder(lambda self, index: len(self.boxes[index]), boxes=collections.defaultdict(list)))
    for index in tqdm.trange(LENGTH):
        assert dataset[index] == 0
    assert dataset.stats().entries == LENGTH
