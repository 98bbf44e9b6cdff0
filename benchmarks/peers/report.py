"""The results as Markdown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .contestants import ENTRIES
from .results import Results, Row
from .targets import targets
from .workloads import WORKLOADS, Workload

_SCENARIOS = {"plain": "no transform", "augmented": "random crop, flip and float32, 2 re-created workers"}
_LEGEND = (
    "Shuffled warm epochs, each contestant at its best worker count. Rates are samples a second: the median epoch, "
    "then the slowest and fastest. PSS is over the process tree: it counts mapped file pages, but not the page cache "
    "behind `read`, and only a share of the libraries that all contestants load. In every process, "
    "malloc is set to reuse freed batches instead of returning them to the kernel."
)


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    blocks = [f"{results.machine}. {versions}.", _LEGEND]
    if results.scale < 1:
        blocks.append("**These datasets are cut down: the figures show only that the benchmark runs.**")
    for workload in WORKLOADS.values():
        for scenario in _SCENARIOS:
            if results.select(workload.name, scenario):
                blocks += _section(results, workload, scenario)
    blocks += ["### Targets", _targets(results)]
    return "\n\n".join(blocks)


def _section(results: Results, workload: Workload, scenario: str) -> Iterator[str]:
    rows = results.select(workload.name, scenario)
    yield f"### {workload.title}, batch {workload.batch_size}: {_SCENARIOS[scenario]}"
    yield _table(
        ["Contestant", "Workers", "Samples/s", "Min-max", "Epochs", "Samples", "PSS MB", "Disk MB", "Other workers"],
        [_cells(row, rows) for row in results.best(workload.name, scenario).values()],
    )
    for row in rows:
        if row.failure:
            yield f"{ENTRIES[row.contestant].label} failed with {row.workers} workers: {row.failure}"
    if len({row.run for row in rows}) > 1:
        yield "These rows come from different runs, so the machine's noise did not fall on them equally."


def _cells(row: Row, rows: list[Row]) -> list[str]:
    others = [other for other in rows if other.contestant == row.contestant and other.outpaced]
    return [
        ENTRIES[row.contestant].label,
        str(row.workers),
        format_rate(row.rate),
        "-".join(map(format_rate, row.spread)),
        str(len(row.seconds)),
        f"{row.samples:,}",
        *(f"{size / 1e6:,.0f}" if size else "" for size in (row.pss, row.disk)),
        "; ".join(f"{other.workers}: {format_rate(other.rate)}" for other in others),
    ]


def _targets(results: Results) -> str:
    lines = []
    for target in targets():
        cells = ["", "", "not measured"]
        if judged := target.judge(results):
            ratio, rival = judged
            cells = [f"{ratio:.2f}x", ENTRIES[rival.contestant].label, "met" if ratio >= target.ratio else "missed"]
        lines.append([target.measure, target.workload, f"{target.ratio:.2f}x", *cells])
    return _table(["Measure", "Workload", "Target", "Measured", "Against", "Result"], lines)


def format_rate(rate: float) -> str:
    """Three significant digits, which is already more than the noise allows."""
    return f"{float(f'{rate:.3g}'):,.0f}"


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))
