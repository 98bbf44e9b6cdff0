"""Time epochs of the standard ImageNet recipe: with no cache, filling one, and with all or half of the data stored.

Run it from the root of the repository:

    python -m examples.photos [FOLDER]
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch.utils.data import Dataset, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.photos import cut_like_imagenet
from worker_cache import CachedDataset, CacheError, CacheFullWarning, DataLoader

PHOTOS, BATCH_SIZE, WORKERS = 2048, 64, 2
RECIPE = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


def loader_for(kind: type[torch.utils.data.DataLoader], dataset: Dataset) -> torch.utils.data.DataLoader:
    order = torch.Generator().manual_seed(0)
    return kind(dataset, batch_size=BATCH_SIZE, shuffle=True, num_workers=WORKERS, generator=order)


def seconds_for(loader: torch.utils.data.DataLoader) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def drop_bad_files(photos: ImageFolder, cache_dir: Path) -> None:
    """Name the files that do not decode, and take them out of the dataset."""
    paths = [path for path, _ in photos.samples]
    with CachedDataset(photos, cache_dir, source_files=paths.__getitem__) as trial:
        failed = trial.warm(errors="skip", progress=False).failed
        trial.clear()
    for text in failed.values():
        print(f"skipped: {text}")
    photos.samples = [sample for index, sample in enumerate(photos.samples) if index not in failed]


def compare(photos: ImageFolder, scratch: Path) -> None:
    print(f"{len(photos)} images, the ImageNet recipe, batches of {BATCH_SIZE}, {WORKERS} workers\n")
    print(f"{'epoch':<24}{'seconds':>9}{'samples/s':>12}{'speed-up':>10}  route")
    times = []

    def show(name: str, loader: torch.utils.data.DataLoader) -> None:
        times.append(seconds := seconds_for(loader))
        route = loader.stats().route if isinstance(loader, DataLoader) else "torch's loader"
        print(f"{name:<24}{seconds:>9.3f}{len(photos) / seconds:>12,.0f}{times[0] / seconds:>9.1f}x  {route}")

    with contextlib.ExitStack() as stack:
        fused = stack.enter_context(CachedDataset(photos, scratch / "whole", fuse=True))
        loader = loader_for(DataLoader, fused)
        show("no cache", loader_for(torch.utils.data.DataLoader, photos))
        show("filling", loader)
        show("all stored, checking", loader)  # a run checksums each record when it first serves it
        show("all stored", loader)
        stats = fused.stats()

        half = stack.enter_context(CachedDataset(photos, scratch / "half", fuse=True, max_size=stats.size // 2))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CacheFullWarning)
            half.warm(progress=False)
            show("half stored", loader_for(DataLoader, half))

        cached = stack.enter_context(CachedDataset(photos, scratch / "whole"))
        show("all stored, not fused", loader_for(DataLoader, cached))
        print(f"\nwhole cache: {stats}\nhalf cache: {half.stats()}")

        some = range(min(len(photos), 2 * BATCH_SIZE))
        plain = loader_for(torch.utils.data.DataLoader, Subset(photos, some))
        for expected, batch in zip(plain, loader_for(DataLoader, Subset(cached, some)), strict=True):
            if not all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(expected, batch, strict=True)):
                sys.exit("FAILED: warm batches equal uncached ones")
        print("ok: warm batches equal uncached ones")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.photos", description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="your own images, in one sub-folder for each class")
    folder = parser.parse_args().folder
    if folder is not None and not folder.is_dir():
        sys.exit(f"error: {folder} is not a folder" if folder.exists() else f"error: {folder} does not exist")
    with tempfile.TemporaryDirectory() as scratch:
        if folder is None:
            folder = Path(scratch, "photos")
            cut_like_imagenet(folder, PHOTOS)
        try:
            photos = ImageFolder(folder, RECIPE, allow_empty=True)
        except FileNotFoundError:
            photos = None
        if not photos:
            sys.exit(f"error: no images under {folder}. Put them in one sub-folder for each class.")
        try:
            drop_bad_files(photos, Path(scratch, "trial"))
        except CacheError as error:
            sys.exit(f"error: {error}")
        compare(photos, Path(scratch))


if __name__ == "__main__":
    main()
