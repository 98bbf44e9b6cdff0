"""What /proc says about this process and its relatives."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state onward; empty if the process is gone."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def own_pid() -> int:
    """This process's number in /proc, which inside some sandboxes is not `os.getpid()`."""
    return int(os.readlink("/proc/self"))


def is_stopped(pid: int) -> bool:
    return _stat(pid)[:1] == [b"T"]


def is_helper() -> bool:
    """Whether this is a loader or pool worker, or a spawned child that is still importing its program.

    Such processes exit without running exit handlers, so they must not own anything that needs cleaning up.
    """
    process = multiprocessing.current_process()
    return process.daemon or getattr(process, "_inheriting", False)


def was_started_with(value: object) -> bool:
    """Whether multiprocessing started this process with `value` itself as an argument of its main function."""
    details = vars(multiprocessing.current_process())
    return any(each is value for each in (*details.get("_args", ()), *details.get("_kwargs", {}).values()))


def _pipes(pid: int) -> dict[int, str]:
    """By descriptor."""
    pipes = {}
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if (target := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith("pipe:"):
                    pipes[int(fd)] = target
    return pipes


def _is_offspring(pid: int, parent: int) -> bool:
    """Whether a process is a fork of its parent, or was started by the parent's `multiprocessing`."""
    try:
        if not os.path.samefile(f"/proc/{pid}/exe", f"/proc/{parent}/exe"):
            return False
    except OSError:
        return False
    # Only a fork has the addresses that the kernel gave its parent at the start.
    if (addresses := _read(pid, "auxv")) and addresses == _read(parent, "auxv") and _has_environment_of(pid, parent):
        return True
    # A spawned child, a fork server and its children each share a pipe with their parent, beside the standard streams.
    own, parents = _pipes(pid), _pipes(parent)
    streams = {pipe for pipes in (own, parents) for fd, pipe in pipes.items() if fd <= 2}
    return bool(set(own.values()) & set(parents.values()) - streams)


def _has_environment_of(pid: int, parent: int) -> bool:
    return _read(pid, "environ") == _read(parent, "environ")


def lineage(*, through_launcher: bool = False) -> Iterator[int]:
    """This process, then its ancestors up to the program that forked or spawned it.

    With `through_launcher`, go on to the process that started the ranks: the nearest that was not given a LOCAL_RANK.
    That is torchrun's agent, and under Lightning the first rank.
    """
    pid = own_pid()
    while stat := _stat(pid):
        yield pid
        is_rank = through_launcher and b"\0LOCAL_RANK=" in b"\0" + _read(pid, "environ")
        if not is_rank and not _is_offspring(pid, int(stat[1])):
            return
        pid = int(stat[1])


def launch_name() -> str:
    """A name that all local processes of one launch agree on, and no other launch has."""
    if "SLURM_STEP_ID" in os.environ and int(os.environ.get("SLURM_NTASKS") or 1) > 1:
        return f"slurm{os.environ.get('SLURM_JOB_ID')}.{os.environ['SLURM_STEP_ID']}"
    *_, root = lineage(through_launcher=True)
    started = _stat(root)[19:20] or [b"0"]
    return f"{root}.{int(started[0])}"


def began_the_launch() -> bool:
    return launch_name().partition(".")[0] == str(own_pid())


def is_rank_without_launcher() -> bool:
    """Whether the environment speaks of several ranks that `launch_name` cannot bring together."""
    sizes = (os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "WORLD_SIZE"))
    size = next((int(text) for text in sizes if text.isdigit()), 1)
    alone = len(list(lineage(through_launcher=True))) == 1 and not launch_name().startswith("slurm")
    # Lightning's first rank is the launcher itself, and sets LOCAL_RANK only once it runs.
    leads = os.environ.get("LOCAL_RANK") == "0" and b"WORLD_SIZE=" not in _read(own_pid(), "environ")
    return size > 1 and alone and not leads


def is_first_on_its_node() -> bool:
    """True too where there is no launcher. One that runs inside another, as torchrun under srun, comes first."""
    names = (
        "LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "MPI_LOCALRANKID",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "SLURM_LOCALID",
    )
    return next((os.environ[name] for name in names if os.environ.get(name)), "0") == "0"


def usable_cpus() -> int:
    """CPUs that this process may use, given its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def processor_time_of_thread(native_id: int) -> int | None:
    """In nanoseconds, or None if the thread has ended."""
    try:
        # This is how Linux numbers a thread's clock. Asking pthreads for it would crash once the thread has ended.
        return time.clock_gettime_ns(~native_id << 3 | 6)
    except OSError:
        return None
