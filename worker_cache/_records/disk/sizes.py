"""Sizes as people write them."""

from __future__ import annotations

import math
import numbers
import re

_SIZE = re.compile(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e\+?\d+)?)\s*(?:([kmgtp])(i)?)?(b|bytes?)?", re.IGNORECASE)
_EXAMPLES = 'Give a number of bytes, or a size such as "20GB", "1.5 GiB" or "500m".'


def parse_size(value: object, what: str) -> int:
    """Bytes. K, M, G, T and P are powers of 1000, and Ki, Mi and so on are powers of 1024, in any letter case."""
    if isinstance(value, str):
        size = _parse_text(value.strip(), what)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    else:
        raise TypeError(f"{what}={value!r} is not a size. {_EXAMPLES}")
    if not math.isfinite(size) or size < 0:
        raise ValueError(f"{what}={value!r} is not a size. {_EXAMPLES}")
    if size < 1000 and size != int(size):
        raise ValueError(f"{what}={value!r} is ambiguous: it is a fraction, with no unit. {_EXAMPLES}")
    return round(size)


def _parse_text(text: str, what: str) -> float:
    if "," in text:
        raise ValueError(
            f"{what}={text!r} is ambiguous: a comma can mark decimals or thousands. Write it with a point, or neither."
        )
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"{what}={text!r} is not a size. {_EXAMPLES}")
    number, prefix, binary, _ = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return float(number.replace("_", "")) * float(1024 if binary else 1000) ** power


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if abs(size) < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
