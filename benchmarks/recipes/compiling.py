"""How long wrapping takes with `fuse=True` for each recipe: with nothing in Numba's cache, and the next time."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.photos import cut_like_imagenet
from benchmarks.recipes.augmented import RECIPES
from benchmarks.recipes.workloads import WORKLOADS
from worker_cache import CachedDataset

DATASETS = {
    **{name: WORKLOADS[name].with_steps for name in ("imagenet", "cifar")},
    **{name: recipe.dataset for name, recipe in RECIPES.items()},
}


def seconds_to_start(name: str, jpegs: Path) -> float:
    """Until the first sample has been read."""
    dataset = DATASETS[name](jpegs)
    start = time.perf_counter()
    with CachedDataset(dataset, fuse=True) as cached:
        cached[0]
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cut_like_imagenet(Path(folder, "photos"), 8)
        for name in DATASETS:
            command = [sys.executable, "-m", __spec__.name, name, Path(folder, "photos")]
            environment = {**os.environ, "NUMBA_CACHE_DIR": str(Path(folder, name))}
            first, later = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
            print(f"{name:<14}{first:5.1f} s the first time, and then {later:.1f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(seconds_to_start(sys.argv[1], Path(sys.argv[2])))
    else:
        main()
