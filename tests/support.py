"""Datasets, an exact comparison and ways to run things in other processes."""

import contextlib
import ctypes
import dataclasses
import multiprocessing
import multiprocessing.forkserver
import os
import random
import resource
import signal
import struct
import subprocess
import sys
import textwrap
import time
import traceback
import warnings
import zipfile
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from worker_cache import CachedDataset, CacheWarning, DataLoader

# Tests hand lambdas and patches to their workers. Those of the other start methods ask for them by name.
if multiprocessing.get_start_method(allow_none=True) is None and sys.version_info >= (3, 14):
    multiprocessing.set_start_method("fork")

ROOT = Path(__file__).parents[1]
START_METHODS = ["fork", "spawn", "forkserver"]
#: Both of the others pickle the dataset, so a test that starts many workers leaves the slower one to the soak.
QUICK_START_METHODS = ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.soak)]
PRELOAD = ["pytest", "worker_cache._loader.data_loader"]
TorchLoader = torch.utils.data.DataLoader
LOADERS = [pytest.param(DataLoader, id="ours"), pytest.param(TorchLoader, id="torch")]


class Tally:
    """Counts decodes across processes, in a file."""

    def __init__(self, path):
        self.path = str(path)

    def add(self, index):
        with open(self.path, "a") as file:
            file.write(f"{os.getpid()} {index}\n")

    def rows(self):
        return (
            [line.split(" ", 1) for line in Path(self.path).read_text().splitlines()]
            if os.path.exists(self.path)
            else []
        )

    def pids(self):
        return {int(pid) for pid, _ in self.rows()}

    def take(self):
        """The indices decoded since the last call."""
        rows = self.rows()
        Path(self.path).write_text("")
        return [int(index) if index.isdigit() else index for _, index in rows]


def image(index, side=8, salt=0):
    return torch.from_numpy(np.random.default_rng([index, salt]).integers(0, 256, (3, side, side), np.uint8))


class Images(torch.utils.data.Dataset):
    """Noise that depends on the index, and on $SALT, which stands for source data that no identity can see."""

    def __init__(self, length=24, tally=None, side=8, delay=0.0):
        self.length, self.tally, self.side, self.delay = length, tally, side, delay

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if not -self.length <= index < self.length:
            raise IndexError(index)
        if self.tally:
            self.tally.add(index)
        if self.delay:
            time.sleep(self.delay)
        index %= self.length
        return image(index, self.side, int(os.environ.get("SALT", 0))), index


class Made(torch.utils.data.Dataset):
    """Samples from a function of the index."""

    def __init__(self, make, length=8):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


@attrs.define(eq=False)
class Frame:
    pixels: object
    clip: object = None


class Tagged(torch.Tensor):
    pass


def identity(value):
    return value


def read_all(dataset, side=8, salt=0):
    for index in range(len(dataset)):
        assert_same(dataset[index], (image(index, side, salt), index))


def epoch(loader, side=8, salt=0):
    """The indices served, once their images have been checked."""
    served = []
    for images, labels in loader:
        assert torch.equal(images, torch.stack([image(label, side, salt) for label in labels.tolist()]))
        served += labels.tolist()
    return served


def filled(dataset, *args, **options):
    cached = CachedDataset(dataset, *args, **options)
    cached.warm(0, progress=False)
    return cached


def _dimension_order(shape, strides):
    return [axis for axis in np.argsort([abs(step) for step in strides], kind="stable") if shape[axis] > 1]


def assert_same(got, want):
    """Equal in type, dtype, shape, dimension order and every bit. Independent of the package's own comparison."""
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        assert (got.dtype, got.shape, got.requires_grad) == (want.dtype, want.shape, want.requires_grad)
        if want.numel():
            if 0 not in want.stride():
                assert _dimension_order(got.shape, got.stride()) == _dimension_order(want.shape, want.stride())
            flat = [
                each.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
                for each in (got, want)
            ]
            assert torch.equal(*(each.view(torch.uint8) for each in flat))
    elif isinstance(want, (np.ndarray, np.generic)):
        assert (got.dtype, got.dtype.type, got.shape) == (want.dtype, want.dtype.type, want.shape)
        if want.dtype.names:
            for name in want.dtype.names:
                assert np.asarray(got[name]).tobytes() == np.asarray(want[name]).tobytes()
        else:
            assert got.tobytes() == want.tobytes()
        if want.size and 0 not in want.strides:
            assert _dimension_order(got.shape, got.strides) == _dimension_order(want.shape, want.strides)
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif dataclasses.is_dataclass(want):
        for field in dataclasses.fields(want):
            assert_same(getattr(got, field.name), getattr(want, field.name))
    elif isinstance(want, (float, complex)):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", want.real, want.imag)
    else:
        assert got == want


def random_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seeded_epochs(dataset, loader=TorchLoader, count=2, **options):
    seed_all(0)
    batches = loader(dataset, batch_size=4, shuffle=True, **options)
    return [list(batches) for _ in range(count)]


def assert_as_uncached(dataset, loader=DataLoader, **options):
    """Two epochs equal the plain dataset's bit for bit, their draws are fresh, and the second has only hits."""
    want = seeded_epochs(dataset.dataset, **options | {"multiprocessing_context": None})
    assert_same(seeded_epochs(dataset, loader, **options), want)
    assert dataset.stats().complete and dataset.stats().hits >= len(dataset)
    assert len({repr(dataset[0]) for _ in range(20)}) > 1


@contextlib.contextmanager
def cache_warnings():
    """Collects our warnings into a list that is filled when the block ends."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [each.message for each in caught if issubclass(each.category, CacheWarning)]


class Child:
    """A function running in a forked process, in a process group of its own."""

    def __init__(self, function, *args):
        self._results, sender = multiprocessing.Pipe(duplex=False)
        self.process = multiprocessing.get_context("fork").Process(target=self._main, args=(sender, function, args))
        self.process.start()
        self.pid = self.process.pid
        with contextlib.suppress(OSError):
            os.setpgid(self.pid, self.pid)
        sender.close()

    @staticmethod
    def _main(sender, function, args):
        os.setpgid(0, 0)
        # Python cannot use an inherited fork server, and an earlier test may have started one.
        multiprocessing.forkserver._forkserver._forkserver_pid = None
        try:
            sender.send(("result", function(*args)))
        except pytest.skip.Exception as skip:
            sender.send(("skip", str(skip)))
        except BaseException:
            sender.send(("error", traceback.format_exc()))

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT) if self.process.exitcode is None else None
        self.process.join()

    def result(self, timeout=120):
        try:
            if not self._results.poll(timeout):
                raise TimeoutError
            kind, value = self._results.recv()
        except EOFError:
            self.process.join()
            raise AssertionError(f"the child died with code {self.process.exitcode}") from None
        finally:
            self.kill()
        if kind == "skip":
            pytest.skip(value)
        assert kind == "result", value
        return value


def isolated(function, *args, timeout=120):
    return Child(function, *args).result(timeout)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def python(folder, source, *args, name="script.py", launcher=(), inside=(), check=True, **env):
    """Run a script in a new interpreter. `launcher` has options for that, and `inside` a command around it."""
    script = Path(folder, name)
    script.write_text(textwrap.dedent(source))
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), "PYTHONDONTWRITEBYTECODE": "1", **env}
    command = [*inside, sys.executable, *launcher, str(script), *map(str, args)]
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, timeout=170)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def stand_in_gpu(monkeypatch, pin):
    """Loaders find an accelerator, and pinning a tensor only calls `pin` with it."""
    for owner in (torch.accelerator, torch.cuda):
        monkeypatch.setattr(owner, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", identity)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", identity)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *_: (pin(self), self)[1])


def limit_files(soft, hard=None):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard or soft))


def mount(*arguments):
    """Mount inside a new, private mount namespace. Call this only in a child process."""
    clone_newns = 0x20000
    if ctypes.CDLL(None).unshare(clone_newns) or subprocess.run(["mount", "--make-rprivate", "/"]).returncode:
        pytest.skip("needs the right to make a mount namespace")
    subprocess.run(["mount", *map(str, arguments)], check=True)


def mount_tmpfs(path, size):
    Path(path).mkdir(exist_ok=True)
    mount("-t", "tmpfs", "-o", f"size={size}", "tmpfs", path)


def disk_usage(folder):
    return sum(path.stat().st_blocks * 512 for path in Path(folder).rglob("*") if path.is_file())


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), offset)


def damage_sample(folder, index, side=8):
    """Flip a bit in every stored copy of one image."""
    wanted, found = image(index, side).numpy().tobytes(), False
    for path in Path(folder).rglob("data*"):
        content, start = path.read_bytes(), 0
        while (start := content.find(wanted, start) + 1) > 0:
            flip(path, start + 5)
            found = True
    assert found


class Archive:
    def __init__(self, path):
        self.archive = zipfile.ZipFile(path)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.archive.read("member")


def archives(folder):
    for name in "ab":
        with zipfile.ZipFile(folder / name, "w") as archive:
            archive.writestr("member", name)
    return [folder / name for name in "aab"]


class Stream(IterableDataset):
    """Deals its samples to ranks and workers, in an order that depends on the epoch."""

    def __init__(self, length=20, tally=None):
        self.length, self.tally, self.epoch, self.side = length, tally, 0, 8

    def __iter__(self):
        order = list(range(self.length))
        if self.epoch:
            random.Random(self.epoch).shuffle(order)
        order = order[int(os.environ.get("RANK", 0)) :: int(os.environ.get("WORLD_SIZE", 1))]
        info = get_worker_info()
        for index in order if info is None else order[info.id :: info.num_workers]:
            if self.tally:
                self.tally.add(index)
            yield image(index, self.side, int(os.environ.get("SALT", 0))), index
