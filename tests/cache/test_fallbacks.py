"""A dataset's way around a failed read is served, and not stored."""

import bdb
import contextlib
import random
import sys

import pytest
from PIL import Image
from support import cache_warnings

from worker_cache import CachedDataset, DataLoader

LENGTH, UNLUCKY = 30, 17


class Photos:
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return LENGTH

    def load(self, index):
        with Image.open(self.folder / f"{index}.png") as picture:
            return picture.getpixel((0, 0))

    def load_or_none(self, index):
        return self.load(index) if (self.folder / f"{index}.png").stat().st_size else None


class Nothing(Photos):
    def __getitem__(self, index):
        return self.load_or_none(index)


class Random(Photos):
    def __getitem__(self, index):
        try:
            return self.load(index)
        except Exception:
            return self[random.randrange(UNLUCKY)]


class NextWithoutAnError(Photos):
    def __getitem__(self, index):
        sample = self.load_or_none(index)
        return self.__getitem__(index + 1) if sample is None else sample


class Loop(Photos):
    def __getitem__(self, index):
        while (sample := self.load_or_none(index)) is None:
            index = random.randrange(LENGTH)
        return sample


class LoopOverAnotherError(Photos):
    def __getitem__(self, index):
        while True:
            try:
                return 1 // (self.folder / f"{index}.png").stat().st_size + self.load(index)
            except ZeroDivisionError:
                index += 1


class Attempts(Photos):
    def checked(self, index):
        if self.load_or_none(index) is None:
            raise RuntimeError("empty")
        return self.load(index)

    def __getitem__(self, index):
        for attempt in range(3):
            with contextlib.suppress(RuntimeError):
                return self.checked(index + attempt)


class Placeholder(Photos):
    def __getitem__(self, index):
        try:
            return self.load(index)
        except OSError:
            return 0


def write(folder, index):
    Image.new("L", (2, 2), index).save(folder / f"{index}.png")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos" / "all").mkdir(parents=True)
    for index in range(LENGTH):
        write(tmp_path / "photos" / "all", index)
    return tmp_path / "photos" / "all"


def read(dataset, workers):
    return [sample for batch in DataLoader(dataset, 5, num_workers=workers, collate_fn=list) for sample in batch]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "kind", [Nothing, Random, NextWithoutAnError, Loop, LoopOverAnotherError, Attempts, Placeholder]
)
def test_a_fallback_is_served_with_one_warning_and_decoded_again(folder, cache_dir, kind, workers):
    (folder / f"{UNLUCKY}.png").write_text("")
    dataset = CachedDataset(kind(folder), cache_dir)
    with cache_warnings() as found:
        assert read(dataset, workers)[UNLUCKY] != UNLUCKY
        assert dataset.warm(workers, progress=False).entries == LENGTH - 1
    assert len(found) == 1 and f"sample {UNLUCKY}: " in str(found[0]) and "not stored" in str(found[0])
    write(folder, UNLUCKY)
    assert read(dataset, workers) == read(CachedDataset(kind(folder), cache_dir), workers) == list(range(LENGTH))


def test_timms_own_retry(folder, cache_dir):
    from timm.data import ImageDataset

    (folder / f"{UNLUCKY}.png").write_text("")
    dataset = CachedDataset(ImageDataset(str(folder.parent)), cache_dir)
    with cache_warnings() as found:
        assert dataset.warm(0, progress=False).entries == LENGTH - 1
    assert len(found) == 1 and "another sample" in str(found[0])


def test_a_read_that_fails_during_the_spot_check_does_not_condemn_the_cache(folder, cache_dir, monkeypatch):
    first = CachedDataset(Placeholder(folder), cache_dir)
    read(first, 0)
    real = Image.open

    def open_odd_files(path):
        if int(path.stem) % 2 == 0:
            raise OSError("the disk does not answer")
        return real(path)

    monkeypatch.setattr(Image, "open", open_odd_files)
    again = CachedDataset(Placeholder(folder), cache_dir)
    assert read(again, 0) == list(range(LENGTH)) and again.path == first.path


class Ordinary(Photos):
    """It catches errors and calls itself, but no read fails."""

    def __getitem__(self, index):
        if index < 0:
            return self[index + LENGTH]
        if index == 9:
            return self[3] + self[6] + 1000
        try:
            extra = int((self.folder / f"{index}.txt").read_text())
        except FileNotFoundError:
            extra = 0
        for suffix in ("jpg", "png"):
            try:
                (self.folder / f"{index}.{suffix}").stat()
            except FileNotFoundError:
                continue
        try:
            extra += {}[index]
        except Exception:
            extra += 0
        return self.load(index) + extra


def test_errors_that_are_no_failed_reads_do_not_stop_the_filling(folder):
    dataset = CachedDataset(Ordinary(folder))
    assert dataset[-1] == LENGTH - 1 and dataset.warm(0, progress=False).entries == LENGTH + 1


class Recorder:
    """A tracer that notes its events in this file, as a coverage tool does."""

    def __init__(self):
        self.events = []

    def __call__(self, frame, event, argument):
        if frame.f_code.co_filename == __file__:
            self.events.append((frame.f_lineno, event))
        return self


class Stepping(bdb.Bdb):
    """A debugger whose user goes on at the first line of a decode. With no breakpoint, it then stops tracing."""

    def user_line(self, frame):
        if frame.f_code is Placeholder.__getitem__.__code__:
            self.set_continue()


@contextlib.contextmanager
def traced_by(tracer):
    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("kind", [Random, NextWithoutAnError, Loop, LoopOverAnotherError, Attempts, Placeholder])
def test_a_fallback_is_noticed_under_another_tracer_which_misses_nothing(folder, kind):
    dataset, theirs, want = filled_but_for_the_unlucky(kind(folder)), Recorder(), Recorder()
    with cache_warnings(), traced_by(theirs):
        random.seed(0)
        assert dataset[UNLUCKY] != UNLUCKY and sys.gettrace() is theirs
    with traced_by(want):
        random.seed(0)
        dataset.dataset[UNLUCKY]
    assert set(theirs.events) == set(want.events)
    write(folder, UNLUCKY)
    assert dataset.stats().entries == LENGTH - 1 and dataset[UNLUCKY] == UNLUCKY


def filled_but_for_the_unlucky(source):
    (source.folder / f"{UNLUCKY}.png").write_text("")
    dataset = CachedDataset(source)
    dataset.warm(0, indices=set(range(LENGTH)) - {UNLUCKY}, progress=False)
    return dataset


def test_a_fallback_is_not_stored_when_a_debugger_leaves_in_the_middle_of_it(folder):
    dataset, debugger = filled_but_for_the_unlucky(Placeholder(folder)), Stepping()
    with cache_warnings(), traced_by(None):
        assert debugger.runcall(dataset.__getitem__, UNLUCKY) == 0
    assert dataset.stats().entries == LENGTH - 1
