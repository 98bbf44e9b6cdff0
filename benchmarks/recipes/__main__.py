"""Warm shuffled epochs to normalised float32, with 2 workers or threads for everyone."""

from __future__ import annotations

import argparse
import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision.transforms import v2

from benchmarks.photos import cut_like_imagenet
from benchmarks.recipes import chart, epochs, with_ffcv, with_turboloader
from benchmarks.recipes.epochs import WORKERS
from benchmarks.recipes.workloads import JPEGS, MEAN, STD, WORKLOADS, Workload
from benchmarks.timing import race, report
from worker_cache import CachedDataset, DataLoader

FUSED, FFCV = "worker_cache, fuse=True", "FFCV, raw pixels"


class InRam(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, dataset: Any, workload: Workload) -> None:
        decoded = map(dataset.__getitem__, range(len(dataset)))
        self.samples = [(v2.functional.pil_to_tensor(image), label) for image, label in decoded]
        floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
        self.transform = v2.Compose([*workload.first_steps(v2), *floats])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = self.samples[index]
        return self.transform(image), label


def measure(name: str, jpegs: Path, rounds: int) -> None:
    workload = WORKLOADS[name]
    dataset = workload.with_steps(jpegs)
    bare = workload.dataset(jpegs, None)
    options = epochs.loader_options(workload.batch_size)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        loaders = {
            "No cache": torch.utils.data.DataLoader(dataset, **options),
            "uint8 in RAM, v2": torch.utils.data.DataLoader(InRam(bare, workload), **options),
        }
        for label, more in (
            ("worker_cache", {}),
            ("worker_cache, fuse=True, LMDB", {"fuse": True, "backend": "lmdb"}),
            (FUSED, {"fuse": True}),
        ):
            cached = stack.enter_context(CachedDataset(dataset, scratch / label, **more))
            print(f"{label}: {cached.warm(progress=False).size / 1e6:,.0f} MB")
            loaders[label] = DataLoader(cached, **options)
        if name in with_ffcv.FIRST_STEPS:
            loaders[FFCV] = with_ffcv.loader(name, bare, scratch / "whole", workload.batch_size, WORKERS)
        if name == "imagenet":
            loaders |= with_turboloader.loaders(dataset, scratch, workload.batch_size, WORKERS)
        if name == "validation":
            cropped = workload.dataset(jpegs, v1.Compose(workload.first_steps(v1)))
            loader = with_ffcv.loader("already cropped", cropped, scratch / "cropped", workload.batch_size, WORKERS)
            loaders["FFCV, cropped beforehand"] = loader
        seconds = race(
            {label: functools.partial(epochs.read, each, len(dataset)) for label, each in loaders.items()}, rounds
        )
    title = f"{workload.title}, batch {workload.batch_size}"
    report(title, seconds, len(dataset))
    if FFCV in seconds:
        report("Against FFCV", {label: seconds[label] for label in (FFCV, FUSED)}, len(dataset))
    chart.save(name, seconds, len(dataset))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cut_like_imagenet(folder, JPEGS)
        print(f"JPEGs: {sum(path.stat().st_size for path in Path(folder).rglob('*.jpg')) / 1e6:,.0f} MB")
        for name in arguments.only:
            measure(name, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
