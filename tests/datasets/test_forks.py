"""A fork never corrupts a reader that the dataset opened before it."""

import os
import subprocess
import sys
import zipfile

import av
import numpy as np
import pytest
import torch
from support import LOADERS, cache_warnings, python

from worker_cache import CachedDataset, CachedIterableDataset, DataLoader, cached

LENGTH, WIDTH = 600, 16384


class Packed:
    def __init__(self, path, mode):
        self.file = open(path, mode)  # noqa: SIM115

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        self.file.seek(index * WIDTH)
        os.sched_yield()
        return int(np.frombuffer(self.file.read(WIDTH), np.int32).mean())


class Zipped(Packed):
    def __init__(self, path, mode):
        with zipfile.ZipFile(path, "w") as archive:
            for index in range(LENGTH):
                archive.writestr(str(index), np.full(WIDTH // 4, index, np.int32).tobytes())
        self.archive = zipfile.ZipFile(path)

    def __getitem__(self, index):
        return int(np.frombuffer(self.archive.read(str(index)), np.int32).mean())


@pytest.fixture
def pack(tmp_path):
    np.repeat(np.arange(LENGTH, dtype=np.int32), WIDTH // 4).tofile(tmp_path / "pack")
    return tmp_path / "pack"


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(("kind", "mode"), [(Packed, "rb"), (Packed, "r+b"), (Zipped, "r")])
def test_workers_get_their_own_offset(pack, loader, kind, mode):
    dataset = CachedDataset(kind(pack, mode))
    assert dataset[3] == 3
    dataset.warm(3, indices=range(0, LENGTH, 2), progress=False)
    assert torch.cat(list(loader(dataset, 4, num_workers=3))).tolist() == list(range(LENGTH))


def test_also_with_our_loader_alone_and_under_cached(pack):
    assert torch.cat(list(DataLoader(Packed(pack, "rb"), 4, num_workers=3))).tolist() == list(range(LENGTH))

    class Cached(Packed):
        __getitem__ = cached()(Packed.__getitem__)

    batches = torch.utils.data.DataLoader(Cached(pack, "rb"), 4, num_workers=3)
    assert torch.cat(list(batches)).tolist() == list(range(LENGTH))


def test_cached_alone_gives_workers_their_own_offset_before_its_first_call(pack, tmp_path):
    source = """
        import os, sys, torch
        from worker_cache import cached
        file = open(sys.argv[1], "rb", buffering=0)
        read = cached(lambda: file.read(4))
        if not os.fork():
            read()
            os._exit(0)
        os.wait()
        print(file.tell())
    """
    assert python(tmp_path, source, pack).stdout.strip() == "0"


class Clip:
    """Native code holds the file, and reads on from where it stopped."""

    def __init__(self, path):
        self.container = av.open(str(path))

    def __len__(self):
        return 38

    def __getitem__(self, index):
        stream = self.container.streams.video[0]
        self.container.seek(round(index / 10 / stream.time_base), stream=stream)
        return int(next(self.container.decode(stream)).to_ndarray()[0, 0])


def test_a_video_that_is_open_in_the_parent(tmp_path):
    with av.open(str(tmp_path / "clip.nut"), "w") as container:
        stream = container.add_stream("rawvideo", 10, width=256, height=256, pix_fmt="gray")
        for index in range(40):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((256, 256), index, np.uint8), "gray")))
    dataset = CachedDataset(Clip(tmp_path / "clip.nut"))
    frames = dataset.container.decode(video=0)
    next(frames)
    dataset.estimate(1)
    dataset.warm(3, progress=False)
    assert [int(frame.to_ndarray()[0, 0]) for frame in frames] == list(range(1, 40))
    assert [dataset[index] for index in range(38)] == list(range(38)) and dataset.stats().misses == 0


def test_a_log_that_is_open_for_writing_stays_shared(tmp_path):
    with open(tmp_path / "log", "w+", buffering=1) as log:
        list(DataLoader(CachedDataset([1, 2]), num_workers=2, worker_init_fn=lambda number: log.write(f"{number}\n")))
    assert sorted((tmp_path / "log").read_text().split()) == ["0", "1"]


def answers():
    """As imageio holds ffmpeg: a process inside a generator."""
    program = "import sys\nfor line in sys.stdin: print(2 * int(line), flush=True)"
    process = subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        question = yield
        while True:
            os.write(process.stdin.fileno(), b"%d\n" % question)
            question = yield int(process.stdout.readline())
    finally:
        process.stdin.close()


class Piped:
    def __init__(self):
        self.connect()

    def connect(self):
        self.reader = answers()
        next(self.reader)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.reader.send(index)

    def __iter__(self):
        return map(self.__getitem__, range(20))


DOUBLES = list(range(0, 40, 2))


def test_with_a_pipe_warm_and_estimate_stay_in_this_process():
    dataset = CachedDataset(Piped())
    with cache_warnings() as found:
        assert dataset.estimate(2).size > 0 and dataset.warm(2, progress=False).complete
    assert len(found) == 1 and "pipe" in str(found[0]) and "in this process" in str(found[0])
    assert torch.cat(list(DataLoader(dataset, 5, num_workers=2))).tolist() == DOUBLES


@pytest.mark.parametrize("wrapper", [CachedDataset, CachedIterableDataset])
def test_with_a_pipe_workers_store_nothing(wrapper):
    dataset = wrapper(Piped())
    with cache_warnings() as found:
        assert torch.cat(list(DataLoader(dataset, 5, num_workers=1))).tolist() == DOUBLES
    assert len(found) == 1 and "pipe" in str(found[0]) and dataset.stats().entries == 0


def test_a_pipe_that_each_worker_opens_anew_is_its_own():
    dataset = CachedDataset(Piped())
    dataset.warm(2, progress=False, worker_init_fn=lambda _: torch.utils.data.get_worker_info().dataset.connect())
    assert [dataset[index] for index in range(20)] == DOUBLES and dataset.stats().misses == 0
