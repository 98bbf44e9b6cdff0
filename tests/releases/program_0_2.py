"""What release 0.2.0 added: split, fused, frozen and batched caches, their pickles, and a loader's saved state."""

import gc
import hashlib
import itertools
import pickle
import random
from pathlib import Path

import albumentations as A
import datasets
import monai
import numpy as np
import scipy.special
import timm.data
import torch
from monai import transforms as M
from PIL import Image
from torch.utils.data import ConcatDataset, DistributedSampler, Subset, WeightedRandomSampler
from torchvision import transforms as v1
from torchvision.transforms import v2

import worker_cache
from worker_cache import CachedDataset, CachedIterableDataset, DataLoader, cached, prefetch

LENGTH = 40


def decoded(index):
    with open("decodes", "a") as log:
        log.write(".")
    return (np.arange(12 * 14 * 3) ** 2 * (index + 1) % 251).astype(np.uint8).reshape(12, 14, 3)


class Photos(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform, self.offset = transform, 0

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return self.transform(Image.fromarray(decoded(index))), index + self.offset


class Boxes(Photos):
    def __getitem__(self, index):
        result = self.transform(image=decoded(index), bboxes=[[1, 1, 5, 5]], labels=[index])
        return result["image"], result["bboxes"]


class Subclass(CachedDataset):
    """A user's subclass has our attributes in its identity."""


class Holds(Photos):
    def __getitem__(self, index):
        return decoded(index), len(self.transform)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((decoded(index), index) for index in range(LENGTH))


def batched(dataset):
    """The same dataset with a `__getitems__`, unless it has one."""

    class Batched(type(dataset)):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    if not hasattr(dataset, "__getitems__"):
        dataset.__class__ = Batched
    return dataset


def training():
    steps = v1.Resize(11), v1.RandomResizedCrop(8), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(0.5, 0.2)
    return Photos(v1.Compose(steps))


def modern():
    floats = v2.ToDtype(torch.float32, scale=True)
    return Photos(v2.Compose([v2.ToImage(), v2.RandomCrop(8, padding=1), v2.RandomVerticalFlip(), floats]))


def boxes(*steps):
    formats = A.BboxParams("pascal_voc", label_fields=["labels"])
    return Boxes(A.Compose([A.Resize(8, 8), *steps, A.Normalize()], bbox_params=formats, seed=0))


def load_scan(row):
    return {"image": monai.data.MetaTensor(decoded(row["index"]).transpose(2, 0, 1).astype("float32"))}


def scans(*steps):
    pipeline = M.Compose([load_scan, M.Resized("image", (8, 8)), *steps]).set_random_state(0)
    return monai.data.Dataset([{"index": index} for index in range(LENGTH)], pipeline)


def table():
    crop = v2.Compose([v2.Resize(9), v2.RandomCrop(8), v2.PILToTensor()])

    def prepare(rows):
        return {"pixels": [crop(Image.fromarray(decoded(index))) for index in rows["index"]]}

    return datasets.Dataset.from_dict({"index": range(LENGTH)}).with_transform(prepare)


class Augmenter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = v2.Compose([v2.Resize(9), v2.RandomCrop(4)])


def with_a_module():
    """The release did not look for pipelines in a module, such as this one, which is for the training loop."""
    dataset = training()
    dataset.on_the_gpu = Augmenter()
    return dataset


LIBRARIES = {
    "torchvision v1": training,
    "torchvision v2": modern,
    "with a module": with_a_module,
    "validation": lambda: Photos(v1.Compose([v1.Resize(10), v1.CenterCrop(8), v1.ToTensor()])),
    # Only a recipe that the release fused whole keeps its draws, and it did not know timm's jitter.
    "timm": lambda: Photos(timm.data.create_transform(8, is_training=True, color_jitter=None)),
    "albumentations": lambda: boxes(A.HorizontalFlip()),
    "steady albumentations": boxes,
    "monai": lambda: scans(M.RandFlipd("image", 0.5)),
    "steady monai": scans,
    "hugging face": table,
}
WAYS = {"split": {}, "fused": {"fuse": True}, "frozen": {"freeze_random": True}, "batched": {"decode_batch": 4}}


def pickled(name, make):
    """The first run pickles a new object. Every run loads that, after the object itself is gone."""
    path = Path(f"{name}.pickle")
    if not path.exists():
        path.write_bytes(pickle.dumps(make()))
        gc.collect()
    return pickle.loads(path.read_bytes())


def changed(folder):
    dataset = CachedDataset(training(), folder)
    dataset.offset = 1
    return dataset


def noted(folder):
    dataset = CachedDataset(training(), folder, fuse=True)
    dataset.dataset.note = "a change that decoding does not read"
    return dataset


def loader_with_a_history(folder):
    loader = DataLoader(CachedDataset(modern(), folder, backend="lmdb"), 4, shuffle=True, collate_fn=list)
    iter(loader)
    return loader


class Views:
    def __init__(self, *steps):
        self.steps = v1.Compose([*steps, v1.RandomCrop(8), v1.ToTensor()])

    def __call__(self, image):
        return [self.steps(image) for _ in range(3)]


class Seeded(Photos):
    def __getitem__(self, index):
        torch.manual_seed(index)
        return super().__getitem__(index)


def with_an_unknown_step(*later):
    return Photos(v1.Compose([v1.ToTensor(), scipy.special.softmax, torch.from_numpy, *later]))


OTHERS = {
    "views": lambda folder: CachedDataset(Photos(Views()), folder),
    "resized views": lambda folder: CachedDataset(Photos(Views(v1.Resize(11))), folder),
    "seeded from the index": lambda folder: CachedDataset(Seeded(training().transform), folder),
    "an unknown step": lambda folder: CachedDataset(with_an_unknown_step(), folder),
    "an unknown step before the cut": lambda folder: CachedDataset(with_an_unknown_step(v1.RandomCrop(8)), folder),
    "split under a fingerprint": lambda folder: CachedDataset(training(), folder, fingerprint="v1"),
    "split in lmdb": lambda folder: CachedDataset(training(), folder, backend="lmdb", compression="zstd"),
    "split concatenation": lambda folder: CachedDataset(ConcatDataset([training(), training()]), folder),
    "split and changed at once": changed,
    "holds a split subclass": lambda folder: CachedDataset(Holds(Subclass(training(), "caches/inner")), folder),
    "pickled split": lambda folder: pickled("split", lambda: CachedDataset(training(), folder)),
    "pickled fused": lambda folder: pickled("fused", lambda: noted(folder)),
    "pickled frozen": lambda folder: pickled("frozen", lambda: CachedDataset(modern(), folder, freeze_random=True)),
    "pickled loader": lambda folder: pickled("loader", lambda: loader_with_a_history(folder)).dataset,
    "pickled stream": lambda folder: pickled("stream", lambda: CachedIterableDataset(Stream(), folder)),
}


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def plain(value):
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return str(value.dtype), np.asarray(value).tolist()
    if isinstance(value, dict):
        return plain(list(value.items()))
    return list(map(plain, value)) if isinstance(value, (list, tuple)) else value


def digest(batches):
    return hashlib.sha256(repr(list(map(plain, batches))).encode()).hexdigest()


def caches(measure):
    def cost(dataset):
        seed_all(0)
        loader = DataLoader(dataset, 8, collate_fn=list)
        return measure(lambda: digest(loader)) | {"misses": dataset.stats().misses}

    report = {}
    for (library, make), (way, options) in itertools.product(LIBRARIES.items(), WAYS.items()):
        seed_all(0)
        source = batched(make()) if way == "batched" else make()
        report[f"{way} {library}"] = cost(CachedDataset(source, f"caches/{way} {library}", **options))
    return report | {name: cost(wrap(f"caches/{name}")) for name, wrap in OTHERS.items()}


def fused():
    return CachedDataset(training(), "caches/fused torchvision v1", fuse=True)


def forked(**options):
    return {"num_workers": 2, "multiprocessing_context": "fork", **options}


LOADERS = {
    "no workers": lambda: DataLoader(fused(), 4, shuffle=True),
    "threads": lambda: DataLoader(fused(), 4, shuffle=True, **forked()),
    "persistent workers": lambda: DataLoader(
        fused(), 4, shuffle=True, **forked(collate_fn=list, persistent_workers=True)
    ),
    "own generator": lambda: DataLoader(fused(), 4, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "weighted": lambda: DataLoader(fused(), 4, sampler=WeightedRandomSampler([1] * LENGTH, LENGTH), **forked()),
    "distributed": lambda: DataLoader(fused(), 2, sampler=DistributedSampler(range(LENGTH), 2, 1)),
    "shards": lambda: DataLoader(ConcatDataset([fused(), Subset(fused(), [3, 1])]), 4, shuffle=True, **forked()),
    "stream": lambda: DataLoader(CachedIterableDataset(Stream(), "caches/pickled stream", shuffle=True), 4),
}


def saved_state(make, received):
    seed_all(1)
    loader = make()
    list(loader)
    list(itertools.islice(loader, received))
    return loader.state_dict()


def resumed(name, received):
    """The rest of the epoch, and the next one."""
    state = pickled(f"{name} after {received}", lambda: saved_state(LOADERS[name], received))
    seed_all(2)
    loader = LOADERS[name]()
    loader.load_state_dict(state)
    return digest([*loader, *loader])


def small_objects():
    dataset = fused()
    loader = DataLoader(dataset, 8, collate_fn=list)
    list(loader)
    values = dataset.stats(), dataset.estimate(0), loader.stats(), worker_cache.fd_budget(loader)
    working = worker_cache.NodeLocalSampler(range(6)), prefetch([1, 2]), cached("caches/function")(abs)
    return values, list(map(str, values)), working


def fused_draws():
    """One recipe for each way in which the release drew."""
    cubic, floats = v1.InterpolationMode.BICUBIC, [v1.ToTensor(), v1.Normalize(0.4, 0.3)]
    recipes = [
        [v1.RandomCrop(12, padding=3), v1.RandomHorizontalFlip(), v1.RandomVerticalFlip(0.3), *floats],
        [*floats, v2.RandomCrop((30, 9), [1, 2, 3, 4], pad_if_needed=True, fill=-1)],
        [v1.RandomCrop(8, padding=2, padding_mode="reflect"), v1.RandomResizedCrop(6, interpolation=cubic), *floats],
        [timm.data.RandomResizedCropAndInterpolation(9, interpolation="random"), v1.CenterCrop(12), *floats],
    ]
    seed_all(3)
    datasets = [CachedDataset(Photos(v1.Compose(steps)), fuse=True) for steps in recipes]
    return [digest(list(DataLoader(dataset, 8, shuffle=True))) for dataset in datasets]


def results():
    """What every later release must give too."""
    values, texts, (sampler, ahead, function) = pickled("small objects", small_objects)
    assert list(map(str, values)) == texts
    states = {f"{name} after {received}": resumed(name, received) for name in LOADERS for received in (3, 11)}
    return {**states, "draws": fused_draws(), "small objects": [texts, list(sampler), list(ahead), function(-3)]}
