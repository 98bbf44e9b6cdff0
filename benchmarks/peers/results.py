"""The measurements and their JSON file."""

from __future__ import annotations

import json
import os
import platform
import statistics
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

import psutil

_PACKAGES = ("torch", "numpy", "lmdb", "pfio", "monai", "datasets", "tensordict", "diskcache", "litdata")


@dataclass
class Row:
    """One contestant at one worker count."""

    workload: str
    scenario: str
    contestant: str
    workers: int
    samples: int
    run: str  # When the workload started. Rows of one run were timed in the same rounds.
    seconds: list[float] = field(default_factory=list)
    pss: int | None = None
    disk: int | None = None
    outpaced: bool = False  # Another worker count of this contestant was faster.
    failure: str | None = None

    @property
    def rate(self) -> float:
        """Samples a second in the median epoch."""
        return self.samples / statistics.median(self.seconds)

    @property
    def spread(self) -> tuple[float, float]:
        return self.samples / max(self.seconds), self.samples / min(self.seconds)


@dataclass
class Results:
    machine: str
    versions: dict[str, str]
    scale: float
    rows: list[Row]

    @classmethod
    def empty(cls, scale: float) -> Results:
        memory = psutil.virtual_memory().total / 2**30
        machine = f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}"
        installed = {package.name.lower(): package.version for package in metadata.distributions()}
        versions = {name: installed[name] for name in _PACKAGES if name in installed}
        return cls(machine, {"Python": platform.python_version(), **versions}, scale, [])

    @classmethod
    def load(cls, path: Path) -> Results:
        saved = json.loads(path.read_text())
        return cls(**{**saved, "rows": [Row(**row) for row in saved["rows"]]})

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def update(self, rows: list[Row]) -> None:
        """Add `rows`, in place of earlier ones for the same workload and contestant."""
        fresh = {(row.workload, row.contestant) for row in rows}
        self.rows = [row for row in self.rows if (row.workload, row.contestant) not in fresh] + rows

    def select(self, workload: str, scenario: str) -> list[Row]:
        return [row for row in self.rows if (row.workload, row.scenario) == (workload, scenario)]

    def best(self, workload: str, scenario: str) -> dict[str, Row]:
        """Each contestant at its best worker count, fastest first."""
        rows = [row for row in self.select(workload, scenario) if not (row.failure or row.outpaced)]
        return {row.contestant: row for row in sorted(rows, key=lambda row: -row.rate)}


def _processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
