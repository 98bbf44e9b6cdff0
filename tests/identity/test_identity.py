"""Edits that must start a new cache, and edits that must not."""

import importlib
import itertools
import multiprocessing
import sys
import textwrap
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Archive, Images, Made, archives, cache_warnings, python

from worker_cache import CachedDataset, DataLoader, StaleCacheWarning
from worker_cache._records.disk.manifest import Manifest
from worker_cache._reflection.origins import is_users

HELPERS = """
import functools

SCALE = 2

def decode(index):
    return index * SCALE

@functools.lru_cache
def remembered(index):
    return index + 10

def late(index):
    return index + 20

def unused():
    return "unused"

class Reader:
    def __init__(self):
        self.bias = 30
    def read(self, index):
        return index + self.bias
"""
DATA = '''
import dataclasses, functools, logging, threading
import numpy as np
import torch
import project_helpers as helpers
from project_helpers import Reader, remembered

OFFSET = 5
TABLE = {"a": [1, 2], "b": {"x", "y", "z"}}

def shifted(amount):
    return lambda value: value + amount

shift = shifted(3)

@dataclasses.dataclass
class Resize:
    size: int
    def __call__(self, value):
        return value % self.size

class Base(torch.utils.data.Dataset):
    LIMIT = 1000
    @property
    def limit(self):
        return self.LIMIT

class Data(Base):
    """Docs."""
    def __init__(self, files, gain=1):
        self.files, self.gain = files, gain
        self.steps = [Resize(97), functools.partial(max, 0)]
        self.weights = np.arange(1000)
        self.bias = torch.zeros(3)
        self.handle = None
    def __len__(self):
        return len(self.files)
    def __getitem__(self, index, extra=0):
        from project_late import late
        try:
            value = helpers.decode(index) + remembered(index)
            value += late(index)
        except KeyError:
            value = 0
        value = shift(value) + Reader().read(index) + OFFSET + len(TABLE) + extra
        for step in self.steps:
            value = step(value)
        return min(value * self.gain, self.limit) if index not in {"p", "q"} else 0
    def plot(self):
        return "plot"

def make():
    return Data(["a.jpg", "b.jpg", "c.jpg"])
'''


@pytest.fixture
def wrap(tmp_path, cache_dir, monkeypatch):
    """Imports the little project afresh, after an edit, and wraps its dataset."""
    counter = itertools.count()
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(old="", new=""):
        assert old in HELPERS + DATA
        folder = tmp_path / f"project{next(counter)}"
        folder.mkdir()
        for name, source in (("project_helpers", HELPERS), ("project_late", HELPERS), ("project_data", DATA)):
            (folder / f"{name}.py").write_text(source.replace(old, new) if old else source)
            sys.modules.pop(name, None)
        monkeypatch.syspath_prepend(folder)
        return CachedDataset(importlib.import_module("project_data").make(), cache_dir)

    return load


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"c.jpg"])', '"c.jpg"], gain=2)', "attribute gain changed from 1 to 2"),
        ('"a.jpg", "b.jpg"', '"b.jpg", "a.jpg"', "attribute files changed"),
        ('"c.jpg"]', '"c.jpg", "d.jpg"]', "length changed from 3 to 4"),
        ("value * self.gain", "value + self.gain", "Data.__getitem__ changed"),
        ("extra=0", "extra=1", "Data.__getitem__ changed"),
        ("except KeyError", "except OSError", "Data.__getitem__ changed"),
        ("index * SCALE", "index * SCALE + (index == 987654)", "project_helpers.decode changed"),
        ("SCALE = 2", "SCALE = 3", r"SCALE \(used by decode\) changed from 2 to 3"),
        ("index + 10", "index + 11", "remembered"),
        ("index + 20", "index + 21", "project_late.late changed"),
        ("self.bias = 30", "self.bias = 31", "Reader.__init__ changed"),
        ("index + self.bias", "index - self.bias", "Reader.read changed"),
        ("OFFSET = 5", "OFFSET = 5.0", "OFFSET"),
        ('"z"}', '"w"}', "TABLE"),
        ("[1, 2]", "(1, 2)", "TABLE"),
        ("shifted(3)", "shifted(4)", "shift "),
        ("Resize(97)", "Resize(98)", "attribute steps changed"),
        ("max, 0", "min, 0", "attribute steps changed"),
        ("value % self.size", "value // self.size", "Resize.__call__ changed"),
        ("LIMIT = 1000", "LIMIT = 999", "Base.LIMIT changed"),
        ("return self.LIMIT", "return -self.LIMIT", "Base.limit changed"),
        ("np.arange(1000)", "np.arange(1000) + (np.arange(1000) == 501)", "attribute weights changed"),
        ("torch.zeros(3)", "torch.ones(3)", "attribute bias changed"),
        ("self.handle = None", "self.handle = False", "attribute handle is new"),
    ],
)
def test_a_change_starts_a_new_cache_and_is_named(wrap, old, new, said):
    before = wrap()
    with pytest.warns(StaleCacheWarning, match=said):
        assert wrap(old, new).path != before.path
    assert before.path.exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("OFFSET = 5", "# A comment.\n\n\nOFFSET = 5"),
        ("extra=0):", 'extra=0):\n        """Now with docs."""\n        # and a comment'),
        ('"""Docs."""', ""),
        ("helpers.decode(index) + remembered(index)", "(\n helpers.decode(\n index,\n )\n + remembered(index)\n)"),
        ("for step in self.steps:\n            value = step(value)", "for each in self.steps: value = each(value)"),
        ('return "unused"', 'return "edited"'),
        ('return "plot"', 'return "chart"'),
        ("self.handle = None", "self.handle = logging.getLogger(str(id(self)))"),
        ("self.handle = None", "self.handle, self.lock = threading.Event(), threading.RLock()"),
        ("self.handle = None", "self.handle = open(__file__)"),
        ("self.handle = None", "import multiprocessing; self.handle = multiprocessing.Value('i', id(self) % 999)"),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_cache_is_kept(wrap, old, new):
    before = wrap()
    before[0]
    assert wrap(old, new).path == before.path


def test_main_and_import_agree_under_any_hash_seed(tmp_path, cache_dir):
    for name in ("project_helpers", "project_late"):
        (tmp_path / f"{name}.py").write_text(HELPERS)
    show = f"from worker_cache import CachedDataset\nprint(CachedDataset(make(), {str(cache_dir)!r}).path)\n"
    as_main = python(
        tmp_path, DATA + 'if __name__ == "__main__":\n' + textwrap.indent(show, "    "), PYTHONHASHSEED="1"
    )
    imported = python(tmp_path, "from script import make\n" + show, name="other.py", PYTHONHASHSEED="2")
    assert as_main.stdout == imported.stdout and not imported.stderr


def test_notebook_cells_have_no_source_file(cache_dir):
    def run(cell, name):
        namespace = {"__name__": "__main__"}
        exec(compile(cell, name, "exec"), namespace)
        return CachedDataset(namespace["Data"](), cache_dir)

    cell = "def f(i): return i + 1\nclass Data:\n  def __len__(self): return 3\n  def __getitem__(self, i): return f(i)"
    assert run(cell, "<cell 1>").path == run("\n\n" + cell, "<cell 7>").path
    with pytest.warns(StaleCacheWarning, match=r"f \(used by Data.__getitem__\) changed"):
        assert run(cell.replace("+ 1", "+ 2"), "<cell 8>")[0] == 2


def holding(value):
    dataset = Images()
    dataset.held = value
    return dataset


def test_state_that_differs_in_every_run_is_named_and_fingerprint_cures_it(cache_dir):
    CachedDataset(holding(uuid.uuid4()), cache_dir)
    with pytest.warns(StaleCacheWarning, match="attribute held changed.*fingerprint="):
        CachedDataset(holding(uuid.uuid4()), cache_dir)
    with cache_warnings():
        paths = [CachedDataset(holding(uuid.uuid4()), cache_dir, fingerprint=name).path for name in ("v1", "v1", "v2")]
    assert paths[0] == paths[1] != paths[2]


def chain(last):
    node = [last]
    for _ in range(5000):
        node = {"next": node}
    return node


def ring(last):
    nodes = [last]
    nodes.append(nodes)
    return nodes


def linear(last):
    layer = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(layer.weight, last)
    torch.nn.init.zeros_(layer.bias)
    return layer


@pytest.mark.parametrize(
    "make",
    [
        chain,
        ring,
        linear,
        lambda last: [(Path(f"{index}.jpg"), index) for index in (*range(5000), last)],
        lambda last: np.array(["a", last], object),
        lambda last: {frozenset({"a", last}), None},
        lambda last: torch.eye(3).to_sparse() * last,
        lambda last: 2**100 + last,
        lambda last: torch.utils.data.TensorDataset(torch.tensor([last])),
        lambda last: Made(lambda index: index + last).__getitem__,
    ],
)
def test_awkward_state_is_stable_and_sensitive(make):
    first, again, other = (CachedDataset(holding(make(last))).path.name for last in (1, 1, 2))
    assert first == again != other


class Draws(Images):
    def __init__(self, used, idle):
        super().__init__()
        self.used, self.idle = np.random.default_rng(used), np.random.default_rng(idle)

    def __getitem__(self, index):
        return self.used.random()


def test_only_a_generator_that_decoding_uses_is_identity():
    first, other_idle, other_used = (CachedDataset(Draws(*seeds)).path.name for seeds in ((1, 1), (1, None), (2, 1)))
    assert first == other_idle != other_used


def test_slices_of_a_memory_map_differ(tmp_path):
    np.save(tmp_path / "all.npy", np.zeros(100))
    names = [CachedDataset(holding(np.load(tmp_path / "all.npy", "r")[at : at + 50])).path.name for at in (0, 0, 50)]
    assert names[0] == names[1] != names[2]


def test_a_hook_that_only_a_library_calls_counts():
    def module(amount):
        namespace = {"torch": torch, "__name__": "__main__"}
        exec(f"class Net(torch.nn.Module):\n  def forward(self, x): return x + {amount}", namespace)
        return namespace["Net"]()

    assert CachedDataset(holding(module(1))).path.name != CachedDataset(holding(module(2))).path.name


def test_installed_packages_count_by_version(cache_dir, monkeypatch):
    CachedDataset(Images(), cache_dir)
    monkeypatch.setattr(np, "__version__", "99.0")
    with pytest.warns(StaleCacheWarning, match="package numpy changed from .* to 99.0"):
        CachedDataset(Images(), cache_dir)


CALLS, LOG = 0, []


class Counting(Images):
    reads = 0

    def __init__(self):
        super().__init__()
        self.calls, self.shared, self.value = 0, torch.zeros(24).share_memory_(), multiprocessing.Value("i")

    def __getitem__(self, index):
        global CALLS
        CALLS += 1
        LOG.append(index)
        Counting.reads += 1
        self.calls += 1
        self.shared[index] += 1
        with self.value.get_lock():
            self.value.value += 1
        return index


def test_counters_and_logs_are_not_state(cache_dir):
    dataset = Counting()
    for hits in (0, 24):
        wrapped = CachedDataset(dataset, cache_dir)
        list(DataLoader(wrapped, num_workers=hits // 12))
        assert wrapped.stats().hits == hits


def test_a_list_that_only_an_installed_base_class_reads_is_state():
    class Growing(torch.utils.data.StackDataset):
        def grow(self, part):
            self.datasets.append(part)

    assert CachedDataset(Growing([1])).path.name != CachedDataset(Growing([2])).path.name


def test_a_handle_that_decoding_reads_stands_for_its_file(tmp_path):
    first, again, other = (CachedDataset(Archive(path)).path.name for path in archives(tmp_path))
    assert first == again != other


def test_unusual_datasets_can_be_wrapped():
    class Forwarding(Images):
        def __getattr__(self, name):
            return {}[name]

    assert CachedDataset(Forwarding())[0][1] == CachedDataset(holding(torch.nn.LazyLinear(2)))[0][1] == 0


def test_credentials_stay_out_of_the_manifest(cache_dir):
    dataset = Images()
    dataset.api_token, dataset.url = "hunter2", "db://me:hunter2@host"
    assert "hunter2" not in (CachedDataset(dataset, cache_dir).path / "manifest.json").read_text()


@pytest.mark.parametrize("row", [Path, lambda name: (Path(name), 1), lambda name: (1, name), lambda name: (name,) * 20])
def test_every_row_of_a_long_table_counts(row):
    names = [f"a/{number}" for number in range(2000)]
    swapped = [*names[:900], names[901], names[900], *names[902:]]
    tables = (names, list(names), swapped, [*names[:-1], "/a/1999"], [*names[:-1], "a1999"])
    first, again, *others = (CachedDataset(holding(list(map(row, table)))).path.name for table in tables)
    assert first == again and len({first, *others}) == 4


def test_a_package_installed_outside_site_packages_is_not_the_users_code(tmp_path):
    (tmp_path / "kit-1.0.dist-info").mkdir()
    (tmp_path / "kit-1.0.dist-info" / "RECORD").write_text("kit/__init__.py,,\nsingle.py,,\n")
    files = {"kit.part": "kit/part.py", "single": "single.py", "mine": "mine.py", "own.kit": "own/kit/__init__.py"}
    found = [name for name, file in files.items() if is_users({"__name__": name, "__file__": str(tmp_path / file)})]
    assert found == ["mine", "own.kit"]


def test_attributes_are_named_however_many_parts_there_are():
    code = {f"Big.method{number}": "#1" for number in range(6000)}
    old, new = (Manifest.of("dataset", "Big", "mmap", 1, {"attribute size": size, **code}) for size in "12")
    assert new.explain(old) == "attribute size changed from 1 to 2"
