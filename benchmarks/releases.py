"""Today's code beside earlier releases, from the git history. Each has a process, and they take turns."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset

from benchmarks.photos import cut_like_imagenet
from benchmarks.recipes import epochs
from benchmarks.recipes.workloads import JPEGS, WORKLOADS
from benchmarks.shards import SHARDS, Shard
from benchmarks.timing import Noise, consume, race, report
from worker_cache import CachedDataset, DataLoader

ROOT = Path(__file__).parents[1]
#: The commit of each release, and the folder that has its package.
RELEASES = {"0.2.0": ("cf24198", "."), "0.1.0": ("031767b", "src")}
SMALL, CLIPS = 40_000, 1024


class Clips:
    def __len__(self) -> int:
        return CLIPS

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full((8000 + index * 7919 % 40_000,), float(index)), index


def padded(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    waves, labels = zip(*samples, strict=True)
    return pad_sequence(list(waves), batch_first=True), torch.tensor(labels)


def flipped(sample: tuple[torch.Tensor, int]) -> tuple[torch.Tensor, int]:
    return sample[0].flip(2).float(), sample[1]


def filled(dataset: Any, **options: Any) -> Any:
    cached = CachedDataset(dataset, **options)
    cached.warm(0, progress=False)
    return cached


def loaded(dataset: Any, batch_size: int = 256, workers: int = 2, **options: Any) -> Callable[[], object]:
    return functools.partial(consume, DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, **options))


def single_reads(length: int, side: int) -> Callable[[], object]:
    dataset, order = filled(Noise(length, side)), random.sample(range(length), length)
    return lambda: sum(dataset[index][1] for index in order)


def shards(side: int, backend: str) -> Callable[[], object]:
    members = [filled(Shard(SMALL // SHARDS, side, number), backend=backend) for number in range(SHARDS)]
    return loaded(ConcatDataset(members))


def recipe(name: str, share: float = 1, **options: Any) -> Callable[[], object]:
    folder, workload = Path(tempfile.mkdtemp(dir=".")), WORKLOADS[name]
    return epochs.stored(workload.with_steps(Path("photos")), folder, workload.batch_size, share, **options)


#: The samples in an epoch, what prepares that epoch, and the first release that can run it.
CASES: dict[str, tuple[int, Callable[[], Callable[[], object]], str]] = {
    "single reads, 32 px": (5000, lambda: single_reads(5000, 32), "0.1.0"),
    "single reads, 224 px": (2000, lambda: single_reads(2000, 224), "0.1.0"),
    "gather, 32 px": (SMALL, lambda: loaded(filled(Noise(SMALL, 32))), "0.1.0"),
    "gather, 32 px, no workers": (SMALL, lambda: loaded(filled(Noise(SMALL, 32)), workers=0), "0.1.0"),
    "gather, 224 px": (4000, lambda: loaded(filled(Noise(4000, 224)), 64), "0.1.0"),
    "gather, 16 px, LMDB": (SMALL, lambda: loaded(filled(Noise(SMALL, 16), backend="lmdb")), "0.1.0"),
    "transform, 32 px": (SMALL, lambda: loaded(filled(Noise(SMALL, 32), transform=flipped)), "0.1.0"),
    "padded audio": (CLIPS, lambda: loaded(filled(Clips()), 32, 0, collate_fn=padded), "0.1.0"),
    "shards, 32 px": (SMALL, lambda: shards(32, "mmap"), "0.2.0"),
    "shards, 16 px, LMDB": (SMALL, lambda: shards(16, "lmdb"), "0.2.0"),
    "CIFAR recipe": (50_000, lambda: recipe("cifar"), "0.2.0"),
    "ImageNet recipe": (JPEGS, lambda: recipe("imagenet"), "0.2.0"),
    "ImageNet recipe, 90% stored": (JPEGS, lambda: recipe("imagenet", 0.9), "0.2.0"),
    "ImageNet recipe, collate_fn": (JPEGS, lambda: recipe("imagenet", collate_fn=epochs.stack), "0.2.0"),
}


def serve(case: str) -> None:
    """Run an epoch for each line that comes in, and answer with a line."""
    torch.set_num_threads(1)
    epoch = CASES[case][1]()
    time.sleep(0.1)  # a file that has just been written is checked on every read
    for _ in sys.stdin:
        epoch()
        print(flush=True)


@contextlib.contextmanager
def server(case: str, package: Path, folder: Path) -> Iterator[Callable[[], None]]:
    env = {**os.environ, "PYTHONPATH": f"{package}{os.pathsep}{ROOT}"}
    command = [sys.executable, "-m", "benchmarks.releases", "--serve", case]
    with subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def epoch() -> None:
            process.stdin.write(b"\n")
            process.stdin.flush()
            if not process.stdout.readline():
                raise SystemExit(f"{case} failed with {package}")

        yield epoch


def unpacked(commit: str, inner: str, folder: Path) -> Path:
    (folder / commit).mkdir()
    archive = subprocess.check_output(["git", "archive", commit, f"{inner}/worker_cache"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder / commit, check=True)
    return folder / commit / inner


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.releases", description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.serve)
    cases = {name: case for name, case in CASES.items() if arguments.only in name}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cut_like_imagenet(folder / "photos", JPEGS if any("ImageNet" in case for case in cases) else 0)
        packages = {release: unpacked(*place, folder) for release, place in RELEASES.items()} | {"today": ROOT}
        for case, (samples, _, first_release) in cases.items():
            with contextlib.ExitStack() as stack:
                able = {release: package for release, package in packages.items() if release >= first_release}
                servers = {release: stack.enter_context(server(case, able[release], folder)) for release in able}
                report(case, race(servers, arguments.rounds), samples)


if __name__ == "__main__":
    main()
