"""`ls` and `info`."""

from __future__ import annotations

import argparse
import datetime
from typing import Any

from worker_cache._cli.common import ago, caches_at, print_json, print_table, printable
from worker_cache._records.disk.inspection import Summary, summarize
from worker_cache._records.disk.manifest import FILES, KEYED
from worker_cache._records.disk.sizes import format_size


def _facts(found: Summary) -> dict[str, Any]:
    manifest = found.manifest
    return {
        "path": str(found.path),
        "dataset": manifest and manifest.name,
        "kind": manifest and manifest.kind,
        "backend": manifest and manifest.backend,
        "entries": found.entries,
        "length": manifest and manifest.length,
        "size": found.size,
        "complete": found.complete,
        "last_used": datetime.datetime.fromtimestamp(found.last_used, datetime.timezone.utc).isoformat("T", "seconds"),
        "in_use": found.in_use,
        "problem": found.problem,
    }


def _entries(found: Summary) -> str:
    length = found.manifest and found.manifest.length
    return f"{found.entries:,}" + (f" of {length:,}" if length else "")


def _state(found: Summary) -> str:
    if found.problem:
        return "unreadable"
    if found.complete:
        return "complete"
    has_no_end = found.manifest and (found.manifest.kind in ("function", FILES) or KEYED in found.manifest.parts)
    return "-" if has_no_end else "partial"


def _last_use(found: Summary) -> str:
    return "in use" if found.in_use else ago(found.last_used)


def ls(args: argparse.Namespace) -> int:
    summaries = [summarize(path) for path in caches_at(args.dir)]
    if args.json:
        print_json([_facts(found) for found in summaries])
    elif not summaries:
        print(f"No caches in {printable(args.dir)}.")
    else:
        rows = [("CACHE", "DATASET", "ENTRIES", "SIZE", "STATE", "LAST USE")]
        for found in summaries:
            name = found.manifest.name if found.manifest else "?"
            rows.append(
                (found.path.name, name, _entries(found), format_size(found.size), _state(found), _last_use(found))
            )
        print_table(rows)
        for found in summaries:
            if found.problem:
                print(printable(f"{found.path.name}: {found.problem}"))
    return 0


def _details(found: Summary, summaries: list[Summary]) -> dict[str, Any]:
    raw, stored = found.raw_and_stored
    own = found.manifest
    others = {each.path.name: each.manifest for each in summaries if each is not found}
    return {
        **_facts(found),
        "layouts": [text for text, _ in found.layouts.most_common()],
        "compression": ", ".join(sorted(found.methods)) or None,
        "compression_ratio": round(raw / stored, 2) if stored else None,
        "steps": (own and own.steps) or None,
        "identity": own and own.parts,
        "differs_from": {
            name: own.differences(other) for name, other in others.items() if own and other and other.name == own.name
        },
    }


def info(args: argparse.Namespace) -> int:
    summaries = [summarize(path, sample=True) for path in caches_at(args.dir)]
    reports = [_details(found, summaries) for found in summaries]
    if args.json:
        print_json(reports)
        return 0
    if not summaries:
        print(f"No caches in {printable(args.dir)}.")
    for found, report in zip(summaries, reports, strict=True):
        layouts = report["layouts"]
        more = f", and {len(layouts) - 1} other layouts in a sample of the entries" if layouts[1:] else ""
        rows = [
            ("dataset", found.manifest and f"{report['dataset']} ({report['kind']}, {report['backend']})"),
            ("entries", f"{_entries(found)}, {_state(found)}".removesuffix(", -")),
            ("size", format_size(found.size)),
            ("compression", report["compression"] and f"{report['compression']}, ratio {report['compression_ratio']}"),
            ("last use", _last_use(found)),
            ("sample", layouts and layouts[0] + more),
            ("steps", report["steps"]),
            ("problem", found.problem),
            *(("differs", f"from {name}: {'; '.join(parts[:6])}") for name, parts in report["differs_from"].items()),
        ]
        print(printable(str(found.path)))
        print_table([(f"  {label}", text) for label, text in rows if text])
    return 0
