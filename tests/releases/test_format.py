"""Caches that earlier releases wrote must open whole.

Never rewrite a folder under stored/. For a new format version, add one:
PYTHONPATH=tests python tests/releases/test_format.py tests/releases/stored/vN
"""

import collections
import dataclasses
import enum
import itertools
import os
import pathlib
import shutil
import sys
import tempfile

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_same

from worker_cache import CachedDataset, CachedIterableDataset, DataLoader, cached

STORED = pathlib.Path(__file__).parent / "stored"
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    side: float


class Colour(enum.Enum):
    RED = 1


def sample(index):
    assert not os.environ.get("MUST_HIT"), f"{index!r} was decoded"
    picture = Image.frombytes("P", (2, 1), b"\0\1")
    picture.putpalette(b"abcdef")
    return {
        0: (torch.arange(24, dtype=torch.bfloat16).view(2, 3, 4).permute(2, 0, 1), 7, True, 0.5, 1j, None, "é\udcff"),
        1: [np.asfortranarray(np.arange(6).reshape(2, 3)), np.float32(2), np.ones(2, "u1,>f8"), 2**70, list(range(40))],
        2: {
            "path": pathlib.Path("a/b"),
            (1, 2): b"b",
            "more": collections.OrderedDict(a={1}, b=frozenset(), c=bytearray(1)),
        },
        3: (Pair(Box(1.5), Colour.RED), picture, range(3), slice(1, 2), torch.Size([1]), torch.int8),
        4: torch.zeros(4000),
        5: torch.ones(4000),
        "name": "named",
        (1, "a", b"b", -(2**70)): "tuple",
    }[index]


class Samples:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return sample(index)

    def __iter__(self):
        return map(sample, range(2))


class Pickled:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return collections.deque([sample(4)])


def load(path, scale=1.0, *, extra=None):
    return sample(0)


class Reader:
    def __init__(self):
        self.root = pathlib.Path("/data")

    def read(self, index):
        return sample(index), str(self.root)


SCALE = {"a": (1, 2.5), "b": {"x", "y"}}


class Automatic:
    """Uses no installed package, so that its identity depends on the version of Python alone."""

    def __init__(self):
        self.files, self.box = [(pathlib.Path("a.jpg"), 1)], Pair(1, b"2")

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return [len(name) * SCALE["a"][index] for name in SCALE]


def use(folder, backend):
    """Read everything, which also fills an empty folder."""
    options = {"backend": backend, "fingerprint": "v1", "spot_check": False}
    got = []
    for method, indices in ((None, [0, 1, 2, 3, "name", (1, "a", b"b", -(2**70))]), ("lz4", [4]), ("zstd", [5])):
        got += CachedDataset(Samples(), folder / "dataset", compression=method, **options).__getitems__(indices)
    got += CachedDataset(Pickled(), folder / "pickle", allow_pickle=True, **options)[0]
    got += DataLoader(CachedIterableDataset(Samples(), folder / "stream", **options), None, collate_fn=lambda x: x)
    function = cached(folder / "function", **options)(load)
    got.append(function(pathlib.Path("a"), extra={"k": [np.arange(2), torch.ones(1), Box(1), Colour.RED, {1}]}))
    got.append(cached(folder / "method", **options)(Reader.read)(Reader(), 0))
    return got


class Files:
    """Its entries list their files. Those are gone by the time that a test reads them, which is no change."""

    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return pathlib.Path(self.names[index]).read_text()


def read_by_key(folder, names, backend, fingerprint):
    """Format 2 added keys and sources."""
    options = {"backend": backend, "fingerprint": fingerprint, "key": lambda index: (names[index], 1)}
    dataset = CachedDataset(Files(names), folder / f"{backend}-{fingerprint}", spot_check=False, **options)
    return [dataset[index] for index in range(len(names))]


@pytest.mark.filterwarnings("ignore:.*in the same order in every epoch")
@pytest.mark.parametrize("version", sorted(path.name for path in STORED.glob("v*")))
def test_a_stored_cache_opens_whole(version, backend, tmp_path, monkeypatch):
    indices = (0, 1, 2, 3, "name", (1, "a", b"b", -(2**70)), 4, 5, 4, 0, 1, 0)
    want = [*map(sample, indices), (sample(0), "/data")]
    monkeypatch.setenv("MUST_HIT", "1")
    assert_same(use(shutil.copytree(STORED / version / backend, tmp_path / "copy"), backend), want)


@pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="bytecode, and so the identity, depends on the Python version"
)
@pytest.mark.parametrize("version", sorted(path.name for path in STORED.glob("v*")))
def test_the_automatic_identity_is_computed_as_it_was(version):
    dataset = CachedDataset(Automatic(), STORED / version / "automatic", read_only=True)
    assert dataset[0] == [1, 1] and dataset.stats().hits == 1


@pytest.mark.parametrize("version", sorted(path.parent.name for path in STORED.glob("v*/keyed")))
def test_stored_keys_and_sources_are_read_as_they_were(version, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(STORED / version / "keyed", tmp_path / "copy")
    assert read_by_key(folder, ["b", "a"], backend, "v1") == ["text of b", "text of a"]
    if sys.version_info[:2] == (3, 11):
        assert read_by_key(folder, ["b"], backend, None) == ["text of b"]


if __name__ == "__main__":
    target = pathlib.Path(sys.argv[1]).absolute()
    target.mkdir(parents=True)
    for name in ("mmap", "lmdb"):
        use(target / name, name)
    CachedDataset(Automatic(), target / "automatic")[0]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in "ab":
            pathlib.Path(name).write_text(f"text of {name}")
        for name, fingerprint in itertools.product(("mmap", "lmdb"), ("v1", None)):
            read_by_key(target / "keyed", ["a", "b"], name, fingerprint)
    for lock in list(target.rglob("lock*")):
        lock.unlink()
