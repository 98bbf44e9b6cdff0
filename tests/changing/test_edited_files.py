"""A file that is edited between two runs costs its own samples, with no argument."""

import functools
import json
import os
import queue
import shutil
import sqlite3
import subprocess
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import albumentations
import cv2
import h5py
import nibabel
import numpy as np
import pandas
import pytest
import rasterio
import soundfile
import tifffile
import torch
import torchvision
from cv2 import imread
from PIL import Image
from support import LOADERS, Made, Tally, TorchLoader, assert_same, cache_warnings, filled, flip, python, snapshot
from torchvision import transforms as T

from worker_cache import CachedDataset, CachedIterableDataset, DataLoader, StaleCacheWarning, cached
from worker_cache._records.disk import source_files

COUNT = 40
pytestmark = pytest.mark.filterwarnings(
    "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:A source file of .* has changed"
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A text file for each sample, all of one size, in the working directory."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for index in range(COUNT):
        write(index, index)
    time.sleep(0.03)  # until their times can show another write


def write(index, value):
    Path(f"data/{index}").write_text(f"{value:04}")


def read(index):
    return int(Path(f"data/{index}").read_text())


def run(dataset, **options):
    """The samples and the misses of a new run."""
    with CachedDataset(dataset, "cache", **options) as data:
        return [data[index] for index in range(len(data))], data.stats().misses


def edited(index=17, value=999):
    return [value if each == index else each for each in range(COUNT)]


@pytest.fixture
def stats_of_data(monkeypatch, tmp_path):
    """The data files that any process has asked the file system about."""
    tally, real = Tally(tmp_path / "stats"), os.stat

    def stat(path, **options):
        if isinstance(path, bytes) and b"data/" in path:
            tally.add(path.decode())
        return real(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    return tally


def _save_image(path, value):
    Image.new("L", (4, 4), value).save(path)


def _save_h5(path, value):
    with h5py.File(path, "w") as file:
        file["value"] = [value]


def _read_h5(path):
    with h5py.File(path) as file:
        return file["value"][:]


def _save_table(path, value):
    with sqlite3.connect(path) as database:
        database.executescript(f"drop table if exists t; create table t as select {value}")


def _save_video(path, value):
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"MJPG"), 1, (16, 16))
    writer.write(np.full((16, 16, 3), 20 * value, np.uint8))
    writer.release()


def _read_with_av(path):
    import av

    with av.open(path) as video:
        return next(video.decode()).to_ndarray(format="rgb24", threads=1)  # its threads do not survive a fork


def _save_sound(path, value):
    soundfile.write(path, np.full(8, value, np.int16), 8000)


def _read_on_a_thread(path):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(cv2.imread, path).result()


READERS = {
    "Pillow": ("png", _save_image, lambda path: np.array(Image.open(path))),
    "OpenCV": ("bmp", _save_image, lambda path: cv2.imread(path)),
    "OpenCV, imported by name": ("png", _save_image, lambda path: imread(filename=path)),
    "OpenCV, in a partial": ("png", _save_image, functools.partial(cv2.imread, flags=0)),
    "OpenCV, on a thread": ("png", _save_image, _read_on_a_thread),
    "OpenCV's pages": ("tif", _save_image, lambda path: cv2.imreadmulti(path)[1][0]),
    "OpenCV's video": ("avi", _save_video, lambda path: cv2.VideoCapture(path).read()[1]),
    "PyAV": ("avi", _save_video, _read_with_av),
    "torchvision": ("png", _save_image, lambda path: torchvision.io.decode_image(path)),
    "tifffile": ("tif", _save_image, lambda path: tifffile.imread(path)),
    "rasterio": ("tif", _save_image, lambda path: rasterio.open(path).read()),
    "soundfile": ("wav", _save_sound, lambda path: soundfile.read(path)[0]),
    "h5py": ("h5", _save_h5, _read_h5),
    "sqlite": ("db", _save_table, lambda path: sqlite3.connect(path).execute("select * from t").fetchone()),
    "NumPy": ("npy", np.save, lambda path: np.load(path)),
    "a memory map": (
        "raw",
        lambda path, value: Path(path).write_bytes(bytes([value])),
        lambda path: np.memmap(path)[0],
    ),
    "torch": ("pt", lambda path, value: torch.save(value, path), lambda path: torch.load(path)),
    "pandas": (
        "csv",
        lambda path, value: Path(path).write_text(f"a\n{value}"),
        lambda path: pandas.read_csv(path).a[0],
    ),
    "nibabel": (
        "nii.gz",
        lambda path, value: nibabel.save(nibabel.Nifti1Image(np.full((2, 2, 2), value, np.int16), None), path),
        lambda path: nibabel.load(path).get_fdata(),
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_each_reader_shows_its_file(reader):
    suffix, save, load = READERS[reader]
    dataset = Made(lambda index: load(f"{index}.{suffix}"), 4)
    for index in range(4):
        save(f"{index}.{suffix}", index)
    assert run(dataset, spot_check=False)[1] == 4
    save(f"2.{suffix}", 9)
    assert_same(run(dataset, spot_check=False), ([dataset[index] for index in range(4)], 1))
    assert run(dataset)[1] == 0
    assert imread is cv2.imread and type(imread) is type(len)


ROUTES = {
    "ours, in this process": (DataLoader, {"batch_size": 10}),
    "ours, on threads": (DataLoader, {"batch_size": 10, "num_workers": 2}),
    "ours, in workers": (DataLoader, {"batch_size": 10, "num_workers": 2, "collate_fn": torch.tensor}),
    "torch's": (TorchLoader, {"batch_size": 10, "num_workers": 2}),
    "torch's, singly": (TorchLoader, {"batch_size": None, "num_workers": 2}),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_compares_each_file_once_in_a_run(route, backend, stats_of_data):
    cls, options = ROUTES[route]
    filled(Made(read, COUNT), "cache", backend=backend).close()
    write(17, 999)
    data = CachedDataset(Made(read, COUNT), "cache", backend=backend)
    loader = cls(data, **options)

    def epoch():
        return torch.cat([torch.as_tensor(batch).view(-1) for batch in loader]).tolist()

    assert epoch() == epoch() == edited()
    assert len(set(stats_of_data.take())) == COUNT
    assert epoch() == edited()
    assert (data.stats().misses, stats_of_data.take()) == (1, [])


def test_the_fused_route_sees_an_edit_and_comes_back(photos):
    shutil.copytree(photos, "photos")
    steps = T.Compose([T.RandomCrop(8), T.PILToTensor()])
    filled(torchvision.datasets.ImageFolder("photos", steps), "cache", fuse=True).close()
    Image.new("RGB", (9, 9), (7, 7, 7)).save("photos/0/00.png")
    data = CachedDataset(torchvision.datasets.ImageFolder("photos", steps), "cache", fuse=True)
    loader = DataLoader(data, 12, num_workers=2)
    for route in ("workers", "fused"):
        ((images, _),) = loader
        assert (images[0].unique().tolist(), loader.stats().route, data.stats().misses) == ([7], route, 1)


def test_one_warning_tells_of_the_edits():
    run(Made(read, COUNT))
    write(17, 999)
    write(18, 999)
    with cache_warnings() as found:
        run(Made(read, COUNT))
    assert list(map(str, found)) == ["A source file of sample 17 has changed. Such samples are decoded again."]


def test_a_reader_that_the_first_sample_imports_is_seen(tmp_path):
    source = """
        import worker_cache

        class Late:
            def __getitem__(self, index):
                import cv2
                return int(cv2.imread("image.png").max())

        print(worker_cache.CachedDataset(Late(), "cache", spot_check=False)[0])
    """
    for value in (1, 2):
        _save_image("image.png", value)
        assert python(tmp_path, source).stdout == f"{value}\n"


def test_without_sources_that_we_cannot_see_the_spot_check_has_to_be_off():
    dataset = Made(lambda index: int(subprocess.check_output(["cat", f"data/{index}"])), 3)
    run(dataset)
    shutil.rmtree("data")
    with pytest.raises(subprocess.CalledProcessError):
        run(dataset)
    assert run(dataset, spot_check=False) == ([0, 1, 2], 0)


def test_an_edit_shows_although_the_size_and_the_time_are_kept():
    run(Made(read, COUNT))
    before = os.stat("data/17")
    write(17, 999)
    os.utime("data/17", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(Made(read, COUNT)) == (edited(), 1)


def test_a_copy_with_new_times_hits_and_writes_nothing():
    run(Made(read, COUNT))
    os.rename("data", "master")
    shutil.copytree("master", "data", copy_function=shutil.copyfile)
    (data,) = Path("cache").glob("*/data")
    size = data.stat().st_size
    assert (run(Made(read, COUNT)), data.stat().st_size) == ((list(range(COUNT)), 0), size)


def test_editing_every_file_keeps_the_one_cache():
    run(Made(read, COUNT))
    for index in range(COUNT):
        write(index, index + 1)
    assert run(Made(read, COUNT)) == (list(range(1, COUNT + 1)), COUNT)
    assert len(os.listdir("cache")) == 1


def test_a_relative_path_follows_the_working_directory(tmp_path):
    filled(Made(read, COUNT), tmp_path / "cache").close()
    shutil.copytree("data", "elsewhere/data")
    os.chdir("elsewhere")
    write(17, 999)
    assert list(CachedDataset(Made(read, COUNT), tmp_path / "cache")[:]) == edited()


def test_of_a_large_file_the_size_and_some_pieces_decide():
    def run_after(offset):
        flip("large", offset)
        return run(Made(lambda index: len(Path("large").open("rb").read(1)), 1))[1]

    with open("large", "wb") as file:
        file.truncate(source_files.LARGEST_HASHED + 1)
    assert [run_after(0), run_after(100_000), run_after(source_files.LARGEST_HASHED)] == [1, 0, 1]


def read_or_default(index):
    try:
        return int(Path(f"data/{index}.fix").read_text())
    except FileNotFoundError:
        return read(index)


def test_a_file_that_was_absent_and_has_come_is_a_change():
    run(Made(read_or_default, COUNT))
    write("17.fix", 999)
    assert run(Made(read_or_default, COUNT)) == (edited(), 1)
    write("17.fix", 998)
    assert run(Made(read_or_default, COUNT)) == (edited(17, 998), 1)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("read_only", [False, True])
def test_a_cache_outlives_its_sources(loader, read_only, stats_of_data):
    run(Made(read, COUNT))
    shutil.rmtree("data")
    data = CachedDataset(Made(read, COUNT), "cache", read_only=read_only)
    for _ in range(2):
        stats_of_data.take()
        assert torch.cat(list(loader(data, 10, num_workers=2))).tolist() == list(range(COUNT))
    assert (data.stats().misses, stats_of_data.take()) == (0, [])


def test_a_split_cache_outlives_its_sources(photos):
    dataset = torchvision.datasets.ImageFolder(shutil.copytree(photos, "photos"), T.Compose([T.RandomCrop(8)]))
    run(dataset)
    shutil.rmtree("photos")
    samples, misses = run(dataset)
    assert ([image.size for image, _ in samples], misses) == ([(8, 8)] * 12, 0)


def test_a_read_only_cache_serves_the_rest_and_never_a_stale_sample():
    run(Made(read, COUNT))
    write(17, 999)
    os.utime("data/3")
    before = snapshot("cache")
    assert run(Made(read, COUNT), read_only=True) == (edited(), 1)
    assert snapshot("cache") == before


def _through_a_temporary_file(index):
    with tempfile.NamedTemporaryFile() as file:
        shutil.copyfile(f"data/{index}", file.name)
        return int(Path(file.name).read_text())


def _through_one_scratch_file(index):
    np.save("scratch.npy", read(index))
    return int(np.load(os.path.abspath("scratch.npy")))


def _through_a_file_of_opencv(index):
    cv2.imwrite("scratch.png", np.full((1, 1), read(index), np.uint16))
    return int(cv2.imread("scratch.png", cv2.IMREAD_UNCHANGED)[0, 0])


def _through_a_file_of_a_program(index):
    subprocess.run(f"sleep 0.02; echo {read(index)} > scratch", shell=True, check=True)
    return int(Path("scratch").read_text())


def _with_a_count_in_a_file(index):
    Path("data/0.count").write_text(Path("data/0.count").read_text() + "x")
    return read(index)


def _beside_what_is_no_data(index):
    for path in (__file__, np.__file__, json.__file__, "/proc/self/stat", "/dev/null"):
        Path(path).read_bytes()
    return read(index)


@pytest.mark.parametrize(
    "decode",
    [
        *(_through_a_temporary_file, _through_one_scratch_file, _through_a_file_of_opencv),
        *(_through_a_file_of_a_program, _with_a_count_in_a_file, _beside_what_is_no_data),
    ],
)
def test_only_data_files_count(decode):
    Path("data/0.count").touch()
    with filled(Made(decode, 20), "cache") as data:
        stored = b"".join(path.read_bytes() for path in data.path.glob("data"))
    assert b".py" not in stored and b"/proc" not in stored
    write(17, 999)
    assert run(Made(decode, 20)) == (edited()[:20], 1)


def pack(value=17):
    with zipfile.ZipFile("data/draft", "w") as archive:
        for index, each in enumerate(edited(17, value)):
            archive.writestr(str(index), f"{each:04}")
    os.replace("data/draft", "data/all.zip")
    np.array(edited(17, value)).tofile("data/all.raw")
    with h5py.File("data/draft", "w") as file:
        file["values"] = edited(17, value)
    os.replace("data/draft", "data/all.h5")
    np.savez("data/all.npz", values=edited(17, value))
    Path("data/all.json").write_text(json.dumps(edited(17, value)))
    time.sleep(0.03)


class Whole:
    def __len__(self):
        return COUNT


class HeldZip(Whole):
    def __init__(self):
        self.archive = zipfile.ZipFile("data/all.zip")

    def __getitem__(self, index):
        return int(self.archive.read(str(index)))


class ZipForEachSample(Whole):
    def __getitem__(self, index):
        with zipfile.ZipFile("data/all.zip") as archive:
            return int(archive.read(str(index)))


class HeldMap(Whole):
    def __init__(self):
        self.values = np.memmap("data/all.raw", int, "r")

    def __getitem__(self, index):
        return int(self.values[index])


class HeldH5(Whole):
    def __init__(self):
        self.values = h5py.File("data/all.h5")["values"]

    def __getitem__(self, index):
        return int(self.values[index])


class LazyH5(Whole):
    file = None

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File("data/all.h5")
        return int(self.file["values"][index])


class LazyTable(Whole):
    @functools.cached_property
    def values(self):
        return json.loads(Path("data/all.json").read_text())

    def __getitem__(self, index):
        return self.values[index]


class ThreadsOwnH5(Whole):
    def __init__(self):
        self.local = threading.local()

    def __getitem__(self, index):
        if not hasattr(self.local, "file"):
            self.local.file = h5py.File("data/all.h5")
        return int(self.local.file["values"][index])


class HeldNpz(Whole):
    def __init__(self):
        self.arrays = np.load("data/all.npz")

    def __getitem__(self, index):
        return int(self.arrays["values"][index])


class Memoized(Whole):
    @functools.lru_cache  # noqa: B019
    def values(self):
        return json.loads(Path("data/all.json").read_text())

    def __getitem__(self, index):
        return self.values()[index]


@pytest.mark.parametrize(
    "cls", [HeldZip, ZipForEachSample, HeldMap, HeldH5, HeldNpz, LazyH5, ThreadsOwnH5, LazyTable, Memoized]
)
def test_a_file_that_all_samples_come_from_is_compared_once(cls, stats_of_data):
    pack()
    run(cls(), spot_check=False)
    pack(999)
    assert run(cls(), spot_check=False) == (edited(), COUNT)
    data = CachedDataset(cls(), "cache", spot_check=False)
    stats_of_data.take()
    assert (list(data[:]), data.stats().misses, len(stats_of_data.take())) == (edited(), 0, 1)


def test_what_a_spot_check_has_loaded_counts_for_later_misses():
    pack()
    CachedDataset(LazyTable(), "cache")[0]
    run(LazyTable())
    pack(999)
    assert run(LazyTable(), spot_check=False)[0] == edited()


@functools.lru_cache
def memoized_table():
    return json.loads(Path("data/all.json").read_text())


TABLES = {}


def table_in_a_global():
    if not TABLES:
        TABLES["all"] = json.loads(Path("data/all.json").read_text())
    return TABLES["all"]


@pytest.mark.parametrize("table", [memoized_table, table_in_a_global])
def test_a_memo_that_another_dataset_has_filled_counts_too(table):
    def new_run():
        memoized_table.cache_clear()
        TABLES.clear()
        splits = [Made(lambda index: table()[index], count) for count in (10, COUNT)]
        return [list(each[:]) for each in [CachedDataset(each, "cache", spot_check=False) for each in splits]][1]

    pack()
    new_run()
    pack(999)
    assert new_run() == edited()


def test_a_memo_of_a_file_that_has_been_edited_since_poisons_nothing():
    dataset = Made(lambda index: memoized_table()[index], COUNT)
    pack()
    memoized_table.cache_clear()
    run(dataset)
    pack(999)
    with cache_warnings():
        assert run(dataset)[0][17] == 17
    memoized_table.cache_clear()
    assert run(dataset, spot_check=False)[0] == edited()


def test_what_an_unrelated_thread_reads_is_no_source():
    asked, answered = queue.Queue(), queue.Queue()
    monitor = threading.Thread(target=lambda: [answered.put(read(17)) for _ in iter(asked.get, None)])

    def decode(index):
        asked.put(index)
        answered.get(timeout=10)
        return read(index)

    monitor.start()
    try:
        run(Made(decode, COUNT))
        write(17, 999)
        assert run(Made(decode, COUNT)) == (edited(), 1)
    finally:
        asked.put(None)


def test_what_a_thread_of_the_decode_reads_is_a_source():
    def decode(index):
        found = []
        helper = threading.Thread(target=lambda: found.append(read(index)))
        helper.start()
        helper.join()
        return found[0]

    run(Made(decode, COUNT))
    write(17, 999)
    assert run(Made(decode, COUNT)) == (edited(), 1)


def test_a_stream_may_read_ahead_on_threads():
    class Ahead(torch.utils.data.IterableDataset):
        def __iter__(self):
            with ThreadPoolExecutor(1) as pool:
                yield from pool.map(lambda index: time.sleep(0.002) or read(index), range(COUNT))

    def new_run():
        with cache_warnings():
            return [time.sleep(0.005) or each for each in CachedIterableDataset(Ahead(), "cache")]

    new_run()
    write(17, 999)
    assert new_run() == edited()


@pytest.mark.filterwarnings("ignore::worker_cache.CacheFullWarning")
def test_warm_takes_an_edit_in_although_there_is_no_room_for_it(backend):
    size = filled(Made(read, COUNT), "cache", backend=backend).stats().size
    time.sleep(0.03)
    data = CachedDataset(Made(read, COUNT), "cache", backend=backend, max_size=size)
    loader = DataLoader(data, COUNT)
    list(loader)
    write(17, 999)
    data.warm(0, progress=False)
    assert next(iter(loader)).tolist() == edited()


class Slices(Whole):
    """Eight files have five samples each, and stay loaded."""

    def __init__(self):
        self.loaded = {}

    def __getitem__(self, index):
        if index % 8 not in self.loaded:
            self.loaded[index % 8] = read(index % 8)
        return self.loaded[index % 8]


def test_a_sample_from_a_memo_depends_on_the_files_in_it(backend):
    run(Slices(), backend=backend)
    assert run(Slices(), backend=backend)[1] == 0
    assert CachedDataset(Slices(), "cache", backend=backend).stats().entries == COUNT
    write(3, 999)
    assert run(Slices(), backend=backend, spot_check=False)[0] == edited(3)[:8] * 5


class Pairs(Whole):
    """Each sample has two neighbouring files, of which the one before it has loaded the first."""

    def __init__(self, is_memoized):
        self.loaded = {}
        self.load = functools.lru_cache(read) if is_memoized else self.load_once

    def load_once(self, index):
        if index not in self.loaded:
            self.loaded[index] = read(index)
        return self.loaded[index]

    def __getitem__(self, index):
        return max(self.load(max(index - 1, 0)), self.load(index))


@pytest.mark.parametrize(("is_memoized", "first"), [(True, 0), (False, 1)])
def test_a_sample_may_take_only_some_of_its_files_from_a_memo(is_memoized, first):
    def new_run():
        return list(CachedDataset(Pairs(is_memoized), "cache", spot_check=False)[first:])[16 - first : 20 - first]

    new_run()
    write(17, 999)
    assert new_run() == [16, 999, 999, 19]


def test_a_memo_is_still_followed_once_python_has_specialized_its_code(tmp_path):
    source = """
        import worker_cache

        class Pairs:
            def __init__(self):
                self.loaded = {}
            def __getitem__(self, index):
                for each in (index, index + 1):
                    if each not in self.loaded:
                        self.loaded[each] = int(open(f"data/{each}").read())
                return self.loaded[index]

        data = worker_cache.CachedDataset(Pairs(), "cache", spot_check=False)
        print([data[index] for index in range(39)][30])
    """
    assert python(tmp_path, source).stdout == "30\n"
    write(30, 999)
    assert python(tmp_path, source).stdout == "999\n"


def test_the_proof_of_a_split_is_not_taken_for_a_memo(photos):
    class Remembering(torchvision.datasets.ImageFolder):
        def __getitem__(self, index):
            self.last = index
            return self.transform(self.loader(self.samples[self.last][0]))

    root = shutil.copytree(photos, "photos")
    time.sleep(0.03)
    run(Remembering(root, T.Compose([T.RandomCrop(8)])))
    Image.new("RGB", (9, 9)).save("photos/0/02.png")
    assert run(Remembering(root, T.Compose([T.RandomCrop(8)])))[1] == 1


def test_a_branch_is_not_taken_for_a_memo():
    class Optional(Whole):
        def __init__(self):
            self.steps, self.decodes = albumentations.Compose([albumentations.Resize(2, 2)]), 0

        def __getitem__(self, index):
            self.decodes += 1
            self.steps(image=np.zeros((4, 4, 3), np.uint8))
            return read(index) if index % 2 else index

    run(Optional())
    write(17, 999)
    assert run(Optional()) == (edited(), 1)


@pytest.mark.parametrize("is_wrapped_first", [True, False])
def test_a_handle_to_a_replaced_file_stores_nothing(is_wrapped_first):
    pack()
    dataset = HeldZip()
    data = CachedDataset(dataset, "cache") if is_wrapped_first else None
    pack(999)
    with pytest.warns(StaleCacheWarning, match=r"all\.zip was changed after"):
        assert (data or CachedDataset(dataset, "cache"))[17] == 17
    assert run(HeldZip(), spot_check=False)[0] == edited()


def test_a_file_that_is_edited_during_its_decode_is_not_stored():
    def decode(index):
        value = read(index)
        editor = threading.Thread(target=write, args=(index, 999))
        editor.start()
        editor.join()
        return value

    with pytest.warns(StaleCacheWarning, match="data/17 was changed after"):
        assert CachedDataset(Made(decode, COUNT), "cache", spot_check=False)[17] == 17
    assert CachedDataset(Made(decode, COUNT), "cache").stats().entries == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_warm_decodes_what_has_changed(workers, backend, tally):
    def decode(index):
        tally.add(index)
        return read(index)

    data = filled(Made(decode, COUNT), "cache", backend=backend, spot_check=False)
    assert list(data[:]) == list(range(COUNT))
    write(17, 999)
    tally.take()
    data.warm(workers, progress=False)
    assert (tally.take(), list(data[:]), data.stats().misses) == ([17], edited(), 0)


@pytest.mark.parametrize("byte", [7, 15], ids=["offset", "length"])
def test_warm_gets_past_a_damaged_slot(byte):
    with filled(Made(read, COUNT), "cache") as data:
        flip(data.path / "index", 16 * 3 + byte, bit=7)
    write(17, 999)
    with cache_warnings():
        data = filled(Made(read, COUNT), "cache")
    assert (list(data[:]), data.stats().misses) == (edited(), 0)


class Batched(Whole):
    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        return list(map(read, indices))


def test_the_files_of_a_batch_are_listed_once_and_count_for_all_its_samples(backend):
    options = {"decode_batch": 20, "backend": backend}
    with filled(Batched(), "cache", **options) as data:
        assert data.stats().entries == COUNT
        assert backend == "lmdb" or (data.path / "data").read_bytes().count(b"data/17") == 1
    assert run(Batched(), **options)[1] == 0
    write(17, 999)
    samples, misses = run(Batched(), **options)
    assert samples == edited() and 0 < misses <= 20


def test_a_damaged_list_of_files_is_doubt():
    with filled(Batched(), "cache", decode_batch=20) as data:
        flip(data.path / "data", (data.path / "data").read_bytes().index(b"data/17"))
    write(17, 999)
    assert run(Batched(), decode_batch=20)[0] == edited()


def test_cached_sees_an_edit_and_passes_its_sources_on():
    def new_run():
        inner = cached("cache")(read)
        list(map(inner, range(0, COUNT, 2)))
        return run(Made(lambda index: inner(index), COUNT)), inner.stats().misses

    new_run()
    write(16, 998)
    write(17, 999)
    assert new_run() == (([*range(16), 998, 999, *range(18, COUNT)], 2), 2)


def test_cached_around_a_native_reader_sees_an_edit():
    for value in (1, 2):
        _save_image("image.png", value)
        assert cached("cache")(cv2.imread)("image.png").max() == value


def test_a_wrapper_inside_a_dataset_passes_on_only_the_files_of_its_hits():
    def new_run():
        inner = filled(Made(read, COUNT), "inner")
        return run(Made(lambda index: inner[index], COUNT))

    new_run()
    write(17, 999)
    assert new_run() == (edited(), 1)


class Noisy(Whole):
    def load(self, index):
        return read(index)

    def __getitem__(self, index):
        return self.load(index) + int(torch.rand(()))


def test_a_call_that_only_names_sees_an_edit():
    run(Noisy(), only="load")
    write(17, 999)
    data = CachedDataset(Noisy(), "cache", only="load")
    assert (list(data[:]), data.stats().misses, data[17]) == (edited(), 1, 999)
    write(17, 998)
    data.warm(0, progress=False)
    assert data[17] == 998


def test_a_live_dataset_hits_after_a_copy_and_sees_an_edit_at_once():
    dataset = Made(lambda index: np.array(Image.open(f"{index}.png")).max() + int(torch.rand(())), 4)
    for _ in range(2):
        for index in range(4):
            _save_image(f"{index}.png", index)
        time.sleep(0.03)
        data = CachedDataset(dataset, "cache")
        assert list(data[:]) == [0, 1, 2, 3]
    assert (data.stats().hits, data.stats().misses) == (4, 0)
    _save_image("2.png", 9)
    time.sleep(0.03)
    assert list(data[:]) == [0, 1, 9, 3]


class Lines(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        yield from map(read, range(COUNT) if info is None else range(info.id, COUNT, info.num_workers))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_is_recorded_again_after_an_edit_and_outlives_its_sources(workers):
    def new_run():
        stream = CachedIterableDataset(Lines(), "cache")
        with cache_warnings():
            return list(DataLoader(stream, None, num_workers=workers)), stream.stats().misses

    new_run()
    os.utime("data/3")
    assert new_run() == (list(range(COUNT)), 0)
    write(17, 999)
    assert new_run() == (edited(), COUNT)
    shutil.rmtree("data")
    assert new_run() == (edited(), 0)


def test_a_stream_whose_file_is_edited_during_the_pass_is_not_replayed():
    class Characters(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from Path("data/17").read_text()

    with cache_warnings():
        first_pass = iter(CachedIterableDataset(Characters(), "cache"))
        assert next(first_pass) == "0"
        write(17, 999)
        assert "".join(first_pass) == "017"
        assert "".join(CachedIterableDataset(Characters(), "cache", spot_check=False)) == "0999"


def test_a_slow_file_system_is_asked_about_many_files_at_once(monkeypatch):
    run(Made(read, COUNT))
    write(17, 999)
    threads, real = set(), os.stat

    def stat(path, **options):
        if isinstance(path, bytes):
            threads.add(threading.get_ident())
            time.sleep(0.002)
        return real(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    data = CachedDataset(Made(read, COUNT), "cache")
    assert torch.cat(list(DataLoader(data, 10))).tolist() == edited()
    assert len(threads) > 2
