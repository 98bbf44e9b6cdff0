"""The speed targets, each a ratio of two median rates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .contestants import ENTRIES
from .results import Results, Row
from .workloads import WORKLOADS


@dataclass(frozen=True)
class Target:
    measure: str
    workload: str
    scenario: str
    ours: str
    rivals: Sequence[str]
    ratio: float

    def judge(self, results: Results) -> tuple[float, Row] | None:
        """Our rate over the best rival's, and that rival. None if a side is absent: a missing rival is not beaten."""
        best = results.best(self.workload, self.scenario)
        if any(name not in best for name in (self.ours, *self.rivals)):
            return None
        rival = max((best[name] for name in self.rivals), key=lambda row: row.rate)
        return best[self.ours].rate / rival.rate, rival


def targets() -> Iterator[Target]:
    peers = [entry.name for entry in ENTRIES.values() if entry.role == "peer"]
    own_indexing = [name for name in peers if name != "tensordict-select"]
    augmenting = [name for name in peers if ENTRIES[name].augments]
    for measure, scenario, rivals, large, small in (
        ("No transform, against the best peer", "plain", peers, 1.5, 2.0),
        ("The same, leaving out `index_select`", "plain", own_indexing, 1.5, 2.0),
        ("No transform, share of the NumPy limit", "plain", ["numpy"], 0.85, 0.6),
        ("Augmented, 2 workers, against the best peer", "augmented", augmenting, 2.0, 1.4),
    ):
        yield Target(measure, "large", scenario, "mmap", rivals, large)
        yield Target(measure, "small", scenario, "mmap", rivals, small)
    for scenario, measure in (
        ("plain", "Under torch's loader, against pfio and diskcache"),
        ("augmented", "The same, augmented"),
    ):
        for workload in WORKLOADS.values():
            if scenario == "plain" or workload.augmented:
                yield Target(measure, workload.name, scenario, "mmap-torch", ["pfio", "diskcache"], 1.0)
