"""`prune` and `clear`."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import time
from pathlib import Path

from worker_cache._cli.common import Mistake, ago, caches_at, print_table
from worker_cache._errors import DamageError
from worker_cache._records.disk import folder as folders
from worker_cache._records.disk import manifest as manifests
from worker_cache._records.disk.sizes import format_size, parse_size

_UNITS = {
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86400),
    **dict.fromkeys(("w", "week"), 7 * 86400),
}


def _parse_age(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]+?)s?", text.strip().lower())
    if match is None or match[2] not in _UNITS:
        why = "is ambiguous: m could be minutes or months" if match and match[2] == "m" else "is not an age"
        raise Mistake(f"--older-than {text!r} {why}. Give a number and a unit, such as 90min, 12h, 30d or 2w.")
    return float(match[1]) * _UNITS[match[2]]


def _not_ours(path: Path) -> str:
    return f"Left {path.name}, which you may not delete."


def _deletable(text: str) -> tuple[list[Path], int]:
    """The caches that we may delete, the least recently used first, and the size of the others."""
    found, others = [], 0
    for path in caches_at(text):
        try:
            with contextlib.suppress(FileNotFoundError, DamageError):
                manifests.read(path)
            if not os.access(path, os.W_OK):
                raise PermissionError
            found.append(path)
        except (manifests.NewerFormatError, OSError) as error:
            print(_not_ours(path) if isinstance(error, PermissionError) else error, file=sys.stderr)
            others += folders.size_of(path)
    return sorted(found, key=folders.last_used), others


def prune(args: argparse.Namespace) -> int:
    if args.older_than is None and args.max_size is None:
        raise Mistake("say what to prune: --older-than 30d, --max-size 200GB, or both.")
    cutoff = 0.0 if args.older_than is None else time.time() - _parse_age(args.older_than)
    try:
        limit = float("inf") if args.max_size is None else parse_size(args.max_size, "--max-size")
    except ValueError as error:
        raise Mistake(str(error)) from None
    caches, total = _deletable(args.dir)
    total += sum(map(folders.size_of, caches))
    doomed = []
    for path in caches:
        if folders.last_used(path) < cutoff or total > limit:
            if folders.in_use(path):
                print(f"Sparing {path.name}, which is in use, or on a file system that cannot tell.")
            else:
                doomed.append(path)
                total -= folders.size_of(path)
    if total > limit:
        print(f"What must stay takes {format_size(total)}, which is more than --max-size.")
    return _delete(doomed, args, spare_in_use=True)


def clear(args: argparse.Namespace) -> int:
    caches, others = _deletable(args.dir)
    return _delete(caches, args, spare_in_use=False) or int(others > 0)


def _delete(caches: list[Path], args: argparse.Namespace, *, spare_in_use: bool) -> int:
    if not caches:
        print("Nothing to delete.")
        return 0
    sizes = {path: folders.size_of(path) for path in caches}
    print(f"To delete, from {caches[0].parent}:")
    uses = ("in use" if folders.in_use(path) else f"last used {ago(folders.last_used(path))}" for path in caches)
    print_table([(f"  {path.name}", format_size(sizes[path]), use) for path, use in zip(caches, uses, strict=True)])
    if args.dry_run:
        print(f"That would free {format_size(sum(sizes.values()))}. Nothing was deleted.")
        return 0
    if not args.yes and not _confirmed(f"Delete {format_size(sum(sizes.values()))}? [y/N] "):
        print("Nothing was deleted. Pass --yes to delete without being asked.", file=sys.stderr)
        return 1
    freed = 0
    for path in caches:
        if spare_in_use and folders.in_use(path):  # a run may have started while we asked
            print(f"Sparing {path.name}, which is in use, or on a file system that cannot tell.")
            continue
        try:
            folders.remove(path)
        except PermissionError:
            print(_not_ours(path), file=sys.stderr)
            continue
        freed += sizes[path]
        if path.exists() and not folders.is_cache(path):
            print(f"Left {path}, which holds files that worker_cache did not write.")
    print(f"Deleted {format_size(freed)}.")
    return 0


def _confirmed(question: str) -> bool:
    try:
        return input(question).strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False
