"""`verify`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from worker_cache._cli.common import Mistake, caches_at, print_json, printable
from worker_cache._errors import CacheError
from worker_cache._records.disk import inspection


def _report(path: Path, repair: bool) -> dict[str, Any]:
    findings, error = inspection.Findings(), None
    try:
        findings = inspection.verify(path, repair=repair)
    except (OSError, CacheError) as failure:
        error = str(failure)
    repaired = repair and bool(findings.damaged)
    return {
        "path": str(path),
        "checked": findings.checked,
        "length": findings.length,
        "damaged": findings.damaged,
        "repaired": repaired,
        "error": error,
    }


def verify(args: argparse.Namespace) -> int:
    reports = [_report(path, args.repair) for path in caches_at(args.dir)]
    if not reports:
        raise Mistake(f"there is no cache in {args.dir}. Give the cache_dir of a CachedDataset.")
    if args.json:
        print_json(reports)
    for report in () if args.json else reports:
        damaged = report["damaged"]
        whole = f" of {report['length']:,}" if report["checked"] < (report["length"] or 0) else ""
        outcome = f"{report['checked']:,}{whole} entries checked, {len(damaged) or 'nothing'} damaged"
        print(printable(f"{Path(report['path']).name}: {report['error'] or outcome}"))
        for line in damaged[:10]:
            print(f"  {printable(line)}")
        if damaged:
            print("  Dropped, to be decoded again." if args.repair else "  Run again with --repair to drop the damage.")
    return int(any(report["error"] or (report["damaged"] and not args.repair) for report in reports))
