"""What several commands need."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from pathlib import Path

from worker_cache._records.disk import folder as folders


class Mistake(Exception):
    """The command line names something that is wrong or missing."""


def path_from(text: str) -> Path:
    try:
        return Path(text).expanduser().resolve()
    except (RuntimeError, OSError) as error:  # an unknown ~user, or a loop of links
        raise Mistake(f"{text!r} cannot be followed: {error}") from None


def caches_at(text: str) -> list[Path]:
    """The caches in a folder, or the one that it is."""
    root = path_from(text)
    if not text or not root.is_dir():
        raise Mistake(f"{text!r} {'is not a folder' if root.exists() else 'does not exist'}. Give a cache_dir.")
    return [root] if folders.is_cache(root) else folders.caches_in(root)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))


def printable(text: str) -> str:
    """Names come from files, and may hold control characters or bytes that are not text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def ago(moment: float) -> str:
    seconds = time.time() - moment
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return "just now"
