"""A user's program that fills or reads caches of every kind, through the public names of release 0.1.0.

It runs in an otherwise empty folder, and prints what each cache cost as JSON. Its arguments name the programs of later
releases, which it runs too.
"""

import collections
import importlib
import inspect
import json
import os
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets, transforms

import worker_cache
from worker_cache import CachedDataset, CachedIterableDataset, DataLoader, cached, prefetch

LENGTH = 40
Pair = collections.namedtuple("Pair", "pixels name")


def slow(index):
    with open("decodes", "a") as log:
        log.write(".")
    return torch.full((3, 5), index + int(os.environ.get("SALT", 0)))


@cached("caches/helper")
def helper(index):
    return slow(index)


def double(value):
    return 2 * value


class Plain(torch.utils.data.Dataset):
    def __init__(self):
        self.scale, self.labels, self.transform = 1, np.arange(LENGTH), None

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        pixels = slow(index) * self.scale + self.labels[index]
        return Pair(pixels if self.transform is None else self.transform(pixels), f"name {index}")


class Pickled(Plain):
    def __getitem__(self, index):
        return collections.deque([slow(index), torch.eye(2).to_sparse()])


class CallsHelper(Plain):
    def __getitem__(self, index):
        return helper(index) + slow(index)


class CountsUnderOurNames(Plain):
    """Whether a counter is part of an identity depended on the names that our own methods mention."""

    def __init__(self):
        self.state, self.hits, self.count, self.records, self.through = 1, 2, 3, [4], 5
        self.inner = CachedDataset(Plain(), "caches/inner")

    def __getitem__(self, index):
        if index < 0:
            self.state += 1
            self.hits += 1
            self.count += 1
            self.through += 1
            self.records.append(index)
        return helper(index), self.inner[index].pixels


class HasMethod(Plain):
    @cached("caches/method")
    def load(self, index, offset=1):
        return slow(index) * self.scale + offset

    def __getitem__(self, index):
        return self.load(index)


class Subclass(CachedDataset):
    def __getitem__(self, index):
        return super().__getitem__(index).pixels


class Holds(Plain):
    def __init__(self, *held):
        self.held = held

    def __getitem__(self, index):
        return slow(index), len(self.held)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return iter(prefetch(map(slow, range(info.id, LENGTH, info.num_workers))))


def image_folder():
    for index in range(LENGTH):
        path = Path("photos", str(index % 2), f"{index}.png")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (9, 7), (index, 0, 0)).save(path)
    return datasets.ImageFolder("photos", transforms.Compose([transforms.Resize((4, 4)), transforms.ToTensor()]))


def augmented(folder, **options):
    dataset = image_folder()
    flip = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor()])
    return CachedDataset(datasets.ImageFolder(dataset.root, flip), folder, **options)


def frozen(folder, option, **options):
    """Release 0.1.0 always froze the draws. Later ones open such a cache with this option."""
    can_split = "freeze_random" in inspect.signature(CachedDataset).parameters
    option = option if Path(folder).exists() else "freeze_random"
    return augmented(folder, **options, **({option: True} if can_split else {}))


def with_an_idle_generator(folder):
    dataset = Plain()
    dataset.sampler_generator = np.random.default_rng(0)
    return CachedDataset(dataset, folder)


def changed(folder, **attributes):
    dataset = CachedDataset(Plain(), folder)
    for name, value in attributes.items():
        setattr(dataset.dataset, name, value)
    return dataset


def second_variant(folder):
    CachedDataset(Plain(), folder)[0]
    os.environ["SALT"] = "1"
    dataset = CachedDataset(Plain(), folder)
    dataset[0]  # before any worker starts, because 0.1.0 could leave a batch unstored while it moved
    return dataset


def ours():
    inner = CachedDataset(Plain(), "caches/inner")
    stream = CachedIterableDataset(Stream(), "caches/inner")
    public = [getattr(worker_cache, name) for name in ("cached", "prefetch", "fd_budget", "DataLoader", "CacheStats")]
    loader = DataLoader(inner)
    held = inner.__getitem__, inner.stats, inner.__len__, stream, loader, loader.collate_fn, prefetch([1])
    return *public, *held, worker_cache.NodeLocalSampler(inner), worker_cache.CacheError, worker_cache


def pickled_wrapper(folder):
    """As in a checkpoint that holds the dataset."""
    path = Path("wrapper.pickle")
    if path.exists():
        return pickle.loads(path.read_bytes()).dataset
    dataset = CachedDataset(Plain(), folder, transform=tuple)
    dataset.note = "a change after wrapping, which the pickle records"
    loader = DataLoader(dataset)
    iter(loader)
    path.write_bytes(pickle.dumps(loader))
    return CachedDataset(dataset.dataset, folder, transform=tuple)


KINDS = {
    "automatic": lambda folder: CachedDataset(Plain(), folder),
    "lmdb": lambda folder: CachedDataset(Plain(), folder, backend="lmdb"),
    "lz4": lambda folder: CachedDataset(Plain(), folder, compression="lz4"),
    "fingerprint": lambda folder: CachedDataset(Plain(), folder, fingerprint="v1"),
    "source files": lambda folder: CachedDataset(Plain(), folder, source_files=lambda index: sys.executable),
    "pickle": lambda folder: CachedDataset(Pickled(), folder, allow_pickle=True),
    "named keys": lambda folder: CachedDataset(Subset(Plain(), range(-LENGTH, 0)), folder),
    "concatenation": lambda folder: CachedDataset(ConcatDataset([Plain(), Plain()]), folder),
    "image folder": lambda folder: CachedDataset(image_folder(), folder),
    "frozen draws": lambda folder: frozen(folder, "freeze_random"),
    "frozen under a fingerprint": lambda folder: frozen(folder, "freeze_random", fingerprint="v1"),
    "frozen and read only": lambda folder: frozen(folder, "read_only"),
    "idle generator": with_an_idle_generator,
    "cached helper": lambda folder: CachedDataset(CallsHelper(), folder),
    "cached method": lambda folder: CachedDataset(HasMethod(), folder),
    "counters": lambda folder: CachedDataset(CountsUnderOurNames(), folder),
    "wrapped twice": lambda folder: CachedDataset(CachedDataset(Plain(), "caches/inner"), folder),
    "subclass": lambda folder: CachedDataset(Subclass(Plain(), "caches/inner"), folder),
    "holds a subclass": lambda folder: CachedDataset(Holds(Subclass(Plain(), "caches/inner")), folder),
    "holds our objects": lambda folder: CachedDataset(Holds(*ours()), folder),
    "stream": lambda folder: CachedIterableDataset(Stream(), folder),
    "lmdb stream": lambda folder: CachedIterableDataset(Stream(), folder, backend="lmdb"),
    "setting changed at once": lambda folder: changed(folder, scale=3),
    "table changed at once": lambda folder: changed(folder, labels=np.ones(LENGTH, int)),
    "pipeline changed at once": lambda folder: changed(folder, transform=transforms.Compose([double]), scale=1.5),
    "pickled wrapper": pickled_wrapper,
    "second variant": second_variant,
}


def measure(read):
    Path("decodes").write_text("")
    samples = read()
    return {"samples": repr(samples), "decodes": len(Path("decodes").read_text())}


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    report = {
        "function": measure(lambda: list(map(helper, range(LENGTH)))) | {"misses": helper.stats().misses},
        "method": measure(lambda: list(map(HasMethod().load, range(LENGTH)))),
    }
    report["method"]["misses"] = HasMethod.load.stats().misses
    for name, wrap in KINDS.items():
        dataset = wrap(f"caches/{name}")
        loader = DataLoader(dataset, 8, num_workers=2, collate_fn=list, multiprocessing_context="fork")
        report[name] = measure(lambda loader=loader: list(loader)) | {"misses": dataset.stats().misses}
    results = {}
    for program in map(importlib.import_module, sys.argv[1:]):
        report |= program.caches(measure)
        results |= program.results()
    json.dump({"package": worker_cache.__file__, "caches": report, "results": results}, sys.stdout)


if __name__ == "__main__":
    main()
