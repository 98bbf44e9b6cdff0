"""Wherever a dataset draws, its batches and the generators end up as without a cache, unless it asks to be frozen."""

import contextlib
import copy
import functools
import json
import logging
import os
import pickle
import random
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import albumentations as A
import cv2
import monai.transforms
import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from strategies import examples
from support import LOADERS, Made, TorchLoader, assert_same, cache_warnings, filled, random_state, seed_all
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torchvision import transforms as v1

from worker_cache import CachedDataset, CachedIterableDataset, DataLoader, FrozenRandomnessWarning, cached
from worker_cache._records.disk import manifest

pytestmark = pytest.mark.filterwarnings("ignore:.*(Nothing is cached|not stored|same order)")

GENERATORS = {
    "python": lambda own: random.random(),
    "numpy": lambda own: np.random.rand(),
    "torch": lambda own: float(torch.rand(())),
    "own python": lambda own: own["python"].random(),
    "own numpy": lambda own: own["numpy"].random(),
    "own legacy": lambda own: own["legacy"].rand(),
    "own torch": lambda own: float(torch.rand((), generator=own["torch"])),
}
PLACES = ["before", "first step", "last step", "after"]


class Drawer:
    """Draws for some pictures, and lets that show in one of twenty of them."""

    def __init__(self, generator, widths):
        self.draw, self.widths = GENERATORS[generator], widths
        self.own = {
            "python": random.Random(1),
            "numpy": np.random.default_rng(1),
            "legacy": np.random.RandomState(1),
            "torch": torch.Generator().manual_seed(1),
        }

    def __call__(self, picture):
        return picture.rotate(180) if picture.width in self.widths and self.draw(self.own) < 0.05 else picture


class Generated:
    def __init__(self, root, draws, has_random_step, works_on_result):
        self.paths, self.works_on_result = sorted(root.rglob("*.png")), works_on_result
        steps = {place: [Drawer(*rest) for at, *rest in draws if at == place] for place in PLACES}
        self.before, self.after = steps["before"], steps["after"]
        flip = [v1.RandomHorizontalFlip()] if has_random_step else []
        self.pipeline = v1.Compose([*steps["first step"], v1.Grayscale(), *flip, *steps["last step"]])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        picture = Image.open(self.paths[index]).convert("RGB")
        for step in self.before:
            picture = step(picture)
        picture = self.pipeline(picture)
        for step in self.after:
            picture = step(picture)
        return picture.convert("RGB") if self.works_on_result else picture, index


def as_bytes(samples):
    return [(picture.tobytes(), index) for picture, index in samples]


def epochs(dataset, loader, count=3, **options):
    seed_all(0)
    batches = loader(dataset, 5, shuffle=True, collate_fn=as_bytes, **options)
    return [list(batches) for _ in range(count)], random_state()


def own_states(dataset):
    steps = [*dataset.before, *dataset.pipeline.transforms, *dataset.after]
    return [
        [GENERATORS[name](step.own) for name in GENERATORS if "own" in name] for step in steps if type(step) is Drawer
    ]


widths = st.sampled_from([range(99), (33,), (41,), (35, 40)])
draws = st.lists(st.tuples(st.sampled_from(PLACES), st.sampled_from(sorted(GENERATORS)), widths), max_size=3)


@pytest.mark.timeout(600)
@examples(200)
@given(
    draws,
    st.booleans(),
    st.booleans(),
    st.sampled_from([DataLoader, TorchLoader]),
    st.sampled_from([0, 0, 0, 1]),
    st.booleans(),
)
def test_generated_datasets(photos, draws, has_random_step, works_on_result, loader, workers, warms):
    plain, inner = (Generated(photos, draws, has_random_step, works_on_result) for _ in range(2))
    with CachedDataset(inner) as dataset:
        if warms:
            dataset.warm(0, progress=False)
        assert epochs(dataset, loader, num_workers=workers) == epochs(plain, TorchLoader, num_workers=workers)
    assert own_states(inner) == own_states(plain)
    assert dataset.stats().hits >= 12


def test_a_live_member_of_a_concatenation_draws_in_its_turn(photos):
    def members():
        kinds = [
            ([("after", "torch", range(99))], False),
            ([], True),
            ([], False),
            ([("before", "torch", (41,))], True),
        ]
        return [Generated(photos, draws, flips, False) for draws, flips in kinds]

    wrapped = list(map(CachedDataset, members()))
    assert epochs(ConcatDataset(wrapped), DataLoader) == epochs(ConcatDataset(members()), TorchLoader)
    assert [each.stats().hits + each.stats().misses for each in wrapped[:3]] == [36] * 3


def seeded(index):
    random.seed(index)
    np.random.seed(index)
    torch.manual_seed(index)
    return random.random(), np.random.rand(5000), torch.rand(index + 1)


def given_a_seed_later(index):
    generator = random.Random()
    generator.seed(index)
    return generator.random()


def seeded_in_a_fork(index):
    with torch.random.fork_rng():
        torch.manual_seed(index)
        return torch.rand(1)


STEADY = {
    "in a fork": seeded_in_a_fork,
    "global generators": seeded,
    "one seed for all": lambda index: (torch.manual_seed(0), torch.rand(3))[1],
    "its own": lambda index: (np.random.default_rng(index).random(), random.Random(index).random()),
    "the older kind": lambda index: np.random.RandomState(index).rand(),
    "given a seed later": given_a_seed_later,
    "a seed in a variable": lambda index, seed=3: np.random.RandomState(seed).rand() + index,
    "a name for a file": lambda index: len(uuid.uuid4().hex) + len(tempfile.mktemp()),
    "new steady steps": lambda index: A.Compose([A.Resize(2, 2)])(image=np.full((4, 4), index, np.uint8)),
    "new steady steps of MONAI": lambda index: float(monai.transforms.Compose([abs])(index)),
    "a branch that is not taken": lambda index: np.random.default_rng().random() if index < 0 else index,
}


@pytest.mark.parametrize("name", STEADY)
def test_what_is_seeded_from_the_index_is_stored_whole(name, tally):
    torch.manual_seed(0)
    dataset = CachedDataset(Made(lambda index: (tally.add(index), STEADY[name](index))[1], 60))
    for _ in range(2):
        assert_same(list(dataset[:]), list(map(STEADY[name], range(60))))
    assert dataset.stats().hits == 60 and len(tally.take()) <= 64


def rare(draw):
    """The draw cannot be seen in the sample, so decoding twice would not find it."""
    return lambda index: seeded(index)[0] if index < 30 else int(draw() > 2)


HIDDEN = {
    "python after seeding": rare(random.random),
    "numpy after seeding": rare(lambda: np.random.rand(3000)[0]),
    "torch after seeding": rare(lambda: torch.rand(3000)[0]),
    "a new generator": rare(lambda: np.random.default_rng().random()),
    "a new one of python": rare(lambda: random.Random().random()),
    "a new one of the older kind": rare(lambda: np.random.RandomState().rand()),
    "the system": rare(lambda: random.SystemRandom().random()),
    "the worker's seed": rare(lambda: random.Random(torch.initial_seed()).random()),
    "a seed that is drawn": rare(lambda: random.seed(random.getrandbits(32)) or 0 * np.random.rand()),
    "a seed that is None": rare(lambda seed=None: np.random.RandomState(seed).rand()),
    "the system's bytes": rare(lambda: os.urandom(1)[0] / 256),
    "a new choice of steady steps": rare(
        lambda: A.OneOf([A.NoOp(), A.NoOp()], p=1)(image=np.zeros((2, 2)))["image"].sum()
    ),
    "a new step of MONAI": rare(
        lambda: monai.transforms.Compose([monai.transforms.RandFlip(0.01)])(torch.zeros(1, 2, 2)).sum()
    ),
    "a new step": rare(lambda: A.HorizontalFlip(p=0.01)(image=np.zeros((2, 2), np.uint8))["image"].sum()),
    "MONAI's own": rare(lambda: monai.transforms.RandFlip(0.01)(torch.zeros(1, 2, 2)).sum()),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_late_draw_is_never_stored(name, tally):
    dataset = CachedDataset(Made(lambda index: (tally.add(index), HIDDEN[name](index))[1], 40))
    list(dataset[:])
    tally.take()
    list(dataset[30:])
    assert tally.take() == list(range(30, 40))


@functools.cache
def kept_out_of_sight():
    return A.Compose([A.HorizontalFlip(p=0.01)], seed=0)


def forever(generator):
    while True:
        yield generator.random() < 0.01


#: Each gives what to call for a sample, with a generator that is no attribute of the dataset.
OUT_OF_SIGHT = {
    "a library's closure": lambda: torch.no_grad()(np.random.default_rng(0).random),
    "a native method": lambda: random.Random(0).random,
    "a generator's frame": lambda: functools.partial(next, forever(random.Random(0))),
    "a library's memo": lambda: lambda: kept_out_of_sight()(image=np.zeros((2, 2), np.uint8))["image"].sum(),
}


@pytest.mark.parametrize("name", OUT_OF_SIGHT)
def test_a_generator_is_found_wherever_it_is_kept(name):
    kept_out_of_sight()
    draw = OUT_OF_SIGHT[name]()
    dataset = CachedDataset(Made(lambda index: draw() > 2))
    dataset[0]
    assert "live" in repr(dataset)


def test_a_draw_that_takes_numpys_spare_normal_value_is_seen():
    dataset = CachedDataset(Made(lambda index: index > 5 and np.random.randn() > 9))
    np.random.seed(0)
    np.random.randn()
    list(dataset[:7])
    assert "live" in repr(dataset)


def from_the_clock(index):
    seed = int(time.time()) // 1000
    return np.random.default_rng(seed + index).random()


def forked(index):
    with torch.random.fork_rng():
        return torch.rand(1) > 2


UNSEEN = {
    "a generator that is put back": forked,
    "the clock": from_the_clock,
    "the process": lambda index: random.seed(os.getpid() + index) or 0,
    "no seed": lambda index: index > 99 and random.seed(),
    "the worker's seed": lambda index: np.random.default_rng(torch.utils.data.get_worker_info().seed).random(),
    "a child generator": lambda index, parent=np.random.default_rng(0): parent.spawn(1)[0].random() > 2,  # noqa: B008
    "a table of generators": lambda index, table=list(map(random.Random, range(99))): table[-1].random() > 2,  # noqa: B008
}


@pytest.mark.parametrize("name", UNSEEN)
def test_a_seed_that_is_the_same_in_a_second_decode_but_not_in_the_next_epoch(name):
    list(DataLoader(dataset := CachedDataset(Made(UNSEEN[name], 2)), num_workers=1, collate_fn=list))
    assert "live" in repr(dataset)


def test_an_idle_thread_hides_no_draw():
    table = pandas.DataFrame({"same": [1, 1]})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        time.sleep(0.05)
        dataset = CachedDataset(Made(lambda _: int(table.sample(1).iloc[0, 0])))
        dataset[0]
    assert "live" in repr(dataset)


def test_a_wrapper_around_a_live_one_is_live():
    outer = CachedDataset(CachedDataset(Made(lambda _: np.random.default_rng().random() > 2)))
    outer.dataset[0], outer[0]
    assert "live" in repr(outer)


class SeededByEpoch(Generated):
    epoch = 0

    def __getitem__(self, index):
        torch.manual_seed(100 * self.epoch + index)
        return super().__getitem__(index)


def test_a_dataset_that_seeds_from_its_epoch_goes_live(photos):
    dataset = CachedDataset(SeededByEpoch(photos, [], True, True))
    for dataset.epoch in range(3):
        assert as_bytes(dataset[:]) == as_bytes(map(dataset.dataset.__getitem__, range(12)))
    assert dataset.stats().hits == 12


class Buffered:
    """Like a mosaic that mixes in recent samples, it must run exactly once for each read."""

    def __init__(self):
        self.recent, self.rng = [], None

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.recent.append(index)
        return random.choice(self.recent), len(self.recent)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_the_read_that_shows_a_draw_is_not_repeated_where_that_would_show(batch_size):
    got, want = (
        (seed_all(0), list(DataLoader(each, batch_size)))[1] for each in (CachedDataset(Buffered()), Buffered())
    )
    assert_same(got, want)


class MakesItsGenerator(Buffered):
    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.random() < 0.01


def test_a_generator_that_is_made_on_first_use_is_seen():
    dataset = CachedDataset(MakesItsGenerator())
    dataset[0]
    assert "live" in repr(dataset)


def test_draws_on_another_thread_are_not_the_datasets():
    asked, done = threading.Semaphore(0), threading.Semaphore(0)

    def dropout():
        while asked.acquire(timeout=1):
            torch.rand(1)
            done.release()

    (thread := threading.Thread(target=dropout)).start()
    dataset = CachedDataset(Made(lambda index: (asked.release(), done.acquire(), index)))
    list(dataset[:])
    thread.join()
    assert dataset.stats().complete


def noise(index):
    return random.random()


def without_the_mark(folder):
    """As a cache is whose samples were never watched for draws."""
    fields = json.loads((folder / manifest.NAME).read_text())
    del fields["draws"], fields["checksum"]
    (folder / manifest.NAME).write_text(json.dumps({**fields, "checksum": manifest._digest(fields)}))


@pytest.mark.parametrize("options", [{}, {"spot_check": False}, {"fingerprint": "v1"}])
def test_frozen_draws_are_served_only_to_those_who_ask(cache_dir, options):
    def wrapped(**more):
        return CachedDataset(Made(noise), cache_dir, **options, **more)

    early, frozen = wrapped(), list(wrapped(freeze_random=True)[:])
    for dataset in (early, wrapped()):
        assert set(frozen).isdisjoint(dataset[:])
    assert list(wrapped(freeze_random=True)[:]) == frozen
    with cache_warnings() as found:
        assert list(wrapped(read_only=True)[:]) == frozen
    assert [type(each) for each in found] == [FrozenRandomnessWarning] * options.get("spot_check", True)


def test_an_unmarked_cache_is_marked_when_a_draw_is_added_to_it(cache_dir):
    def wrapped(**more):
        return CachedDataset(Made(lambda index: noise(index) if index else 0), cache_dir, spot_check=False, **more)

    with wrapped() as steady:
        steady[0]
        without_the_mark(path := steady.path)
    with wrapped(freeze_random=True) as frozen:
        drawn = frozen[1]
        assert frozen.path == path and frozen[0] == 0 and frozen.stats().hits == 1
    assert wrapped()[1] != drawn == wrapped(freeze_random=True)[1]


def test_a_cached_function_that_draws_is_not_cached_and_the_logger_is_told(caplog):
    function = cached()(noise)
    with pytest.warns(FrozenRandomnessWarning, match="noise draws random numbers, so it is not cached"):
        seed_all(0)
        got = [function(1) for _ in range(3)]
    seed_all(0)
    assert got == [noise(1) for _ in range(3)]
    assert [each.levelno for each in caplog.records if "not cached" in each.message] == [logging.WARNING]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_a_live_wrapper_is_live(photos, duplicate):
    dataset = filled(Subset(Generated(photos, [], True, True), range(2, 9)))
    twin = duplicate(dataset)
    assert epochs(twin, DataLoader) == epochs(dataset.dataset, TorchLoader)
    assert twin.path == dataset.path and twin.stats().misses == 0


class Photos(IterableDataset):
    def __init__(self, root, *, shuffles=False, draws_from=99, seeds=False):
        self.paths, self.shuffles = sorted(map(str, root.rglob("*.png"))), shuffles
        self.draws_from, self.seeds = draws_from, seeds

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        numbers = list(range(12)) if info is None else list(range(info.id, 12, info.num_workers))
        if self.shuffles:
            random.shuffle(numbers)
        for number in numbers:
            if self.seeds:
                np.random.seed(number)
            shift = np.random.randint(9) if number >= self.draws_from else 0
            yield int(cv2.imread(self.paths[number])[shift].sum()), number


def passes(stream, loader=TorchLoader, **options):
    seed_all(0)
    batches = loader(stream, 4, collate_fn=list, **options)
    return [[sample for batch in batches for sample in batch] for _ in range(3)]


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("settings", "shuffle"),
    [({"draws_from": 0}, False), ({"draws_from": 11}, False), ({"draws_from": 0}, True), ({"shuffles": True}, False)],
)
def test_a_stream_that_draws_runs_live(photos, cache_dir, loader, workers, settings, shuffle):
    stream = CachedIterableDataset(Photos(photos, **settings), cache_dir, shuffle=shuffle)
    assert passes(stream, loader, num_workers=workers) == passes(stream.dataset, num_workers=workers)
    assert "live" in repr(stream) and stream.stats().entries == 12 and stream.stats().hits >= 12


@pytest.mark.parametrize("settings", [{"shuffles": True}, {"seeds": True, "draws_from": 0}])
def test_a_stream_that_draws_its_order_or_seeds_itself_is_replayed(photos, cache_dir, settings):
    for hits in (24, 36):
        stream = CachedIterableDataset(Photos(photos, **settings), cache_dir, shuffle="shuffles" in settings)
        assert list(map(sorted, passes(stream))) == list(map(sorted, passes(stream.dataset)))
        assert stream.stats().complete and stream.stats().hits == hits


def test_a_stream_that_seeds_from_a_draw_is_not_replayed():
    class Reseeds(IterableDataset):
        def __iter__(self):
            return (random.seed(random.getrandbits(32)) or random.random() < 0.01 for _ in range(5))

    list(stream := CachedIterableDataset(Reseeds()))
    assert "live" in repr(stream)


def test_a_generator_that_draws_the_order_may_not_draw_the_samples_too():
    class Both(IterableDataset):
        def __iter__(self):
            own = np.random.default_rng()
            yield from map(lambda number: own.random() > 2 + number, own.permutation(5))  # noqa: C417

    list(stream := CachedIterableDataset(Both(), shuffle=True))
    assert "live" in repr(stream)


def test_a_frozen_stream_is_kept_for_those_who_ask(photos, cache_dir):
    def wrapped(**options):
        return CachedIterableDataset(Photos(photos, draws_from=0), cache_dir, **options)

    frozen = passes(wrapped(freeze_random=True))
    assert frozen[0] == frozen[2] and passes(wrapped()) == passes(wrapped().dataset)
    assert passes(again := wrapped(freeze_random=True)) == frozen and again.stats().misses == 0


def test_a_live_stream_resumes(photos):
    stream = CachedIterableDataset(Photos(photos, draws_from=2))
    samples = iter(stream)
    with contextlib.closing(samples):
        assert [next(samples)[1] for _ in range(5)] == [0, 1, 2, 3, 4]
    for resumed in (stream, CachedIterableDataset(Photos(photos, draws_from=2))):
        resumed.load_state_dict({"worker_cache": {"has_begun": True, "served": 5}})
        with cache_warnings():
            assert [number for _, number in resumed] == list(range(5, 12))
