"""A state machine of ordinary habits. Whatever they are, every sample equals that of the uncached dataset."""

import copy
import functools
import itertools
import pickle
import shutil
import sys
import tempfile
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from support import TorchLoader, identity

from worker_cache import CachedDataset, DataLoader, cached

pytestmark = pytest.mark.filterwarnings(
    "ignore::worker_cache.CacheWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)

LENGTH = 36
ODD_ONE = 29
#: Each setting adds to the sample at a digit of its own, and most of them only to a few samples.
NOTEBOOK = f"""
import os, queue, random
import numpy as np, pandas, torch

OFFSET = 0
SETTINGS = {{"bias": 0}}
HOOKS = queue.SimpleQueue()

def helper(index):
    return 0

def read(storage, index):
    if not HOOKS.empty():
        HOOKS.get()()
    if os.path.exists(f"{{storage}}/{{index}}.down"):
        raise OSError("the storage is down")
    return index

def load(index):
    return index + 100 * (helper(index) + OFFSET)

class Step:
    def __init__(self):
        self.amount = 0
    def __call__(self, index):
        return self.amount * (index % 7 == 1)

class Data:
    factor = 0

    def __init__(self, storage, fallback):
        self.storage, self.fallback = storage, fallback
        self.scale, self.noisy, self.note, self.calls, self.lazy = 0, -1, 0, 0, None
        self.step, self.epoch = Step(), torch.zeros(1, dtype=torch.int64).share_memory_()
        self.labels, self.array = [0] * {LENGTH}, np.zeros({LENGTH}, int)
        self.rows = [{{"label": 0}} for _ in range({LENGTH})]
        self.frame = pandas.DataFrame({{"label": [0] * {LENGTH}, "name": "x"}})

    def __len__(self):
        return {LENGTH}

    def method(self, index):
        return 0

    def __getitem__(self, index):
        self.calls += 1
        if self.lazy is None:
            self.lazy = list(range({LENGTH}))
        early = self.scale + self.step(index)
        try:
            value = self.lazy[read(self.storage, index)]
        except OSError:
            if self.fallback == "nothing":
                return -1
            return self[random.randrange(index) if self.fallback == "random" else index - 1]
        parts = (
            early, index == self.noisy, self.labels[index], self.array[index], self.rows[index]["label"],
            self.frame["label"].iloc[index], OFFSET * (index > 30), SETTINGS["bias"], self.factor * (index < 3),
            helper(index), self.method(index), self.epoch[0] * (index % 9 == 2),
        )
        return value + sum(int(part) * 10 ** (2 + place) for place, part in enumerate(parts))
"""


def define(notebook, source):
    exec(source, vars(notebook))


def set_row(name):
    def change(notebook, data, value):
        getattr(data, name)[ODD_ONE] = value

    return change


def set_cell(notebook, data, value):
    data.frame.loc[ODD_ONE, "label"] = value


#: From the notebook, the dataset and a value, of which 0 restores what was there.
CHANGES = {
    "attribute": lambda notebook, data, value: setattr(data, "scale", value),
    "attribute for one sample": lambda notebook, data, value: setattr(data, "noisy", value * 11 - 1),
    "unread attribute": lambda notebook, data, value: setattr(data, "note", value),
    "nested attribute": lambda notebook, data, value: setattr(data.step, "amount", value),
    "list": set_row("labels"),
    "array": set_row("array"),
    "new list": lambda notebook, data, value: setattr(data, "labels", [0] * 5 + [value] + [0] * (LENGTH - 6)),
    "dict in a list": lambda notebook, data, value: data.rows[ODD_ONE].update(label=value),
    "frame": set_cell,
    "global": lambda notebook, data, value: setattr(notebook, "OFFSET", value),
    "global dict": lambda notebook, data, value: notebook.SETTINGS.update(bias=value),
    "class attribute": lambda notebook, data, value: setattr(notebook.Data, "factor", value),
    "helper": lambda notebook, data, value: define(
        notebook, f"def helper(index):\n    return {f'{value} * (index == 17)' if value else 0}"
    ),
    "method": lambda notebook, data, value: define(
        notebook,
        f"def method(self, index):\n    return {f'{value} * (index == 4)' if value else 0}\nData.method = method",
    ),
    "shared memory": lambda notebook, data, value: data.epoch.numpy().fill(value),
}
changes, values, indices = st.sampled_from(sorted(CHANGES)), st.sampled_from([0, 0, 1, 2]), st.integers(0, LENGTH - 1)
#: Which of the wrappers a step is about.
choices = st.integers(0, 2)


class Habits(RuleBasedStateMachine):
    sequences = 0

    @initialize(
        backend=st.sampled_from(["mmap", "mmap", "lmdb"]),
        fallback=st.sampled_from(["nothing", "random", "previous"]),
        fingerprint=st.sampled_from([None, None, "v1"]),
    )
    def start(self, backend, fallback, fingerprint):
        Habits.sequences += 1
        self.folder = Path(tempfile.mkdtemp())
        self.options, self.fallback = {"backend": backend, "fingerprint": fingerprint}, fallback
        self.notebook = sys.modules["notebook"] = types.ModuleType("notebook")
        self.wrappers, self.loaders, self.down = [], {}, set()
        self.new_run()

    def teardown(self):
        if hasattr(self, "folder"):
            try:
                self.recover()
                self.new_run()
                self.epoch(0, DataLoader, "none", shuffle=False, transform=None)
                self.call_a_cached_function()
            finally:
                self.loaders.clear()
                shutil.rmtree(self.folder)

    def wrapper(self, choice):
        return self.wrappers[choice % len(self.wrappers)]

    def check(self, wrapper, order, samples):
        # A copy, so that the oracle's own reads leave no trace. While a read fails, any sample may stand in.
        oracle = copy.copy(wrapper.dataset)
        pairs = [(index, int(sample)) for index, sample in zip(order, samples, strict=True) if index not in self.down]
        assert pairs == [(index, oracle[index]) for index, _ in pairs]

    @rule()
    def new_run(self):
        """The program starts again, and its code and state are as they were written."""
        self.loaders.clear()
        for wrapper in self.wrappers:
            wrapper.close()
        define(self.notebook, NOTEBOOK)
        data = self.notebook.Data(str(self.folder), self.fallback)
        self.wrappers = [CachedDataset(data, self.folder / "cache", **self.options)]
        self.function = cached(self.folder / "cache", **self.options)(self.notebook.load)
        self.function(0)

    @precondition(lambda self: self.options["fingerprint"] is None and len(self.wrappers) < 3)
    @rule(choice=choices)
    def wrap_again(self, choice):
        self.wrappers.append(CachedDataset(self.wrapper(choice).dataset, self.folder / "cache", **self.options))

    @precondition(lambda self: len(self.wrappers) < 3)
    @rule(choice=choices, how=st.sampled_from([copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]))
    def duplicate(self, choice, how):
        self.wrappers.append(how(self.wrapper(choice)))

    @rule(choice=choices, order=st.lists(indices, min_size=1, max_size=6))
    def index(self, choice, order):
        wrapper = self.wrapper(choice)
        self.check(wrapper, order, [wrapper[index] for index in order])

    @rule(choice=choices, index=indices)
    def index_the_dataset_itself(self, choice, index):
        self.wrapper(choice).dataset[index]

    @rule()
    def call_a_cached_function(self):
        assert [self.function(index) for index in (3, 17)] == [self.notebook.load(index) for index in (3, 17)]

    @rule(
        choice=choices,
        loader_class=st.sampled_from([DataLoader, TorchLoader]),
        workers=st.sampled_from(["none", "none", "re-created", "persistent"]),
        shuffle=st.booleans(),
        transform=st.sampled_from([None, identity]),
    )
    def epoch(self, choice, loader_class, workers, shuffle, transform):
        wrapper = self.wrapper(choice)
        wrapper.transform = transform
        order = [index * 7 % LENGTH for index in range(LENGTH)] if shuffle else list(range(LENGTH))
        key = (id(wrapper), loader_class, workers, shuffle)
        if key not in self.loaders:
            options = {"num_workers": 0 if workers == "none" else 2, "persistent_workers": workers == "persistent"}
            self.loaders[key] = loader_class(wrapper, 9, sampler=order, timeout=options["num_workers"] * 30, **options)
        self.check(wrapper, order, torch.cat(list(self.loaders[key])))

    @rule(choice=choices, workers=st.sampled_from([0, 0, 1]), count=st.sampled_from([5, 30, LENGTH]))
    def warm(self, choice, workers, count):
        self.wrapper(choice).warm(workers, indices=range(count), progress=False)

    @rule(choice=choices, name=changes, value=values)
    def change(self, choice, name, value):
        CHANGES[name](self.notebook, self.wrapper(choice).dataset, value)
        if name != "shared memory" or not self.wrapper(choice).dataset.epoch.is_shared():
            self.loaders.clear()  # without a cache too, persistent workers would not see it

    @rule(choice=choices, name=changes, value=values, order=st.lists(indices, min_size=1, max_size=4))
    def change_while_another_thread_decodes(self, choice, name, value, order):
        wrapper = self.wrapper(choice)
        with ThreadPoolExecutor(1) as thread:
            change = functools.partial(self.change, choice, name, value)
            thread.submit(int).result()
            self.notebook.HOOKS.put(lambda: thread.submit(change).result())
            wrapper.__getitems__([*order, ODD_ONE, 17])
        if not self.notebook.HOOKS.empty():
            self.notebook.HOOKS.get()

    @rule(choice=choices, name=changes, value=values, after=st.integers(0, 4000), start=indices)
    def change_and_interrupt(self, choice, name, value, after, start):
        """Ctrl-C at one of the points at which Python delivers it: as a function starts, or a native one returns."""
        self.change(choice, name, value)
        countdown = itertools.count(after, -1)

        def interrupt(frame, event, _):
            if event in ("call", "c_return") and frame.f_code.co_filename != __file__ and next(countdown) == 0:
                raise KeyboardInterrupt

        wrapper = self.wrapper(choice)
        try:
            sys.setprofile(interrupt)
            wrapper.__getitems__(list(range(start, LENGTH))[:8])
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)

    @rule(index=st.integers(1, LENGTH - 1))
    def fail_a_read(self, index):
        (self.folder / f"{index}.down").touch()
        self.down.add(index)

    @precondition(lambda self: self.down)
    @rule()
    def recover(self):
        while self.down:
            (self.folder / f"{self.down.pop()}.down").unlink()


def run_sequences(count, number):
    Habits.sequences = 0
    options = settings(max_examples=count, stateful_step_count=16, derandomize=False)
    run_state_machine_as_test(seed(number)(Habits), settings=options)
    assert Habits.sequences >= count


def test_a_few_sequences():
    run_sequences(20, 0)


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("number", range(1, 21))
def test_ten_thousand_sequences(number):
    run_sequences(500, number)
