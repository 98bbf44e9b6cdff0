"""What `warm(errors="skip")` does with samples that fail."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable, Sequence
from typing import Any

from worker_cache._batching.view import CacheView
from worker_cache._errors import CacheError
from worker_cache._records.keys import as_argument

#: With this many failures and no sample stored, as many again are tried from all over the dataset.
FAILURES_BEFORE_PROBING = 16
FALLBACK = "the dataset answered a failed read with None or with another sample"


def describe(view: CacheView, index: Any, error: Exception) -> str:
    """The error's text, with the sample's files if they are known."""
    text = f"{type(error).__name__}: {error}"
    with contextlib.suppress(Exception):
        found = view.source.files(view.keyed([index])[1][0]) if view.source.files is not None else []
        paths = [found] if isinstance(found, (str, bytes, os.PathLike)) else found
        if unnamed := [name for name in map(os.fsdecode, paths) if name not in text]:
            return f"{text} (in {', '.join(unnamed)})"
    return text


def name_of(index: Any) -> Hashable:
    """What a sample is listed under: its index, or the text of one that a dict cannot hold, such as a slice."""
    argument: Hashable = as_argument(index)
    with contextlib.suppress(TypeError):
        hash(argument)
        return argument
    return repr(argument)


def spread(indices: Sequence[Any]) -> list[Any]:
    """A few from all over, because bad files often lie together."""
    places = ((len(indices) - 1) * part // (FAILURES_BEFORE_PROBING - 1) for part in range(FAILURES_BEFORE_PROBING))
    return [indices[place] for place in dict.fromkeys(places)]


def giving_up(failed: dict[Any, str]) -> CacheError:
    index, text = next(iter(failed.items()))
    return CacheError(
        f"warm() gave up, because all {len(failed):,} samples that it tried have failed. That is the dataset's fault, "
        f'and not that of single files. Sample {index!r}: {text}. For the traceback, leave out errors="skip".'
    )
