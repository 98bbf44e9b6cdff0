"""The share of a fused epoch's CPU time that is spent outside the kernel, and so mostly under the GIL."""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.photos import cut_like_imagenet
from benchmarks.recipes import epochs
from benchmarks.recipes.workloads import JPEGS, WORKLOADS
from worker_cache._batching.fused import programs


def share_outside(epoch: epochs.Epoch) -> float:
    kernels = programs.entry_points()
    inside = []

    def timed(*arguments: Any) -> int:
        start = time.thread_time()
        result = kernels.render(*arguments)
        inside.append(time.thread_time() - start)
        return result

    with mock.patch.object(programs, "entry_points", lambda: kernels._replace(render=timed)):
        start = time.process_time()
        epoch()
        return 1 - sum(inside) / (time.process_time() - start)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cut_like_imagenet(Path(folder, "photos"), JPEGS)
        for name in ("imagenet", "cifar"):
            workload = WORKLOADS[name]
            epoch = epochs.stored(workload.with_steps(Path(folder, "photos")), Path(folder, name), workload.batch_size)
            first, *later = (share_outside(epoch) for _ in range(8))
            print(
                f"{workload.title}: {statistics.median(later):.1%} outside the kernel, {first:.1%} in the first epoch"
            )


if __name__ == "__main__":
    main()
