import dataclasses
import enum
import functools
import itertools
import mmap
import os
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Archive, Made, archives, assert_same, cache_warnings, python

from worker_cache import DataLoader, FrozenRandomnessWarning, StaleCacheWarning, cached


def test_shared_by_workers_epochs_and_runs(backend, cache_dir, tally):
    def load(name):
        tally.add(name)
        return {"name": name, "data": torch.full((3,), len(name))}

    for misses in (30, 0):
        function = cached(cache_dir, backend=backend)(load)
        loader = DataLoader(
            Made(lambda i, function=function: function("x" * (i % 30)), 60), batch_size=None, num_workers=2
        )
        for _ in range(2):
            assert [int(sample["data"][0]) for sample in loader] == [*range(30)] * 2
        stats = function.stats()
        assert (stats.hits, stats.misses, stats.entries) == (120 - misses, misses, 30)
        assert misses < len(tally.take()) <= misses + 6
    function.clear()
    assert function.stats().entries == 0


SPAWNED = """
    import sys
    from support import *
    from worker_cache import cached

    tally = Tally("tally")

    @cached(spot_check=False)
    def square(number):
        tally.add(number)
        return number**2

    def cube(number):
        tally.add(number)
        return number**3

    class Data(Images):
        def __init__(self):
            super().__init__(8)
            self.cube = cached(spot_check=False)(cube)

        @cached(backend="lmdb", spot_check=False)
        def scaled(self, number):
            tally.add(number)
            return number * self.side

        def __getitem__(self, index):
            return square(index), self.scaled(index), self.cube(index)

    if __name__ == "__main__":
        data = Data()
        for workers in (2, 1):
            loader = TorchLoader(data, batch_size=None, num_workers=workers, multiprocessing_context=sys.argv[1])
            assert list(loader) == [[i**2, 8 * i, i**3] for i in range(8)]
        print(len(tally.take()), *(each.stats().hits for each in (square, data.scaled, data.cube)))
"""


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.soak)])
def test_spawned_workers_reach_the_same_temporary_cache(tmp_path, method):
    assert python(tmp_path, SPAWNED, method).stdout.split() == ["24", "8", "8", "8"]
    assert not list(Path(os.environ["WORKER_CACHE_DIR"]).glob("*/*"))


def test_equal_keys_match():
    @cached
    def add(a, b=2, *rest, **named):
        return int(a) + b

    assert {add(1), add(np.int64(1)), add(a=1), add(1, 2), add(b=np.uint8(2), a=1)} == {3}
    add(1, x=1, y=2), add(1, y=2, x=1)
    assert add.stats().entries == 2 and add.__name__ == "add"


@dataclasses.dataclass
class Window:
    row: int


class Mode(enum.IntEnum):
    ONE = 1


def test_different_keys_never_collide():
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        (1,),
        [1],
        {1},
        {1: 1},
        {1: True},
        None,
        Path("1"),
        Mode.ONE,
        Window(1),
        2**64 + 1,
    ]
    values += [
        np.array([1]),
        np.array([[1]]),
        np.array([1], np.uint64),
        torch.tensor([1]),
        ("a", "b"),
        ("ab",),
        0.0,
        -0.0,
    ]
    values += [
        ["path", "1"],
        np.arange(4).reshape(2, 2),
        np.arange(4).reshape(2, 2).T,
        slice(1),
        range(1),
        np.timedelta64(1, "ns"),
    ]
    show = cached()(lambda *args: repr(args))
    for _ in range(2):
        assert [show(value) for value in values] == [repr((value,)) for value in values]
    assert (show.stats().entries, show.stats().hits) == (len(values), len(values))


def test_an_argument_that_cannot_be_a_key_is_refused_by_name():
    def read(path, lock):
        return path

    with pytest.raises(TypeError, match=r"argument 'lock' is or holds a _thread.lock.*key="):
        cached()(read)("a", [threading.Lock()])
    keyed = cached(key=lambda path, lock: path)(read)
    assert keyed("a", threading.Lock()) == keyed("a", lock=threading.Lock()) == "a" and keyed.stats().hits == 1


SETTINGS = {"scale": 2}


class Reader:
    def __init__(self, scale):
        self.scale, self.epoch, self.calls, self.lock = scale, 0, 0, threading.Lock()

    def factor(self):
        return self.scale

    def read(self, number):
        self.calls += 1
        return number * self.factor()


@pytest.mark.parametrize("options", [{}, {"key": lambda self, number: number}, {"fingerprint": "v1"}])
def test_a_method_is_keyed_by_the_state_that_it_uses(options):
    class Cached(Reader):
        read = cached(**options)(Reader.read)

    two, twin, three = Cached(2), Cached(2), Cached(3)
    assert [two.read(5), twin.read(5), three.read(5), two.read(5)] == [10, 10, 15, 10]
    two.epoch = 1
    assert two.read(number=5) == 10 and two.read.stats().misses == 2
    two.scale = 4
    assert two.read(5) == 20


def test_bound_methods_and_globals_are_watched(monkeypatch):
    reader = Reader(2)
    read, scaled = cached()(reader.read), cached()(lambda number: number * SETTINGS["scale"])
    assert (read(5), scaled(5)) == (10, 10)
    reader.scale = 3
    monkeypatch.setitem(SETTINGS, "scale", 3)
    assert (read(5), scaled(5)) == (15, 15)


def test_instances_that_differ_only_in_a_handle(tmp_path):
    class Cached(Archive):
        read = cached()(Archive.__getitem__)

    assert [Cached(path).read(0) for path in archives(tmp_path)] == [b"a", b"a", b"b"]
    assert Cached.read.stats().hits == 1

    class Video:
        def __init__(self, value, path=None):
            self.frames, self.path = mmap.mmap(-1, 1), path
            self.frames[0] = value

        @cached
        def read(self):
            return self.frames[0]

    assert [Video(1, "one.mp4").read(), Video(2, "two.mp4").read()] == [1, 2]
    with pytest.raises(TypeError, match="open handle"):
        Video(3).read()


def test_a_shared_counter_does_not_split_the_cache():
    counter = torch.zeros(1).share_memory_()

    @cached(spot_check=False)
    def load(number):
        counter.add_(1)
        return number

    for _ in range(3):
        list(DataLoader(Made(load), num_workers=1))
    assert counter.item() == 8


def test_recursion_and_private_results(cache_dir):
    for _ in range(2):

        @cached(cache_dir)
        def fibonacci(n):
            return np.array(n) if n < 2 else np.array(fibonacci(n - 1) + fibonacci(n - 2))

        fibonacci(40)[...] = 0
        assert_same(fibonacci(40), np.array(102334155))


def test_changed_files_and_randomness_are_noticed(tmp_path, cache_dir):
    def text(path):
        return path.read_text()

    path = tmp_path / "file"
    tracked = cached(source_files=lambda path: path)(text)
    for content in ("old", "newer"):
        path.write_text(content)
        with cache_warnings() as found:
            assert tracked(path) == cached(cache_dir)(text)(path) == content
    assert [type(each) for each in found] == [StaleCacheWarning] * 2
    with pytest.warns(FrozenRandomnessWarning):
        cached()(lambda: torch.rand(1))()


def test_misuse():
    with pytest.raises(TypeError, match="CachedIterableDataset"):
        cached()(lambda: (yield))
    with pytest.raises(TypeError, match="below @staticmethod"):
        cached()(staticmethod(len))
    with pytest.raises(TypeError, match="missing a required argument"):
        cached()(lambda a: a)()
    with pytest.raises(TypeError, match="same arguments as the function: self, number"):
        cached(key=lambda number: number)(Reader.read)
    assert pickle.loads(pickle.dumps(cached()(abs)))(-2) == 2


def first_of(rows):
    return rows[0]


class Rows:
    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def __getitem__(self, index):
        return self.rows[index]

    def __len__(self):
        return len(self.rows)

    def __call__(self):
        return self.rows[-1], self.epoch


@pytest.mark.parametrize(
    "method",
    [
        lambda self: self[0],
        lambda self: len(self),
        lambda self: self(),
        lambda self: first_of(self),
        lambda self, at=0: (self, at)[0][at],
        lambda self: [self[at] for at in (0,)],
        lambda self: getattr(self, "ro" + "WS".lower())[0],
    ],
)
def test_state_that_a_method_reaches_indirectly_counts(method):
    function, first, second = cached(spot_check=False)(method), Rows([1]), Rows([2, 3])
    assert [function(first), function(second)] == [method(first), method(second)]
    first.rows = [4, 5, 6]
    assert function(first) == method(first)


def test_special_methods_do_not_count_for_a_method_that_uses_only_attributes():
    function = cached(spot_check=False)(lambda self: self.rows[0] if hasattr(self, "rows") else None)
    rows = Rows([1])
    for rows.epoch in range(3):
        assert function(rows) == 1
    assert function.stats().misses == 1


def test_new_weights_in_a_model_that_a_method_calls():
    function, rows = cached(lambda self: self.model(torch.ones(2)).item()), Rows([])
    rows.model = torch.nn.Linear(2, 1)
    for _ in range(3):
        assert function(rows) == rows.model(torch.ones(2)).item()
        rows.model.load_state_dict(torch.nn.Linear(2, 1).state_dict())


def bare(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def doubles_by_default(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **{"scale": 2, **kwargs})

    return wrapper


def takes_an_option(function):
    @functools.wraps(function)
    def wrapper(*args, negate=False, **kwargs):
        return function(*args, **kwargs) * (-1 if negate else 1)

    return wrapper


@pytest.mark.parametrize("decorate", [bare, doubles_by_default, takes_an_option, torch.no_grad(), functools.lru_cache])
@pytest.mark.parametrize("options", [{}, {"fingerprint": "v1"}])
def test_no_decorator_makes_different_calls_one(decorate, options, cache_dir):
    def first(self, number, scale=1):
        return number * scale + self.scale

    def second(self, number, scale=1):
        return -number

    class Plain(Reader):
        one, two = decorate(first), decorate(second)

    class Cached(Reader):
        one, two = (cached(cache_dir, **options)(decorate(each)) for each in (first, second))

    calls = [((3,), {}), ((4,), {}), ((3,), {"scale": 1}), ((), {"number": 5})]
    calls += [((3,), {"negate": True})] if decorate is takes_an_option else []
    with cache_warnings():
        for _, scale, name, (args, kwargs) in itertools.product(range(2), (10, 20), ("one", "two"), calls):
            assert getattr(Cached(scale), name)(*args, **kwargs) == getattr(Plain(scale), name)(*args, **kwargs)
    assert Cached.one.stats().hits >= 2 * len(calls)


def test_a_first_argument_that_only_looks_like_an_instance():
    class Helpers:
        @cached
        def square(number):
            return number**2

    @cached
    def name_of(cls):
        return f"class {cls}"

    assert [Helpers.square(2), Helpers.square(3)] == [4, 9]
    values = [1, 2, "a", "b", Path("a/b"), Mode.ONE, np.ones(2), np.zeros(2), None]
    assert list(map(name_of, values)) == [f"class {value}" for value in values]
