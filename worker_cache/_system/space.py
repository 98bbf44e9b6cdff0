"""File systems and memory: their kind, and how much is free."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_NETWORK = ("nfs", "lustre", "cifs", "smb", "gpfs", "beegfs", "ceph", "glusterfs", "wekafs", "sshfs", "gcsfuse", "s3fs")
_CGROUPS = Path("/sys/fs/cgroup")


def filesystem_type(path: Path) -> str:
    """The type of the file system that holds `path`, such as "ext4" or "nfs4"."""
    target = path.resolve()
    best, kind = -1, "unknown"
    for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
        _, point, name = line.split(" ")[:3]
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point)
        if len(point) >= best and target.is_relative_to(point):
            best, kind = len(point), name
    return kind


def is_network(filesystem: str) -> bool:
    return filesystem.removeprefix("fuse.").startswith(_NETWORK)


def is_in_memory(filesystem: str) -> bool:
    return filesystem in ("tmpfs", "ramfs")


def disk_space(path: Path) -> tuple[int, int]:
    """Free and total bytes. The total is 0 where the file system has no size, as a tmpfs may."""
    stat = os.statvfs(path)
    return stat.f_bavail * stat.f_frsize, stat.f_blocks * stat.f_frsize


def _table(path: Path) -> dict[str, int]:
    return {row[0].rstrip(":"): int(row[1]) for row in map(str.split, path.read_text().splitlines())}


def memory_space() -> tuple[int, int]:
    """Available and total bytes of memory, within the limits of this process's control groups."""
    info = _table(Path("/proc/meminfo"))
    free, total = info["MemAvailable"] * 1024, info["MemTotal"] * 1024
    for folder, limit_file, usage_file, prefix in _memory_groups():
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit = int((folder / limit_file).read_text())
            stat = _table(folder / "memory.stat")
            reclaimable = stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"]
            used = int((folder / usage_file).read_text()) - reclaimable
            free, total = min(free, limit - used), min(total, limit)
    return free, total


def _memory_groups() -> list[tuple[Path, str, str, str]]:
    groups = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            own = Path(name.lstrip("/"))
            for level in (own, *own.parents):
                if not controllers:
                    groups.append((_CGROUPS / level, "memory.max", "memory.current", ""))
                elif "memory" in controllers.split(","):
                    folder = _CGROUPS / "memory" / level
                    groups.append((folder, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
    return groups
