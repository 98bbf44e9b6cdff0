"""Datasets that are indexed by boxes, times and batches of cuts."""

import collections
import dataclasses
import datetime
import os
import time

import lhotse
import numpy as np
import pandas
import pytest
import soundfile
import torch
from lhotse.dataset import K2SpeechRecognitionDataset, OnTheFlyFeatures, SimpleCutSampler
from PIL import Image
from support import LOADERS, assert_same, cache_warnings
from torchvision import transforms as T

from worker_cache import CachedDataset, CacheError, CacheWarning, DataLoader, StaleCacheWarning

Corner = collections.namedtuple("Corner", "x y")


@dataclasses.dataclass
class Window:
    x: float
    time: datetime.date


class Box:
    def __init__(self, left, top=0):
        self.left, self.top = left, top


def box_key(box):
    return box.left, box.top


class Echo:
    """Has a length of 1, as a scene of one file does. $SALT stands for data that no identity can see."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return repr(vars(index) if isinstance(index, Box) else index) + os.environ.get("SALT", "")


INDICES = {
    "floats": lambda number: number / 4,
    "timestamps": lambda number: pandas.Timestamp(2020, 1, 1, nanosecond=number, tz="UTC"),
    "NumPy's times": lambda number: np.datetime64(number, "D"),
    "durations": lambda number: datetime.timedelta(number),
    "slices": lambda number: (slice(number / 2, 9.0), slice(pandas.Timestamp(number), None), ...),
    "dataclasses": lambda number: Window(0.5, datetime.date(2020, 1, 1 + number)),
    "named tuples": lambda number: Corner(0.5, number),
    "boxes": Box,
}


def wrap(kind, folder):
    return CachedDataset(Echo(), folder, key=box_key if kind == "boxes" else None)


def epoch(loader, dataset, indices, **options):
    return [sample for batch in loader(dataset, 6, sampler=indices, **options) for sample in batch]


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("kind", INDICES)
def test_each_kind_reaches_the_dataset_as_it_is_and_is_decoded_once(kind, loader, cache_dir):
    indices = list(map(INDICES[kind], range(18)))
    wrap(kind, cache_dir).warm(2, indices=indices[:12], progress=False)
    data = wrap(kind, cache_dir)
    for _ in range(2):
        assert epoch(loader, data, indices, num_workers=2) == list(map(Echo().__getitem__, indices))
    assert data.stats().misses == 6


def test_indices_that_a_dataset_could_tell_apart_get_their_own_entries():
    noon = datetime.datetime(2020, 1, 1, 12)
    in_utc = noon.replace(tzinfo=datetime.timezone.utc)
    indices = [1, 1.0, (1,), (1.0,), Corner(1.0, 2), (1.0, 2), noon, pandas.Timestamp(noon), in_utc, str(noon), None]
    indices += [in_utc.astimezone(datetime.timezone(datetime.timedelta(hours=1))), (slice(1),), (slice(1, None),)]
    data = CachedDataset(Echo())
    assert [data[index] for index in indices * 2] == list(map(repr, indices * 2))
    assert data.stats().misses == len(indices)


@pytest.mark.parametrize("way", ["threads", "warm", "singly"])
@pytest.mark.parametrize("kind", ["floats", "boxes"])
def test_the_spot_check_is_made_although_entries_cannot_tell_their_index(kind, way, cache_dir, monkeypatch):
    indices = list(map(INDICES[kind], range(12)))
    wrap(kind, cache_dir).warm(0, indices=indices, progress=False)
    monkeypatch.setenv("SALT", "!")
    data = wrap(kind, cache_dir)
    with pytest.warns(StaleCacheWarning, match="decodes differently"):
        if way == "warm":
            data.warm(0, indices=indices, progress=False)
        got = epoch(DataLoader, data, indices, num_workers=2) if way == "threads" else [data[each] for each in indices]
    assert got == list(map(Echo().__getitem__, indices))


def test_two_boxes_under_one_key_get_an_error_that_shows_both():
    data = CachedDataset(Echo(), key=lambda box: box.left)
    data[Box(1, 2)], data[Box(1, 2)]
    with pytest.raises(CacheError, match=r"key= gives 1 to both sample Box\(.*'top': 2.*Box\(.*'top': 3"):
        data[Box(1, 3)]


def test_bad_boxes_are_listed():
    class Strict(Echo):
        def __getitem__(self, index):
            return 1 / index[0].start

    stats = CachedDataset(Strict()).warm(0, indices=[(slice(each, 9),) for each in range(3)], errors="skip")
    # Before Python 3.12 a slice has no hash, so its index is listed as text.
    assert (stats.entries, list(map(str, stats.failed))) == (2, ["(slice(0, 9, None),)"])


class Chips:
    def __init__(self, path, transform=None):
        self.path, self.transform = path, transform

    def __getitem__(self, box):
        left = box.left if isinstance(box, Box) else box[0]
        chip = Image.open(self.path).crop((left, 0, left + 8, 8))
        return np.array(chip) if self.transform is None else self.transform(chip)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("index", [Box, lambda left: [left], lambda left: np.array([left])])
def test_an_index_with_no_key_runs_live_with_its_readers_cached(index, workers, loader, photos, cache_dir):
    time.sleep(0.03)
    chips, indices = Chips(photos / "0/00.png"), list(map(index, range(12)))
    data = CachedDataset(chips, cache_dir)
    with cache_warnings() as found:
        got = epoch(loader, data, indices, num_workers=workers)
    assert_same(got, epoch(loader, chips, indices))
    assert (data.stats().hits, data.stats().misses) == (11, 1)
    assert "live: Chips.__getitem__" in repr(data)
    if loader is DataLoader or not workers:  # torch's workers print their own warnings
        assert len(found) == 1 and "runs live" in str(found[0]) and "key=" in str(found[0])


def test_warm_takes_indices_with_no_key(photos, cache_dir):
    data = CachedDataset(Chips(photos / "0/00.png"), cache_dir)
    with pytest.warns(CacheWarning, match="indexed by a Box"):
        assert data.warm(2, indices=map(Box, range(4)), progress=False).entries == 1


@pytest.mark.parametrize("index", [Box, lambda left: (left, slice(None))])
def test_a_pipeline_is_split_under_such_indices(index, photos, cache_dir):
    chips = Chips(photos / "0/00.png", T.Compose([T.RandomCrop(4), T.PILToTensor()]))
    data = CachedDataset(chips, cache_dir, key=box_key if index is Box else None)
    for seed in range(2):
        torch.manual_seed(seed)
        got = epoch(DataLoader, data, list(map(index, range(12))))
        torch.manual_seed(seed)
        assert_same(got, epoch(DataLoader, chips, list(map(index, range(12)))))
    assert "live: RandomCrop" in repr(data) and data.stats().misses == 12


def test_a_loader_over_boxes_resumes():
    def new_loader():
        return DataLoader(CachedDataset(Echo(), key=box_key), 2, sampler=list(map(Box, range(6))))

    first, second = new_loader(), new_loader()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 2


@pytest.fixture
def cuts(tmp_path):
    found = []
    for number in range(12):
        noise = np.random.default_rng(number).normal(0, 0.1, 8000 + 160 * number)
        soundfile.write(tmp_path / f"{number}.flac", noise, 16000)
        cut = lhotse.Recording.from_file(tmp_path / f"{number}.flac").to_cut()
        cut.supervisions = [lhotse.SupervisionSegment(str(number), cut.recording_id, 0, cut.duration, text="word")]
        found.append(cut)
    time.sleep(0.03)
    return lhotse.CutSet.from_cuts(found)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("is_keyed", [True, False])
def test_lhotse_hands_over_a_set_of_cuts(is_keyed, loader, cuts, cache_dir):
    def features(dataset, seed):
        sampler = SimpleCutSampler(cuts, max_cuts=3, shuffle=not is_keyed, seed=seed)
        return [batch["inputs"] for batch in loader(dataset, None, sampler=sampler, num_workers=2)]

    speech = K2SpeechRecognitionDataset(input_strategy=OnTheFlyFeatures(lhotse.Fbank()))
    data = CachedDataset(speech, cache_dir, key=(lambda batch: tuple(batch.ids)) if is_keyed else None)
    with cache_warnings():
        for seed in range(2):
            assert_same(features(data, seed), features(speech, seed))
    assert (data.stats().hits, data.stats().misses) == ((4, 4) if is_keyed else (12, 12))
