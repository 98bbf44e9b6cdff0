"""Each reader gives what its library does, over generated files: on a miss, on a hit, and with no cache."""

import io
import os
import pickle
import random
import tempfile
import threading
import time
import zlib
from pathlib import Path

import cv2
import librosa
import nibabel
import numpy as np
import pytest
import SimpleITK
import soundfile
import tifffile
import torch
import torchio
import torchvision.io
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps, PngImagePlugin
from support import Made, assert_same

from worker_cache import CachedDataset, CacheWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*Nothing is cached", "ignore::DeprecationWarning")

seeds = st.integers(0, 1000)
sides = st.integers(1, 40)


def noise(seed, *shape, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


def live(read, **options):
    """A dataset whose first sample is what `read` gives, and that its second has sent live."""
    dataset = CachedDataset(Made(lambda index: random.random() if index else read(index), 2), **options)
    dataset[1]
    return dataset


def outcome(read):
    try:
        return read(0)
    except Exception as error:
        return type(error).__name__, str(error).partition("0x")[0]


def scribble(value):
    if isinstance(value, (tuple, list)):
        list(map(scribble, value))
    elif isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.flags.writeable):
        value[...] = 1


def assert_as_library(read, entries):
    """Three reads equal the library's, although each result is edited. Returns the statistics."""
    want, dataset = outcome(read), live(read)
    assert not repr(want).startswith(("('AttributeError'", "('NameError'")), want
    with dataset:
        for _ in range(3):
            got = outcome(dataset.__getitem__)
            assert_same(got, want)
            scribble(got)
    stats = dataset.stats()
    assert entries is None or (stats.entries == entries and bool(stats.hits) == bool(entries)), stats
    return stats


def saved(data, ending):
    descriptor, path = tempfile.mkstemp(ending, dir=Path(os.environ["WORKER_CACHE_DIR"]).parent)
    os.write(descriptor, data)
    os.close(descriptor)
    return path


def encoded(image, form, **options):
    image.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def picture(seed, mode, width, height):
    if mode == "I;16":
        return Image.fromarray(noise(seed, height, width, dtype=np.uint16) * 200)
    image = Image.fromarray(noise(seed, height, width, 4))
    return image.convert("RGB").quantize(16) if mode == "P" else image.convert(mode)


def all_about(image):
    image.load()
    facts = image.mode, image.size, image.format, image.info, image.getpalette(), dict(image.getexif())
    state = (
        getattr(image, "text", None),
        getattr(image, "private_chunks", None),
        getattr(image, "fp", None) is None,
        image.readonly,
    )
    return *facts, *map(repr, state), image.tobytes(), np.array(image.convert("RGBA"))


def with_trailing_chunks(png):
    exif = Image.Exif()
    exif[0x0112] = 6
    chunks = [(b"tEXt", b"note\0after"), (b"eXIf", exif.tobytes()[6:]), (b"prIv", b"ate")]
    packed = (
        len(data).to_bytes(4, "big") + kind + data + zlib.crc32(kind + data).to_bytes(4, "big") for kind, data in chunks
    )
    return png[:-12] + b"".join(packed) + png[-12:]


@given(seeds, st.sampled_from(["1", "L", "LA", "P", "RGB", "RGBA", "I;16"]), sides, sides, st.booleans(), st.booleans())
def test_pillow_png(seed, mode, width, height, has_trailer, is_buffer):
    (text := PngImagePlugin.PngInfo()).add_itxt("title", "before", "en")
    options = {"transparency": 3} if mode in ("P", "L") and seed % 2 else {}
    data = encoded(picture(seed, mode, width, height), "PNG", pnginfo=text, **options)
    data = with_trailing_chunks(data) if has_trailer else data
    path = saved(data, ".png")
    assert_as_library(lambda _: all_about(Image.open(io.BytesIO(data) if is_buffer else path)), 1)


@given(seeds, st.sampled_from(["L", "RGB", "CMYK"]), sides, sides, st.sampled_from([None, "L", "YCbCr"]), st.booleans())
def test_pillow_jpeg_with_drafts_and_orientation(seed, mode, width, height, draft, is_progressive):
    (exif := Image.Exif())[0x0112] = seed % 8 + 1
    path = saved(
        encoded(picture(seed, mode, 8 * width, 8 * height), "JPEG", exif=exif, progressive=is_progressive), ".jpg"
    )

    def read(_):
        small = Image.open(path)
        small.draft(draft, (width, height))
        return all_about(small), all_about(ImageOps.exif_transpose(Image.open(path)))

    assert_as_library(read, 2)


@pytest.mark.parametrize(
    ("mode", "form"), [("RGB", "PNG"), ("RGB", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("LA", "PNG")]
)
def test_a_large_image_is_private_and_outlives_its_cache(mode, form):
    data = encoded(picture(0, mode, 1500, 1500), form, compress_level=1)
    path = saved(with_trailing_chunks(data) if form == "PNG" else data, "")

    def read(_):
        image = Image.open(path)
        before = image.getpixel((5, 5))
        image.load()[5, 5] = image.getpixel((9, 9))
        return before, image

    dataset, (before, want) = live(read), read(0)
    kept = [(time.sleep(0.03), dataset[0])[1] for _ in range(4)]
    os.truncate(dataset.path / "data", 0)
    assert_same([(pixel, all_about(image)) for pixel, image in kept], [(before, all_about(want))] * 4)
    assert dataset._cache.counts() == (3, 1)


@pytest.mark.parametrize("form", ["GIF", "PNG", "WEBP", "TIFF"])
def test_frames_are_left_to_pillow(form):
    first, *others = (picture(seed, "RGB", 9, 9) for seed in range(3))
    path = saved(encoded(first, form, save_all=True, append_images=others), "")

    def read(_):
        image = Image.open(path)
        return [(image.seek(frame), np.array(image.convert("RGB"))) for frame in (0, 2, 1)]

    assert_as_library(read, 0)


@given(seeds, st.sampled_from(["PNG", "JPEG"]), st.floats(0.05, 0.99), st.booleans())
def test_a_damaged_image_fails_as_in_pillow(seed, form, share, is_cut):
    data = bytearray(encoded(picture(seed, "RGB", 60, 60), form))
    place = int(share * len(data))
    data[place:] = b"" if is_cut else bytes(each ^ 0x55 for each in data[place : place + 9]) + data[place + 9 :]
    path = saved(data, "")

    def attempt(allows_damage):
        ImageFile.LOAD_TRUNCATED_IMAGES = allows_damage
        return outcome(lambda _: all_about(Image.open(path)))

    assert_as_library(lambda _: [attempt(True), attempt(False)], None)


@given(seeds, st.sampled_from([".png", ".jpg", ".webp", ".bmp", ".ppm"]), st.sampled_from([-1, 0, 1, 17]), sides)
def test_opencv(seed, ending, flags, side):
    data = cv2.imencode(ending, noise(seed, side + 2, 9, 3))[1]
    path = saved(data.tobytes(), ending)

    def read(_):
        return cv2.imread(path, flags), cv2.imread(filename=Path(path), flags=flags), cv2.imdecode(data, flags)

    assert_as_library(read, 0 if ending in (".bmp", ".ppm") else 2)


def test_opencv_failures_and_calls_that_we_do_not_know(tmp_path):
    path, junk = saved(cv2.imencode(".png", noise(0, 9, 9, 3))[1].tobytes(), ".png"), saved(b"junk", ".png")
    plain_tiff = saved(encoded(picture(0, "RGB", 9, 9), "TIFF"), ".tif")
    assert_as_library(lambda _: [cv2.imread(each) for each in (junk, str(tmp_path), "absent", plain_tiff)], 0)
    assert_as_library(lambda _: cv2.imread(path, np.zeros((9, 9, 3), np.uint8)), 0)
    assert_as_library(lambda _: cv2.imread(path, nonsense=1), 0)


@given(seeds, st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.sampled_from(["UNCHANGED", "GRAY", "RGB"]), sides)
def test_torchvision(seed, form, mode, side):
    path = saved(encoded(picture(seed, "RGB", side, 7), form), "")
    mode = torchvision.io.ImageReadMode[mode]
    read_image, decode_image = torchvision.io.read_image, torchvision.io.decode_image
    assert_as_library(lambda _: [read_image(path, mode), decode_image(torchvision.io.read_file(path), mode)], 1)


@given(
    seeds,
    st.sampled_from([(9, 9), (9, 9, 3), (5, 9, 9), (2, 5, 9, 9)]),
    st.sampled_from(["uint8", ">u2", "float32"]),
    st.sampled_from([None, "zlib"]),
    st.sampled_from([{}, {"key": 0}, {"key": 9999}, {"key": slice(0, 1)}, {"is_shaped": False}]),
)
def test_tifffile(seed, shape, dtype, compression, options):
    tifffile.imwrite(path := saved(b"", ".tif"), noise(seed, *shape, dtype=dtype), compression=compression)
    stats = assert_as_library(
        lambda _: [tifffile.imread(path), outcome(lambda _: tifffile.imread(path, **options))], None
    )
    assert bool(stats.entries) == bool(compression)


def sound(seed, frames, channels, form, subtype=None):
    wave = np.random.default_rng(seed).uniform(-1, 1, (frames, channels))
    soundfile.write(buffer := io.BytesIO(), wave, 16000, subtype, format=form)
    return buffer.getvalue()


cuts = st.fixed_dictionaries(
    {},
    optional={
        "frames": st.integers(-1, 7000),
        "start": st.integers(-7000, 7000),
        "stop": st.integers(-7000, 7000),
        "dtype": st.sampled_from(["float64", "float32", "int32", "int16", np.float32, "uint8"]),
        "always_2d": st.booleans(),
        "fill_value": st.just(0.5),
    },
)


@given(
    seeds, st.integers(1, 2), st.sampled_from(["PCM_S8", "PCM_16", "PCM_24"]), st.lists(cuts, min_size=4, max_size=8)
)
def test_every_cut_of_flac_comes_from_one_entry(seed, channels, subtype, cuts):
    path = saved(sound(seed, 6000, channels, "FLAC", subtype), ".flac")

    def read(_):
        whole = [soundfile.read(path, dtype=dtype) for dtype in ("float64", "float32", "int32", "int16")]
        with soundfile.SoundFile(path) as file:
            in_turn = [file.seek(seed), file.read(100), file.tell(), file.read(dtype="int16"), file.tell(), file.read()]
        return whole, in_turn, [outcome(lambda _, cut=cut: soundfile.read(path, **cut)) for cut in cuts]

    assert_as_library(read, 1)


@pytest.mark.parametrize(("form", "entries"), [("MP3", 2), ("OGG", 2), ("FLAC", 2), ("WAV", 0)])
def test_other_sounds_and_buffers(form, entries):
    data = sound(0, 20_000, 1, form)
    path = saved(data, "")

    def read(_):
        return [
            soundfile.read(each(), **cut)
            for each in (lambda: path, lambda: io.BytesIO(data))
            for cut in ({}, {"start": 9000})
        ]

    assert_as_library(read, entries)


def test_the_intact_part_of_a_damaged_flac_file_is_read():
    path = saved(sound(0, 50_000, 1, "FLAC")[:60_000], ".flac")
    assert_as_library(lambda _: [soundfile.read(path, frames=1000), outcome(lambda _: soundfile.read(path))], 0)


@pytest.mark.parametrize(
    ("form", "options", "entries"),
    [
        ("WAV", {"sr": 8000}, 1),
        ("WAV", {"sr": 16000}, 0),
        ("WAV", {"sr": 8000, "offset": 0.1}, 0),
        ("FLAC", {"mono": False}, 1),
        ("FLAC", {"sr": 8000, "offset": 0.1, "duration": 0.2}, 1),
        ("MP3", {"sr": None}, 1),
    ],
)
def test_librosa(form, options, entries):
    path = saved(sound(0, 9000, 2, form), "")
    assert_as_library(lambda _: librosa.load(path, **options), entries)


bounds = st.none() | st.integers(-9, 9)
slicers = st.lists(
    st.integers(-6, 6)
    | st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, -1]))
    | st.sampled_from([None, ...]),
    max_size=4,
).map(tuple)


@given(
    seeds,
    st.sampled_from(["int16", "float32"]),
    st.sampled_from([".nii.gz", ".nii.gz", ".nii"]),
    st.lists(slicers, max_size=6),
)
def test_nibabel(seed, dtype, ending, slicers):
    volume = nibabel.Nifti1Image(noise(seed, 5, 6, 7, dtype="float32") / (seed % 2 + 1), np.eye(4), dtype=dtype)
    nibabel.save(volume, path := saved(b"", ending))

    def read(_):
        image = nibabel.load(path, mmap=False)
        windows = [outcome(lambda _, slicer=slicer: image.dataobj[slicer]) for slicer in slicers]
        return image.get_fdata(), np.asanyarray(image.dataobj), windows

    assert_as_library(read, int(ending == ".nii.gz"))


@given(
    seeds,
    st.sampled_from(["uint8", "int16", "float32"]),
    st.sampled_from([(5, 6), (5, 6, 7), (5, 6, 7, 3), (5, 6, 7, 1, 3)]),
    st.sampled_from([".nii.gz", ".nii.gz", ".nii"]),
    st.sampled_from([b"a scan", b"a scan", b"M\xfcnchen"]),
    st.sampled_from([(), (SimpleITK.sitkFloat64,)]),
)
def test_simpleitk(seed, dtype, shape, ending, description, conversion):
    assume(not conversion or len(shape) < 5)  # SimpleITK itself can crash if it has to make scalars of vectors
    placement = np.array([[0, -2.5, 0, seed], [1.5, 0, 0, -7], [0, 0, 3, 11], [0, 0, 0, 1]])
    volume = nibabel.Nifti1Image(noise(seed, *shape, dtype=dtype), placement)
    volume.header["descrip"] = description
    volume.header.set_intent("vector" if len(shape) == 5 else "none")
    nibabel.save(volume, path := saved(b"", ending))

    def read(_):
        image = SimpleITK.ReadImage(path, *conversion)
        header = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
        geometry = image.GetOrigin(), image.GetSpacing(), image.GetDirection()
        return SimpleITK.GetArrayFromImage(image), image.GetPixelID(), geometry, header

    assert_as_library(read, int(ending == ".nii.gz" and len(shape) < 5 and description.isascii()))


def subjects(folder):
    for number in range(3):
        nibabel.save(nibabel.Nifti1Image(noise(number, 40, 40, 40), np.eye(4)), folder / f"{number}.nii.gz")
    scans = [torchio.Subject(scan=torchio.ScalarImage(path)) for path in sorted(folder.glob("*.nii.gz"))]
    return torchio.SubjectsDataset(scans, torchio.RandomFlip("LR"))


def assert_same_scans(dataset):
    for seed in range(9):
        got, want = ((torch.manual_seed(seed), each[seed % 3].scan)[1] for each in (dataset, dataset.dataset))
        assert_same((got.data, got.affine), (want.data, want.affine))


def test_torchio_needs_only_wrapping(tmp_path):
    dataset = CachedDataset(subjects(tmp_path))
    assert dataset.warm(0, progress=False).entries == 3
    assert_same_scans(dataset)
    assert (dataset.stats().hits, dataset.stats().misses) == (9, 0)


@pytest.mark.parametrize("load", [torchio.Image.load, torchio.Subject.load])
def test_a_named_call_that_only_fills_its_object_is_not_cached(tmp_path, load):
    dataset = CachedDataset(subjects(tmp_path), only=load)
    with pytest.warns(CacheWarning, match="load returned no data"):
        assert_same_scans(dataset)
    assert dataset.stats().entries == 0


def test_a_file_is_stored_once_by_any_name_and_read_anew_after_any_edit(tmp_path, cache_dir, monkeypatch):
    path = tmp_path / "a.png"
    path.write_bytes(encoded(picture(0, "L", 20, 20), "PNG", compress_level=0))
    (tmp_path / "link.png").symlink_to(path)
    monkeypatch.chdir(tmp_path)
    folds = [
        live(lambda _, name=name: cv2.imread(name), cache_dir=cache_dir) for name in (str(path), "a.png", "link.png")
    ]
    for seed in range(1, 4):
        for fold in folds:
            assert_same(fold[0], cv2.imread("a.png"))
        times = path.stat()
        path.write_bytes(encoded(picture(seed, "L", 20, 20), "PNG", compress_level=0))
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert path.stat().st_size == times.st_size
        time.sleep(0.03 * (seed % 2))
    assert folds[0].stats().entries == 1 and sum(fold.stats().misses for fold in folds) <= 3


class Holder:
    def __init__(self, path):
        self.path, self.loader = path, cv2.imread

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.late = cv2.imread
        return self.loader(self.path) + random.randrange(1)


def test_a_reader_that_the_dataset_holds_is_cached_and_pickles():
    dataset = CachedDataset(Holder(saved(encoded(picture(0, "RGB", 9, 9), "PNG"), ".png")))
    for _ in range(3):
        dataset[0]
    copy = pickle.loads(pickle.dumps(dataset.dataset))
    assert dataset.stats().hits and dataset.dataset.loader is copy.loader is copy.late is cv2.imread


def test_other_threads_and_later_calls_get_the_library_itself():
    path, originals = saved(encoded(picture(0, "RGB", 9, 9), "PNG"), ".png"), [cv2.imread, ImageFile.ImageFile.load]
    results = []

    def elsewhere():
        results.append(pickle.loads(pickle.dumps(originals[0]))(path))
        results.append(np.array(Image.open(path))[..., ::-1].copy())

    def read(_):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()

    dataset = live(read)
    dataset[0]
    assert_same(results, [cv2.imread(path)] * 2)
    assert dataset.stats().entries == 0 and [cv2.imread, ImageFile.ImageFile.load] == originals


def test_a_file_that_the_dataset_writes_itself_is_not_stored(tmp_path):
    def read(_):
        Image.fromarray(pixels := noise(random.randrange(9999), 9, 9)).save(path := tmp_path / "scratch.png")
        return np.array_equal(Image.open(path), pixels)

    dataset = live(read)
    assert all(dataset[0] for _ in range(50)) and dataset.stats().entries == 0


@pytest.mark.parametrize("change", ["rename", "chdir"])
def test_a_sound_that_is_kept_open_is_not_taken_for_the_file_that_now_has_its_name(change, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("other")
    soundfile.write("a.flac", np.full(8000, 0.25), 8000)
    soundfile.write("other/a.flac", np.full(8000, 0.5), 8000)
    with soundfile.SoundFile("a.flac") as file:
        dataset = live(lambda index: file.read(2000))
        if change == "rename":
            os.replace("other/a.flac", "a.flac")
        else:
            monkeypatch.chdir("other")
        time.sleep(0.1)  # a file that has only just changed is never cached
        assert_same(dataset[0], np.full(2000, 0.25))


def test_a_sound_that_is_opened_for_the_sample_is_cached(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.full(8000, 0.25), 8000)
    time.sleep(0.1)
    dataset = live(lambda index: soundfile.SoundFile(tmp_path / "a.flac").read(2000))
    assert_same(dataset[0], np.full(2000, 0.25))
    hits = dataset.stats().hits
    assert_same(dataset[0], np.full(2000, 0.25))
    assert dataset.stats().hits == hits + 1
