"""The arguments that every kind of cache shares, checked once."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worker_cache._codec import compression as compressors
from worker_cache._errors import UnreadableError
from worker_cache._records.disk.manifest import BACKENDS
from worker_cache._records.disk.sizes import parse_size

if TYPE_CHECKING:  # the command reads `reserve` without importing torch
    from worker_cache._records.sample_keys import SampleKeys

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Options:
    #: None for a temporary cache.
    cache_dir: Path | None
    backend: str
    max_size: int | None
    compression: str | None
    fingerprint: str | None
    spot_check: bool
    allow_pickle: bool
    read_only: bool
    #: From $WORKER_CACHE_RESERVE; None for the default.
    reserve: int | None
    freeze_random: bool = False
    fuse: bool = False
    decode_batch: int | None = None
    #: Whether it is read-only because this user may not write to it.
    lacks_write_permission: bool = False
    #: The calls that `only=` names.
    only: tuple[object, ...] = ()
    #: A dataset's `key=`, and the keys that it has given in this run.
    key: Callable[[Any], Any] | None = None
    keys: SampleKeys | None = None

    @classmethod
    def checked(
        cls,
        cache_dir: PathLike | None,
        backend: str,
        max_size: int | float | str | None,
        compression: str | None,
        fingerprint: str | None,
        spot_check: bool,
        allow_pickle: bool,
        read_only: bool,
    ) -> Options:
        require_choice("backend", backend, BACKENDS)
        require_choice("compression", compression, compressors.METHODS)
        if compression is not None:
            try:
                compressors.library(compression)
            except UnreadableError as error:
                raise ImportError(str(error)) from error
        if fingerprint is not None and (not isinstance(fingerprint, str) or not fingerprint):
            raise TypeError(f'fingerprint={fingerprint!r} must be a string that is not empty, such as "train-v1".')
        for name, flag in (("spot_check", spot_check), ("allow_pickle", allow_pickle), ("read_only", read_only)):
            require_choice(name, flag, (True, False))
        if read_only and cache_dir is None:
            raise ValueError("read_only=True needs the cache_dir of a cache that was filled earlier.")
        limit = None if max_size is None else parse_size(max_size, "max_size")
        folder = None if cache_dir is None else _folder(cache_dir)
        return cls(folder, backend, limit, compression, fingerprint, spot_check, allow_pickle, read_only, reserve())


def reserve() -> int | None:
    text = os.environ.get("WORKER_CACHE_RESERVE")
    return parse_size(text, "WORKER_CACHE_RESERVE") if text else None


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Use {' or '.join(map(repr, choices))}.")


def require_callable(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, and is a {type(value).__name__}.")


def _folder(cache_dir: object) -> Path:
    if not isinstance(cache_dir, (str, bytes, os.PathLike)):
        hint = " Pass a transform by name: transform=..." if callable(cache_dir) else ""
        raise TypeError(f"cache_dir must be a path or None, and is a {type(cache_dir).__name__}.{hint}")
    text = os.fsdecode(cache_dir)
    if not text or "://" in text:
        raise ValueError(f"cache_dir={text!r} is not a local folder. Give one, or None for a temporary cache.")
    return Path(text).expanduser().resolve()
