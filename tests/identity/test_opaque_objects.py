"""An object that we cannot look into is opaque, and never an error."""

import collections
import contextlib
import ctypes
import dbm.dumb
import mmap
import multiprocessing
import queue
import shelve
import sqlite3
import tarfile
import types
import weakref
import zipfile
from unittest import mock

import numpy as np
import pandas
import pytest
import scipy.sparse
import torch
from PIL import Image
from support import cache_warnings
from torchvision.transforms import v2

from worker_cache import CachedDataset, CachedIterableDataset, DataLoader, cached

METHODS = [
    *("__getattribute__", "__getattr__", "__iter__", "__len__", "__eq__", "__hash__", "__bool__", "__repr__"),
    *("__reduce_ex__", "__getitem__", "__contains__", "__dir__", "__array__", "__copy__", "keys", "items", "values"),
]
BASES = [object, dict, list, tuple, set, str, collections.UserDict, collections.deque, types.SimpleNamespace]


def refuse(*_, **__):
    raise RuntimeError("do not touch")


def refusing(base, names):
    value = type("Refusing", (base,), {})()
    for name in names:
        setattr(type(value), name, refuse)
    return value


def closed(handle):
    handle.close()
    return handle


def npz(folder):
    np.savez(folder / "arrays.npz", values=np.arange(3))
    return np.load(folder / "arrays.npz")


def picture(folder):
    Image.new("L", (2, 2)).save(folder / "picture.png")
    return Image.open(folder / "picture.png")


def released_view(_):
    view = memoryview(b"bytes")
    view.release()
    return view


REAL = {
    "npz": npz,
    "closed npz": lambda folder: closed(npz(folder)),
    "closed file": lambda folder: closed((folder / "file").open("w")),
    "closed picture": lambda folder: closed(picture(folder)),
    "closed mapping": lambda _: closed(mmap.mmap(-1, 10)),
    "closed database": lambda _: closed(sqlite3.connect(":memory:")),
    "closed shelf": lambda folder: closed(shelve.Shelf(dbm.dumb.open(f"{folder}/shelf"))),  # noqa: SIM115
    "closed zip": lambda folder: closed(zipfile.ZipFile(folder / "zip", "w")),
    "closed tar": lambda folder: closed(tarfile.TarFile(folder / "tar", "w")),
    "closed pipe": lambda _: closed(multiprocessing.Pipe()[0]),
    "released view": released_view,
    "dead proxy": lambda _: weakref.proxy(set()),
    "null pointer": lambda _: ctypes.POINTER(ctypes.c_int)(),
    "empty cell": lambda _: types.CellType(),
    "queue": lambda _: queue.Queue(),
    "mock": lambda _: mock.Mock(),
    "meta tensor": lambda _: torch.ones(2, device="meta"),
    "lazy parameter": lambda _: torch.nn.UninitializedParameter(),
    "nested tensor": lambda _: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
    "unfinished module": lambda _: object.__new__(torch.nn.Linear),
    "unfinished pipeline": lambda _: object.__new__(v2.Compose),
    "unfinished frame": lambda _: object.__new__(pandas.DataFrame),
    "unfinished matrix": lambda _: object.__new__(scipy.sparse.csr_matrix),
    "unfinished subset": lambda _: object.__new__(torch.utils.data.Subset),
    "unfinished concatenation": lambda _: object.__new__(torch.utils.data.ConcatDataset),
    "masked array": lambda _: np.ma.masked_all(3),
    "strings": lambda _: np.array(["a", "b"], np.dtypes.StringDType()),
    "missing values": lambda _: pandas.array([pandas.NA, 1]),
}


class Holder:
    def __init__(self, held):
        self.held, self.more = held, [{"held": held}]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + (self.held is None) + (self.more is None)


class StreamingHolder(torch.utils.data.IterableDataset):
    def __init__(self, held):
        self.holder = Holder(held)

    def __iter__(self):
        return (self.holder[index] for index in range(4))


def assert_is_cached_beside(held, folder):
    for run in range(2):
        with cache_warnings():
            for dataset in (
                CachedDataset(Holder(held), folder / "cache"),
                CachedDataset(Holder(held), folder / "keyed", key=str),
                CachedIterableDataset(StreamingHolder(held), folder / "cache"),
            ):
                with contextlib.closing(dataset):
                    assert [torch.cat(list(DataLoader(dataset, 2))).tolist() for _ in range(2)] == [[0, 1, 2, 3]] * 2
                    assert dataset.stats().hits >= 4, run
            assert cached(folder / "cache")(lambda index: index + (held is None))(3) == 3


@pytest.mark.parametrize("name", REAL)
def test_objects_of_real_libraries(name, tmp_path):
    assert_is_cached_beside(REAL[name](tmp_path), tmp_path)


@pytest.mark.parametrize("base", BASES)
def test_objects_whose_methods_raise(base, tmp_path):
    # The first of them would hide all the others.
    for number, names in enumerate([METHODS, METHODS[1:], METHODS[2:]]):
        assert_is_cached_beside(refusing(base, names), tmp_path / str(number))
