"""`doctor`."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from worker_cache._cli.common import Mistake, path_from, print_json, print_table
from worker_cache._records import options
from worker_cache._records.disk import budget, temporary
from worker_cache._records.disk import folder as folders
from worker_cache._records.disk.sizes import format_size
from worker_cache._system import limits, space

_SHM = Path("/dev/shm")
_GIGABYTE = 10**9
_TRIAL_SECONDS = 300


class Check(NamedTuple):
    name: str
    ok: bool
    found: str
    advice: str


def _limits() -> Iterator[Check]:
    soft, hard = limits.file_limits()
    yield Check(
        "open files",
        soft >= 4096,
        f"limit {soft}, hard limit {hard}",
        f"worker_cache.DataLoader needs 4 for each worker. For torch's loader, run: ulimit -n {hard}"
        if soft < hard
        else "Use worker_cache.DataLoader, which needs 4 for each worker, or raise it (in Docker: --ulimit).",
    )
    try:
        free, total = space.disk_space(_SHM)
        found, ok = f"{format_size(free)} free of {format_size(total)}", free >= _GIGABYTE or not total
    except OSError as error:
        found, ok = str(error), False
    advice = "worker_cache.DataLoader keeps no batch there. For torch's loader, enlarge it (in Docker: --shm-size=8g)."
    yield Check("/dev/shm", ok, found, advice)
    method = multiprocessing.get_all_start_methods()[0]
    advice = "Keep CUDA out of the dataset." if method == "fork" else "Use persistent_workers=True, and avoid lambdas."
    yield Check("start method", True, method, advice)


def _nearest_folder(root: Path) -> Path:
    return next(path for path in (root, *root.parents) if path.exists())


def _storage(root: Path) -> Iterator[Check]:
    place = _nearest_folder(root)
    kind = space.filesystem_type(place)
    in_memory = space.is_in_memory(kind)
    writable = os.access(place, os.W_OK)
    if space.is_network(kind) or not writable:
        advice = "Use a local disk that you can write to, or open a finished cache here with read_only=True."
    else:
        advice = "A cache here takes memory." if in_memory else "A local disk is the right place."
    found = f"{kind}{'' if writable else ', not writable'}, at {root}"
    yield Check("file system", writable and not space.is_network(kind), found, advice)
    try:
        room = max(budget.room(place, options.reserve(), in_memory=in_memory), 0)
    except ValueError as error:
        raise Mistake(str(error)) from None
    found = f"{format_size(space.disk_space(place)[0])} free, {format_size(room)} of it for caches"
    yield Check("free space", room >= _GIGABYTE, found, "To make room, run: worker-cache prune DIR --older-than 30d")


def _leftovers() -> Iterator[Check]:
    runs = temporary.leftovers(temporary.home())
    size = sum(folders.size_of(cache) for run in runs for cache in folders.caches_in(run))
    found = f"{len(runs)} temporary caches of killed runs, {format_size(size)}"
    yield Check("leftover caches", not runs, found, f"The next temporary cache deletes them from {temporary.home()}.")
    size = count = 0
    for segment in _SHM.glob("torch_*"):
        with contextlib.suppress(OSError, ValueError):
            if not Path("/proc", str(int(segment.name.split("_")[1]))).exists():
                count, size = count + 1, size + segment.stat().st_size
    found = f"{count} segments of ended torch processes, {format_size(size)}"
    yield Check("leftover memory", not count, found, "When no training is running, run: rm /dev/shm/torch_*")


def _trial(root: Path) -> Check:
    """Do the real job, in a new process, so that a crash or a hang is reported like any other failure."""
    place = _nearest_folder(root)
    try:
        with tempfile.TemporaryDirectory(dir=place if os.access(place, os.W_OK) else None) as folder:
            command = [sys.executable, "-m", "worker_cache._cli.trial", folder]
            # The check of free space reports on the reserve, and this cache is too small to matter to it.
            environment = {**os.environ, "WORKER_CACHE_RESERVE": "0"}
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_TRIAL_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    else:
        last_line = done.stderr.strip().rpartition("\n")[2]
        problem = (last_line or f"exit code {done.returncode}") if done.returncode else ""
    found = f"failed: {problem}" if problem else "filled a tiny cache, and read it back through a worker"
    advice = f"For the whole error, run: {sys.executable} -m worker_cache._cli.trial EMPTY_FOLDER"
    return Check("trial run", not problem, found, advice)


def doctor(args: argparse.Namespace) -> int:
    root = path_from(args.dir) if args.dir else temporary.home()
    if any(path.is_file() for path in (root, *root.parents)):
        raise Mistake(f"{args.dir!r} is not a folder. Give a cache_dir.")
    checks = [*_limits(), *_storage(root), *_leftovers()]
    trial = _trial(root)
    if args.json:
        print_json([check._asdict() for check in (*checks, trial)])
    else:
        rows = []
        for check in (*checks, trial):
            verdict = "ok" if check.ok else "FAIL" if check is trial else "warn"
            rows.append((verdict, check.name, check.found))
            if not check.ok or check.name in ("start method", "file system"):
                rows.append(("", "", check.advice))
        print_table(rows)
    return 0 if trial.ok else 1
