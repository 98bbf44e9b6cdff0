"""What counts as a change after wrapping, when it is noticed, and what must not stop a cache from filling."""

import array
import copy
import functools
import itertools
import multiprocessing
import pickle
import sys
import threading
import types
from multiprocessing import shared_memory

import albumentations
import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from support import LOADERS, Made, TorchLoader, assert_same, cache_warnings, filled, identity, python
from torchvision.transforms import v2

from worker_cache import CachedDataset, DataLoader, StaleCacheWarning, cached
from worker_cache._reflection.writes import writes_of
from worker_cache._validity.change import schedule

CELLS = """
import functools

def helper(index): return index
def timed(function):
    def wrapper(*args): return function(*args)
    return wrapper

@timed
def decorated(index): return 0

class Reader:
    def __init__(self): self.bias = 0
    def read(self, index): return self.bias

class Base:
    def hook(self, index): return 0

class Data(Base):
    def __len__(self): return 40
    def __getitem__(self, index):
        return helper(index) + decorated(index) + Reader().read(index) + self.hook(index) + getattr(self, "extra", 0)
"""
EDITS = {
    "helper": "def helper(index): return index + (index == 33)",
    "behind a decorator": "@timed\ndef decorated(index): return int(index == 33)",
    "class": "class Reader:\n def __init__(self): self.bias = 0\n def read(self, index): return int(index == 33)",
    "constructor": "Reader.__init__ = lambda self: setattr(self, 'bias', 1)",
    "method": "Base.hook = lambda self, index: int(index == 33)",
    "override": "Data.hook = lambda self, index: int(index == 33)",
    "entry point": "Data.__getitem__ = lambda self, index: index + (index == 33)",
    "autoreload": "helper.__code__ = (lambda index: index + (index == 33)).__code__",
    "new class attribute": "Data.extra = 1",
}


@pytest.fixture
def notebook(monkeypatch):
    module = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", module)
    exec(CELLS, vars(module))
    return module


def samples(dataset, loader=DataLoader, **options):
    return torch.cat(list(loader(dataset, batch_size=10, **options))).tolist()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("edit", EDITS)
def test_code_that_is_defined_again_is_noticed_and_stores_nothing(notebook, cache_dir, edit, workers):
    dataset = CachedDataset(notebook.Data(), cache_dir)
    dataset.warm(0, indices=range(30), progress=False)
    exec(EDITS[edit], vars(notebook))
    with cache_warnings() as found:
        assert samples(dataset, num_workers=workers) == samples(dataset.dataset) != list(range(40))
    assert [type(each) for each in found] == [StaleCacheWarning] and dataset.stats().entries == 30


def test_running_a_cell_again_unchanged_is_no_change(notebook):
    dataset = filled(notebook.Data())
    exec(CELLS, vars(notebook))
    assert samples(dataset) == list(range(40)) and dataset.stats().misses == 0


@pytest.mark.parametrize("options", [{}, {"fingerprint": "v1"}])
def test_a_cached_function_follows_its_helpers(notebook, options):
    exec(
        "def load(index): return helper(index)\nclass Own:\n def load(self, index): return helper(index)",
        vars(notebook),
    )
    function, method = cached(**options)(notebook.load), cached(**options)(notebook.Own.load)
    kept = notebook.Own()
    for source, want in ((CELLS, 33), (EDITS["helper"], 34), ("def helper(index): return index", 33)):
        exec(source, vars(notebook))
        assert [function(33), method(kept, 33), method(notebook.Own(), 33)] == [want] * 3


def test_two_definitions_that_come_before_the_first_read_get_two_folders(notebook, cache_dir):
    paths = []
    for amount in (1, 2, 1):
        exec(CELLS, vars(notebook))
        dataset = CachedDataset(notebook.Data(), cache_dir, spot_check=False)
        exec(f"class Hook:\n def __call__(self, index): return {amount} * (index == 33)", vars(notebook))
        dataset.hook = notebook.Hook()
        assert samples(dataset)[33] == 33 + amount
        paths.append(dataset.path)
    assert paths[0] == paths[2] != paths[1] and dataset.stats().misses == 0


class Labelled(torch.utils.data.Dataset):
    def __init__(self, table, look_up):
        self.table, self.look_up = table, look_up

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return int(self.look_up(self.table, index))


def item(table, index):
    return table[index]


def set_item(table):
    table[33] = 1


def set_cell(frame):
    frame.loc[33, "label"] = "1" if frame["label"].dtype != int else 1


def cell(frame, index):
    return frame["label"].iloc[index]


ROWS = 3000
TABLES = {
    "list": (lambda: [0] * 200_000, item, set_item),
    "dict": (lambda: dict.fromkeys(range(ROWS), 0), item, set_item),
    "array": (lambda: np.zeros(500_000), item, set_item),
    "object array": (lambda: np.zeros(ROWS, object), item, set_item),
    "bytearray": (lambda: bytearray(ROWS), item, set_item),
    "array.array": (lambda: array.array("i", [0] * ROWS), item, set_item),
    "tensor through numpy": (lambda: torch.zeros(ROWS), item, lambda table: set_item(table.numpy())),
    "pairs": (lambda: [("a", 0)] * ROWS, lambda rows, i: rows[i][1], lambda rows: rows.__setitem__(33, ("a", 1))),
    "dicts": (lambda: [{"y": 0} for _ in range(ROWS)], lambda rows, i: rows[i]["y"], lambda rows: rows[33].update(y=1)),
    "objects": (
        lambda: [types.SimpleNamespace(y=0) for _ in range(100)],
        lambda rows, i: rows[i].y,
        lambda rows: setattr(rows[33], "y", 1),
    ),
    "frame": (lambda: pandas.DataFrame({"label": [0] * ROWS, "name": "x"}), cell, set_cell),
    "strings in a frame": (lambda: pandas.DataFrame({"label": ["0"] * ROWS}), cell, set_cell),
    "series": (lambda: pandas.Series([0] * ROWS), item, set_item),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("name", TABLES)
def test_one_row_edited_in_place_is_noticed_by_the_next_epoch(name, loader, workers, monkeypatch):
    # With no time in hand, only what is guaranteed is checked.
    monkeypatch.setattr(schedule.TableSchedule, "_budget_now", lambda self: 0.0)
    make, look_up, edit = TABLES[name]
    dataset = CachedDataset(Labelled(make(), look_up))
    for _ in range(2):
        assert not any(samples(dataset, loader, num_workers=workers))
    edit(dataset.table)
    with cache_warnings():
        assert sum(samples(dataset, loader, num_workers=workers, shuffle=True)) == 1


def test_a_large_table_is_covered_in_turns_within_its_budget(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(schedule, "time", types.SimpleNamespace(monotonic=lambda: next(clock) * 1e-3))
    monkeypatch.setattr(schedule, "_FIRST_BUDGET", 0.0)
    monkeypatch.setattr(schedule, "_RESERVE", 0.0)
    dataset = filled(Labelled(np.zeros(40 << 20, np.uint8), lambda table, index: table[index - 40]))
    checks, check = [], schedule.Table.check
    monkeypatch.setattr(schedule.Table, "check", lambda table, parts=None: checks.append(parts) or check(table, parts))
    dataset.table[-1] = 1
    with cache_warnings() as found:
        reads = next(count for count in range(10_000) if dataset[39] == 1)
    assert reads > 20 and len(found) == 1
    assert len([parts for parts in checks if parts is not None]) <= 0.02 * next(clock) + 1


@pytest.mark.parametrize("workers", [1, 2])
def test_a_large_table_is_checked_whole_when_our_loader_begins_an_epoch(monkeypatch, workers):
    monkeypatch.setattr(schedule, "_FIRST_BUDGET", 0.0)
    monkeypatch.setattr(schedule, "_RESERVE", 0.0)
    dataset = filled(Labelled(np.zeros(40 << 20, np.uint8), lambda table, index: table[index - 40]))
    assert sum(samples(dataset, DataLoader, num_workers=workers)) == 0
    dataset.table[-1] = 1
    with cache_warnings():
        assert sum(samples(dataset, DataLoader, num_workers=workers)) == 1


def test_a_worker_checks_a_large_table_whole_before_it_stores_anything(monkeypatch):
    monkeypatch.setattr(schedule.TableSchedule, "_budget_now", lambda self: 0.0)
    dataset = CachedDataset(Labelled(np.zeros(40 << 20, np.uint8), item))
    dataset.warm(0, indices=range(10), progress=False)
    dataset.table[33] = 1
    with cache_warnings():
        assert sum(samples(dataset, num_workers=1)) == 1
    assert dataset.stats().entries == 10


def in_shared_memory(request):
    block = shared_memory.SharedMemory(create=True, size=8)
    request.addfinalizer(block.unlink)
    return block


def managed(request):
    manager = multiprocessing.Manager()
    request.addfinalizer(manager.shutdown)
    return manager.Value("i", 0)


COUNTERS = {
    "tensor": (lambda _: torch.zeros(1).share_memory_(), lambda it: it[0], lambda it, n: it.fill_(n)),
    "value": (lambda _: multiprocessing.Value("i"), lambda it: it.value, lambda it, n: setattr(it, "value", n)),
    "array": (lambda _: multiprocessing.Array("i", 2), lambda it: it[1], lambda it, n: it.__setitem__(1, n)),
    "numpy": (lambda _: np.frombuffer(multiprocessing.RawArray("d", 1)), lambda it: it[0], lambda it, n: it.fill(n)),
    "block": (in_shared_memory, lambda it: it.buf[0], lambda it, n: it.buf.__setitem__(0, n)),
    "manager": (managed, lambda it: it.value, lambda it, n: setattr(it, "value", n)),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("name", COUNTERS)
def test_a_counter_in_shared_memory_reaches_persistent_workers(request, name, loader):
    make, get, put = COUNTERS[name]
    dataset = CachedDataset(Labelled(make(request), lambda counter, index: get(counter) * (index == 33)))
    batches = loader(dataset, batch_size=10, num_workers=2, persistent_workers=True)
    with cache_warnings():
        for number in (0, 1, 2, 0):
            put(dataset.table, number)
            assert int(sum(map(sum, batches))) == number
    assert dataset.stats().hits == 40


SPAWNED = """
    from support import *

    SCALE = 1

    class Data:
        def __len__(self):
            return 8
        def __getitem__(self, index):
            return index * SCALE

    if __name__ == "__main__":
        SCALE = 2
        dataset = CachedDataset(Data(), "cache", spot_check=False)
        with cache_warnings() as found:
            dataset[0]
            in_workers = list(DataLoader(dataset, 8, num_workers=1, multiprocessing_context="spawn"))[0]
        print(int(in_workers[7]), dataset[7], len(found), "SCALE" in str(found[0]))
"""


def test_a_spawned_worker_whose_global_differs_stores_nothing(tmp_path):
    assert python(tmp_path, SPAWNED).stdout.split() == ["7", "14", "1", "True"]


def test_a_pickle_that_is_loaded_under_new_code_stores_nothing(notebook):
    dataset = CachedDataset(notebook.Data())
    assert dataset[0] == 0
    pickled = pickle.dumps(dataset)
    exec(EDITS["helper"], vars(notebook))
    with pytest.warns(StaleCacheWarning, match="helper"):
        assert pickle.loads(pickled)[33] == 34
    exec(CELLS, vars(notebook))
    assert dataset[33] == 33


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))])
def test_a_changed_copy_never_serves_the_original(duplicate):
    original = CachedDataset(Labelled([0] * 40, item))
    changed = duplicate(original)
    changed.table[33] = 1
    assert (sum(samples(changed)), sum(samples(original)), sum(samples(changed))) == (1, 0, 1)
    assert changed.path != original.path and original.stats().complete


@pytest.fixture
def beside_a_thread():
    """As in a notebook. Alone, decoding is taken to have made whatever change appears during it."""
    stop = threading.Event()
    threading.Thread(target=stop.wait).start()
    yield
    stop.set()


@pytest.mark.parametrize("transform", [v2.Resize(4), albumentations.Compose([albumentations.Resize(4, 4)])])
def test_a_librarys_setting_changed_by_another_thread_during_a_decode(transform, beside_a_thread):
    transform = copy.deepcopy(transform)
    begun, changed = threading.Event(), threading.Event()
    is_torchvision = isinstance(transform, v2.Resize)

    def make(index):
        if index == 5:
            begun.set()
            changed.wait(30)
        return len(
            transform(torch.ones(8, 8, 8))[0] if is_torchvision else transform(image=np.ones((8, 8), "u1"))["image"]
        )

    dataset = CachedDataset(Made(make), spot_check=False)
    assert dataset[0] == 4
    reader = threading.Thread(target=dataset.__getitem__, args=(5,))
    reader.start()
    assert begun.wait(30)
    setattr(transform, "size", [6]) if is_torchvision else setattr(transform.transforms[0], "height", 6)
    changed.set()
    reader.join(30)
    with pytest.warns(StaleCacheWarning):
        assert dataset[0] == 6
    assert dataset.stats().entries == 1


class Busy(torch.utils.data.Dataset):
    """Keeps all the usual kinds of working state."""

    def __init__(self):
        self.memo, self.slots, self.lazy, self.last, self.calls = {}, [None] * 200, None, -1, 0
        self.rows = [{"path": str(index)} for index in range(200)]
        self.pictures = [Image.new("L", (2, 2)) for _ in range(200)]
        self.scratch = np.zeros(50)

    @functools.cached_property
    def table(self):
        return list(range(200))

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if self.lazy is None:
            self.lazy = pandas.Series(range(200))
        if index not in self.memo:
            self.memo[index] = self.slots[index] = torch.tensor(index)
        row = self.rows[index]
        row["value"] = self.table[index] + self.pictures[index].getpixel((0, 0))
        self.scratch[:] = index
        self.last, self.calls = max(index, self.last), self.calls + 1
        return int(self.memo[index] + self.slots[index] + self.lazy[index] + row["value"] + self.scratch[3])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loader", LOADERS)
def test_working_state_does_not_stop_the_filling(loader, workers, beside_a_thread):
    dataset = CachedDataset(Busy())
    for _ in range(2):
        assert samples(dataset, loader, num_workers=workers) == list(range(0, 1000, 5))
    assert (dataset.stats().hits, dataset.stats().misses) == (200, 200)


class Remembering(torch.utils.data.Dataset):
    def __init__(self):
        self.memo, self.scale, self.lazy = {}, 1, None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.lazy = self.lazy or list(range(40))
        return self.memo.setdefault(index, self.lazy[index] * self.scale)


def test_indexing_the_dataset_itself_does_not_stop_the_filling():
    dataset = CachedDataset(Remembering())
    for index in range(40):
        assert dataset.dataset[index] == dataset[index] == index
    assert dataset.stats().complete


def test_what_a_memo_kept_from_another_state_is_not_stored():
    dataset = CachedDataset(Remembering())
    assert dataset[1] == 1
    with cache_warnings():
        dataset.scale = 2
        assert dataset[7] == 14
        dataset.scale = 1
        assert dataset[7] == 14
    assert dataset.stats().entries == 1


def new_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["[PAD]", "[UNK]", *"abc"])}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", model_max_length=8)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loader", LOADERS)
def test_one_tokenizer_for_the_dataset_and_the_collator(loader, workers, beside_a_thread):
    from transformers import DataCollatorWithPadding

    tokenizer = new_tokenizer()
    plain = Made(lambda index: dict(tokenizer("a b " * (1 + index % 5), truncation=True)), 60)
    dataset, options = CachedDataset(plain), {"collate_fn": DataCollatorWithPadding(tokenizer), "num_workers": workers}
    for _ in range(2):
        got, want = (
            list(map(dict, kind(each, 6, **options))) for kind, each in ((loader, dataset), (TorchLoader, plain))
        )
        assert_same(got, want)
    assert (dataset.stats().hits, dataset.stats().misses) == (60, 60)
    # This affects only the longest samples.
    tokenizer.model_max_length = 9
    with pytest.warns(StaleCacheWarning, match="model_max_length"):
        assert len(dataset[4]["input_ids"]) == 9


def test_a_module_whose_name_starts_like_ours_is_the_users(monkeypatch, cache_dir):
    module = types.ModuleType("worker_cache_experiments")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(
        "class Step:\n def __init__(self, n): self.n = n\n def __call__(self, _, i): return self.n * (i == 33)",
        vars(module),
    )
    one, two = (CachedDataset(Labelled(None, module.Step(n)), transform=identity) for n in (1, 2))
    assert (sum(samples(one)), sum(samples(two))) == (1, 2)
    one.look_up.n = 3
    with pytest.warns(StaleCacheWarning):
        assert sum(samples(one)) == 3


TOTAL = 0


def writes_in_many_ways(self, index):
    global TOTAL
    TOTAL += 1
    self.count += 1
    self.inner.position, self.table[index][0] = index, self.read_only[index]
    row = self.rows[index]
    row["x"] = len(self.also_read_only)
    copied = dict(self.templates[index])
    copied["x"] = self.counter.value = 0
    for reader in self.readers:
        reader.calls += 1
    self.log.append(index if index else self.default)
    self.buffer.copy_(self.source)


def test_the_writes_that_bytecode_shows():
    found = writes_of(writes_in_many_ways.__code__)
    assigned = {"TOTAL", ".count", ".inner.position", ".counter.value", ".readers.calls"}
    assert set(map(".".join, found.assigned)) == assigned
    assert set(map(".".join, found.edited)) == {".table", ".rows", ".log", ".buffer"}
