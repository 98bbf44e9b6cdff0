"""Compare worker_cache with other dataset caches: Markdown on standard output, every epoch in a JSON file."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from .contestants import ENTRIES
from .race import race
from .report import markdown
from .results import Results
from .workloads import WORKLOADS


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="tiny datasets and one round, to see that everything runs")
    add("--only", nargs="+", choices=ENTRIES, metavar="NAME", help=f"contestants to run: {', '.join(ENTRIES)}")
    add("--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help=f"workloads to run: {', '.join(WORKLOADS)}")
    add("--workers", nargs="+", type=int, default=[0, 2], metavar="N", help="worker counts to try (default: 0 2)")
    add("--rounds", type=int, help="timed rounds, each at least one epoch per contestant (default: 5)")
    add("--scale", type=float, help="multiply the number of samples (default: 1)")
    add("--out", type=Path, help="default: build/peers.json; with --only or --workloads its other rows are kept")
    add("--report", action="store_true", help="print the tables from --out without running anything")
    args = parser.parse_args()
    if args.rounds is None:
        args.rounds = 1 if args.quick else 5
    if args.scale is None:
        args.scale = 1 / 32 if args.quick else 1.0
    if args.rounds < 1 or args.scale <= 0 or min(args.workers) < 0:
        parser.error("--rounds and --scale must be positive, and --workers not negative")
    args.out = args.out or Path("build", "peers-quick.json" if args.quick else "peers.json")
    if args.report and not args.out.exists():
        parser.error(f"{args.out} does not exist")
    return args


def _run(args: argparse.Namespace) -> Results:
    results = Results.empty(args.scale)
    if (args.only or args.workloads) and args.out.exists():
        earlier = Results.load(args.out)
        if (earlier.machine, earlier.versions, earlier.scale) != (results.machine, results.versions, results.scale):
            sys.exit(f"{args.out} was measured with another machine, versions or scale. Choose another --out.")
        results = earlier
    entries = [entry for entry in ENTRIES.values() if entry.name in (args.only or ENTRIES)]
    for name in args.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory(prefix="peers-") as folder:
            results.update(race(WORKLOADS[name].scaled(args.scale), entries, args.workers, args.rounds, Path(folder)))
        results.save(args.out)
    return results


def main() -> int:
    args = _parse()
    results = Results.load(args.out) if args.report else _run(args)
    print(markdown(results))
    return int(any(row.failure for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
