"""The cache of a dataset that runs live: filling it, its limits, what it says, and `only=`."""

import functools
import html.parser
import io
import json
import random
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import albumentations as A
import cv2
import lhotse
import nibabel
import numpy as np
import pytest
import soundfile
import torch
from cv2 import imread
from PIL import Image
from support import LOADERS, QUICK_START_METHODS, Made, assert_same, cache_warnings, filled, flip, python, seeded_epochs
from torch.utils.data import ConcatDataset, Subset
from torchvision.transforms import v2

from worker_cache import (
    CachedDataset,
    CacheError,
    CacheFullWarning,
    CacheWarning,
    DataLoader,
    FrozenRandomnessWarning,
    StaleCacheWarning,
    cached,
)
from worker_cache._cli.main import main
from worker_cache._reflection.hooks import Hook
from worker_cache._system import mappings

SIDE, COUNT = 200, 12
ENTRY = SIDE * SIDE * 3


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    found = [str(tmp_path_factory.mktemp("large") / f"{number}.png") for number in range(COUNT)]
    for number, path in enumerate(found):
        cv2.imwrite(path, np.random.default_rng(number).integers(0, 4, (SIDE, SIDE, 3), np.uint8) * 60)
    return found


class Crops:
    def __init__(self, paths, length=COUNT):
        self.paths, self.length = paths, length

    def __len__(self):
        return self.length

    def load(self, index):
        return np.array(Image.open(self.paths[index % len(self.paths)]))

    def __getitem__(self, index):
        start = random.randrange(SIDE - 8)
        return self.load(index)[start : start + 8].copy()


@pytest.mark.parametrize("only", [None, "load"])
@pytest.mark.parametrize("backend", ["mmap", pytest.param("lmdb", marks=pytest.mark.soak)])
@pytest.mark.parametrize("method", QUICK_START_METHODS)
def test_warming_then_training(paths, cache_dir, backend, method, only):
    dataset = CachedDataset(Crops(paths), cache_dir, backend=backend, only=only)
    stats = dataset.warm(2, progress=False, multiprocessing_context=method)
    assert (stats.entries, stats.complete, stats.hits, stats.misses) == (COUNT, True, 0, 0)
    got = seeded_epochs(dataset, DataLoader, num_workers=2, multiprocessing_context=method)
    assert_same(got, seeded_epochs(Crops(paths), num_workers=2))
    assert (dataset.stats().hits, dataset.stats().misses) == (2 * COUNT, 0)
    assert list(cache_dir.iterdir()) == [dataset.path]
    assert f"cached: {only or 'the files that it decodes'}; live: Crops.__getitem__" in str(dataset.stats())
    dataset.clear()
    assert (dataset.stats().entries, dataset.stats().complete) == (0, False)
    assert dataset.warm(0, progress=False).complete


@pytest.mark.parametrize("loader", LOADERS)
def test_workers_decode_each_file_once(paths, loader):
    dataset = CachedDataset(Crops(paths, 5 * COUNT))
    list(loader(dataset, 2, num_workers=3))
    assert dataset.stats().misses == dataset.stats().entries == COUNT


@pytest.mark.parametrize("length", [COUNT, 100 * COUNT])
def test_an_estimate_counts_shared_files_once_and_stores_nothing(paths, cache_dir, length):
    assert CachedDataset(Crops(paths, length), cache_dir).estimate(1).size == pytest.approx(COUNT * ENTRY, rel=0.3)
    assert not list(cache_dir.glob("*/data"))


def test_max_size(paths):
    dataset = CachedDataset(Crops(paths), max_size=4.5 * ENTRY)
    with cache_warnings() as found:
        assert not dataset.warm(0, progress=False).complete
        assert_same(seeded_epochs(dataset), seeded_epochs(Crops(paths)))
    assert [type(each) for each in found] == [CacheFullWarning]
    assert (dataset.stats().entries, dataset.stats().hits) == (4, 8)


def test_a_window_that_cannot_be_stored_is_left_to_the_library(tmp_path, monkeypatch):
    soundfile.write(path := tmp_path / "long.flac", np.zeros(200_000), 16000)
    dataset = CachedDataset(Made(lambda _: soundfile.read(path, 100, random.randrange(999))[0]), max_size="10kB")
    lengths, real = [], soundfile.SoundFile._array_io
    monkeypatch.setattr(soundfile.SoundFile, "_array_io", lambda *args: (lengths.append(args[3]), real(*args))[1])
    with pytest.warns(CacheFullWarning):
        list(dataset[:])
    assert set(lengths) == {100}


def test_damage_and_a_clear_cost_only_decodes(paths, backend):
    dataset = filled(Crops(paths), backend=backend)
    want, (data,) = seeded_epochs(Crops(paths)), dataset.path.glob("data*")
    flip(data, data.read_bytes().index(Crops(paths).load(3).tobytes()))
    with pytest.warns(StaleCacheWarning, match="damaged"):
        assert_same(seeded_epochs(dataset), want)
    assert dataset.stats().misses == 1
    assert main(["clear", str(dataset.path), "--yes"]) == 0
    assert_same(seeded_epochs(dataset), want)
    assert dataset.stats().entries == COUNT


def test_threads_share_a_live_dataset(paths):
    dataset = CachedDataset(Made(lambda index: imread(paths[index % COUNT]) + random.randrange(1), 10 * COUNT))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(dataset.__getitem__, range(len(dataset)))), list(map(imread, paths)) * 10)
    assert dataset.stats().entries == COUNT and not isinstance(imread, Hook)


def test_read_only_and_closed(paths, cache_dir):
    filled(Subset(Crops(paths), range(5)), cache_dir).close()
    with CachedDataset(Crops(paths), cache_dir, read_only=True) as dataset:
        assert_same(seeded_epochs(dataset), seeded_epochs(Crops(paths)))
    assert (dataset.stats().entries, dataset.stats().hits) == (5, 10)
    with pytest.raises(CacheError, match="closed"):
        dataset[0]


def test_the_command(paths, tmp_path, cache_dir, capsys):
    source = f"""
        import random, cv2, worker_cache

        class Rows:
            def __len__(self):
                return {COUNT}
            def __getitem__(self, index):
                return cv2.imread({paths!r}[index])[random.randrange(9)]

        def make():
            return worker_cache.CachedDataset(Rows(), {str(cache_dir)!r})
    """
    (tmp_path / "live_factory.py").write_text(textwrap.dedent(source))
    assert main(["warm", f"{tmp_path}/live_factory.py:make", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["entries"] == COUNT
    assert [main([command, str(cache_dir)]) for command in ("ls", "info", "verify")] == [0] * 3
    assert "DecodedFiles" in capsys.readouterr().out


def test_a_patch_of_a_large_volume_is_read_as_a_window(tmp_path, monkeypatch):
    voxels = np.random.default_rng(0).integers(0, 9, (128, 128, 128), np.int16)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path := tmp_path / "scan.nii.gz")
    dataset = filled(Made(lambda _: np.asanyarray(nibabel.load(path).dataobj)[random.randrange(1) : 9], 1))
    time.sleep(0.03)
    mapped, real = [], mappings.map_private
    monkeypatch.setattr(mappings, "map_private", lambda *args: (mapped.append(1), real(*args))[1])
    patch = dataset[0]
    assert mapped and patch.flags.owndata and np.array_equal(patch, voxels[:9])


def through_pillow(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=random.randrange(1, 90))
    return np.array(Image.open(buffer))


JPEG_STEPS = {
    "albumentations": lambda pixels: A.ImageCompression(quality_range=(10, 90), p=1)(image=pixels)["image"],
    "torchvision": lambda pixels: v2.JPEG((10, 90))(torch.from_numpy(pixels).permute(2, 0, 1)),
    "pillow": through_pillow,
}


@pytest.mark.parametrize("name", JPEG_STEPS)
def test_a_jpeg_augmentation_is_not_stored(paths, name):
    dataset = CachedDataset(Made(lambda index: JPEG_STEPS[name](cv2.imread(paths[index])), COUNT))
    seeded_epochs(dataset)
    assert dataset.stats().entries == COUNT


def test_storing_stops_for_a_line_whose_keys_do_not_recur(paths):
    files = [np.fromfile(path, np.uint8) for path in paths]

    def read(index):
        steady = cv2.imdecode(files[index], 1)
        return steady - cv2.imdecode(np.append(files[index], np.frombuffer(random.randbytes(8), np.uint8)), 1)

    dataset, sizes = CachedDataset(Made(read, COUNT)), []
    with cache_warnings() as found:
        for _ in range(6):
            list(DataLoader(dataset, 4, num_workers=2))
            sizes.append(dataset.stats().entries)
    assert sizes[2] == sizes[-1] <= 4 * COUNT and dataset.stats().hits == 5 * COUNT
    assert len(found) == 1 and "test_live_caches.py" in str(found[0])


def test_a_call_whose_hits_are_slower_goes_back_to_the_library():
    dataset = CachedDataset(Made(lambda index: trivial(index) + random.random(), 50), only=trivial)
    for _ in range(5):
        list(dataset[:])
    assert 64 <= dataset.stats().hits < 150


def trivial(number):
    return number


def test_the_loader_says_when_caching_does_not_pay(paths):
    def read(index):
        time.sleep(0.03 + random.random() / 1000)
        return cv2.imread(paths[index])

    list(loader := DataLoader(filled(Made(read, 4)), 2, num_workers=1))
    assert loader.stats().reason == "the dataset runs live" and "decoding was only" in str(loader.stats())


def test_with_nothing_to_cache_there_is_one_warning_and_no_folder(cache_dir):
    dataset = CachedDataset(Made(lambda _: random.random(), 200), cache_dir)
    with cache_warnings() as found:
        assert_same(seeded_epochs(dataset, DataLoader, num_workers=2), seeded_epochs(dataset.dataset, num_workers=2))
    assert len(found) == 1 and "only=" in str(found[0])
    assert "cached: nothing" in repr(dataset) and not list(cache_dir.iterdir())


def test_a_library_that_is_imported_late_is_hooked_and_none_is_imported_by_us(tmp_path, paths):
    source = f"""
        import random, sys, worker_cache

        def read(index):
            if index < 2:
                return random.random()
            import cv2
            return cv2.imread({paths[0]!r})

        class Late:
            __getitem__ = staticmethod(read)

        dataset = worker_cache.CachedDataset(Late())
        dataset[0], dataset[1]
        assert sys.modules.keys().isdisjoint("cv2 PIL soundfile librosa nibabel tifffile torchvision".split())
        dataset[2], dataset[3], dataset[4]
        assert dataset.stats().hits == 1
    """
    python(tmp_path, source)


def slow(tally, number):
    tally.add(number)
    time.sleep(0.002)
    return np.arange(50) + 100 * number


class Reader:
    def __init__(self, tally, offset):
        self.tally, self.offset = tally, offset

    def frame(self, number):
        return slow(self.tally, number + self.offset)

    @staticmethod
    def static(tally, number):
        return slow(tally, number)

    @classmethod
    def of_class(cls, tally, number):
        return slow(tally, number)


class OtherReader(Reader):
    def frame(self, number):
        return -super().frame(number)


class Clips:
    def __init__(self, tally, way, offset=0):
        self.tally, self.way, self.loader, self.lazy = tally, way, slow, None
        self.reader, self.others = Reader(tally, offset), [Reader(tally, 20), OtherReader(tally, 20)]

    def __len__(self):
        return 8

    def own(self, number):
        return slow(self.tally, number)

    def __getitem__(self, index):
        self.lazy = self.lazy or Reader(self.tally, 0)
        ways = {
            "own": lambda: self.own(index),
            "held": lambda: self.reader.frame(index),
            "lazy": lambda: self.lazy.frame(index),
            "others": lambda: self.others[index % 2].frame(index // 2),
            "function": lambda: slow(self.tally, index),
            "attribute": lambda: self.loader(self.tally, index),
            "static": lambda: self.reader.static(self.tally, index),
            "class": lambda: Reader.of_class(self.tally, index),
        }
        return ways[self.way]()[random.randrange(50)]


@pytest.mark.parametrize(
    ("way", "only"),
    [
        ("own", "own"),
        ("own", Clips.own),
        ("own", ["own", slow]),
        ("held", "reader.frame"),
        ("lazy", "lazy.frame"),
        ("others", Reader.frame),
        ("function", slow),
        ("attribute", slow),
        ("attribute", "loader"),
        ("static", Reader.static),
        ("class", Reader.of_class),
    ],
)
def test_each_way_to_name_a_call(tally, cache_dir, way, only):
    before = [dict(vars(each)) for each in (Clips, Reader, OtherReader)], slow
    want = seeded_epochs(Clips(tally, way), count=3)
    tally.take()
    for most in (9, 7):  # the second run decodes only for its spot check
        dataset = CachedDataset(Clips(tally, way), cache_dir, only=only)
        assert_same(seeded_epochs(dataset, DataLoader, count=3), want)
        assert len(tally.take()) <= most + 2 and dataset.stats().entries == 8
    assert ([dict(vars(each)) for each in (Clips, Reader, OtherReader)], dataset.loader) == before


def test_a_named_method_tells_instances_and_their_changes_apart(tally):
    members = [Clips(tally, "held", offset) for offset in (0, 30)]
    dataset = CachedDataset(ConcatDataset(members), only="reader.frame")
    for offset in (0, 7, 0):
        members[0].reader.offset = offset
        assert_same(seeded_epochs(dataset), seeded_epochs(dataset.dataset))
    assert dataset.stats().misses == 24


def test_changed_source_data_of_a_named_call_is_noticed(tmp_path, cache_dir):
    def text(number):
        return (tmp_path / "text").read_text()

    def wrapped(**options):
        return CachedDataset(Made(lambda index: text(index), 1), cache_dir, only=text, **options)

    tracked = wrapped(source_files=lambda _: tmp_path / "text", fingerprint="v1")
    for content in ("old", "newer"):
        (tmp_path / "text").write_text(content)
        with cache_warnings() as found:
            assert wrapped()[0] == tracked[0] == content
    assert [type(each) for each in found] == [StaleCacheWarning] * 2


@pytest.mark.parametrize(
    "draw", [lambda: random.random(), lambda: random.seed(3), lambda: np.random.default_rng().random() > 2]
)
def test_a_named_call_that_draws_or_seeds_is_not_cached(draw):
    def load(number):
        return draw(), number

    dataset = CachedDataset(Made(lambda index: (load(index)[1], random.random())), only=load)
    with pytest.warns(FrozenRandomnessWarning, match="load draws random numbers, so it is not cached"):
        assert_same(seeded_epochs(dataset), seeded_epochs(dataset.dataset))
    assert dataset.stats().entries == 0


class Scaled(Clips):
    def scaled(self, number):
        self.scale = number + 1
        return slow(self.tally, number)

    def noted(self, row):
        row["scale"] = row["number"] + 1
        return slow(self.tally, row["number"])

    def __getitem__(self, index):
        row = {"number": index}
        return self.scaled(index) * self.scale, self.noted(row) * row["scale"]


@pytest.mark.parametrize(("only", "text"), [("scaled", "sets `scale`"), ("noted", "changes one of its arguments")])
def test_a_named_call_that_leaves_something_behind_is_not_cached(tally, only, text):
    dataset = CachedDataset(Scaled(tally, ""), only=[only, slow])
    with pytest.warns(CacheWarning, match=text):
        assert_same(seeded_epochs(dataset, count=3), seeded_epochs(Scaled(tally, ""), count=3))
    assert dataset.stats().entries == 8  # those of the call inside it


class Buffered:
    def __init__(self):
        self.buffer = np.zeros(3)

    def __len__(self):
        return 4

    def fill(self, number):
        self.buffer[:] = number
        return len(self.buffer)

    def __getitem__(self, index):
        count = self.fill(index)
        return self.buffer[:count] + random.random()


def test_a_named_call_that_fills_a_buffer_is_not_cached():
    dataset = CachedDataset(Buffered(), only="fill")
    with pytest.warns(CacheWarning, match="sets `buffer`"):
        assert_same(seeded_epochs(dataset, count=3), seeded_epochs(Buffered(), count=3))


def test_a_named_call_that_leaves_something_for_a_library_is_not_cached():
    """`getpos` returns the line and the column that `updatepos` has left."""

    def position(index):
        parser = html.parser.HTMLParser()
        parser.feed("<p>" + "\n" * index + "<p>")
        return parser.getpos(), random.random()

    dataset = CachedDataset(Made(position), only=html.parser.HTMLParser.updatepos)
    with pytest.warns(CacheWarning, match="sets `"):
        assert_same(seeded_epochs(dataset, count=3), seeded_epochs(dataset.dataset, count=3))


def test_a_named_call_that_leaves_something_for_its_installed_caller_is_not_cached(tmp_path, monkeypatch):
    source = """
        class Reader:
            def seek(self, number):
                self.frame = number * 10
                return True

        def frame_at(number):
            reader = Reader()
            reader.seek(number)
            return reader.frame
    """
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/seeking.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    from seeking import Reader, frame_at

    dataset = CachedDataset(Made(lambda index: frame_at(index) + random.random()), only=Reader.seek)
    with pytest.warns(CacheWarning, match="sets `frame`"):
        assert_same(seeded_epochs(dataset, count=3), seeded_epochs(dataset.dataset, count=3))


def test_a_new_wrapper_clears_the_files_of_an_earlier_run(paths, cache_dir):
    filled(Crops(paths), cache_dir).close()
    CachedDataset(Crops(paths), cache_dir).clear()
    assert not list(cache_dir.iterdir())


def test_a_reader_in_a_partial(paths):
    grey = functools.partial(cv2.imread, flags=0)
    assert filled(Made(lambda index: grey(paths[index])[random.randrange(9)])).stats().entries == 8
    assert grey.func is cv2.imread


def test_a_call_that_cannot_be_keyed_is_left_alone(paths):
    def load(file):
        return file.read(90)

    def read(index):
        with open(paths[index], "rb") as file:
            return load(file)

    dataset = CachedDataset(Made(read, 3), only=load)
    with cache_warnings() as found:
        assert list(dataset[:]) == list(map(read, range(3)))
    assert "'file' is or holds a handle" in str(found[0])


def test_a_cached_function_inside_a_live_dataset_keeps_its_own_cache(paths):
    load = cached()(lambda path: imread(path))
    load(paths[0])
    dataset = CachedDataset(Made(lambda index: load(paths[index])[random.randrange(9)] + cv2.imread(paths[0])[0], 4))
    seeded_epochs(dataset)
    assert (dataset.stats().entries, load.stats().entries, load.stats().misses) == (1, 4, 4)


@pytest.mark.parametrize(
    ("only", "error", "text"),
    [
        ("lod", ValueError, "Clips has no attribute 'lod'"),
        ("reader.fram", ValueError, "Reader has no attribute 'fram'"),
        ("way", TypeError, "names a str"),
        ("way.upper", TypeError, "no method written in Python"),
        (3, TypeError, "was given 3"),
        (Reader, TypeError, "only= takes"),
        ([], ValueError, "is empty"),
        (lambda: (yield), TypeError, "return their result"),
    ],
)
def test_wrong_names(only, error, text):
    with pytest.raises(error, match=text):
        CachedDataset(Clips(None, "own"), only=only)


def test_only_and_freezing_exclude_each_other():
    with pytest.raises(ValueError, match="Give one of them"):
        CachedDataset(Clips(None, "own"), only="own", freeze_random=True)


def test_the_features_of_lhotses_cuts(tmp_path):
    cuts, extractor = [], lhotse.Fbank()
    for number in range(3):
        soundfile.write(path := tmp_path / f"{number}.flac", np.random.default_rng(number).normal(0, 0.1, 32000), 16000)
        cuts.append(lhotse.Recording.from_file(path).to_cut())
    plain = Made(lambda index: cuts[index].compute_features(extractor)[random.randrange(50)], 3)
    dataset = CachedDataset(plain, only=lhotse.cut.Cut.compute_features)
    assert_same(seeded_epochs(dataset), seeded_epochs(plain))
    assert (dataset.stats().hits, dataset.stats().misses) == (3, 3)
