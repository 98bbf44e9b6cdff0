"""Optional compression of record bodies."""

from __future__ import annotations

import importlib
from typing import Any

from worker_cache._errors import DamageError, UnreadableError
from worker_cache._system.files import Buffer

#: The position is stored in each record.
METHODS = (None, "lz4", "zstd")

_MODULES = {"lz4": "lz4.block", "zstd": "zstandard"}


def library(name: str) -> Any:
    try:
        return importlib.import_module(_MODULES[name])
    except ImportError as error:
        package = _MODULES[name].split(".")[0]
        raise UnreadableError(f"{name} compression needs a package. Run: pip install {package}") from error


def compress(name: str, data: Buffer) -> bytes:
    if name == "lz4":
        return bytes(library(name).compress(data, store_size=False))
    return bytes(library(name).ZstdCompressor(level=3, write_content_size=False).compress(data))


def decompress(name: str, data: memoryview, size: int) -> memoryview:
    """Exactly `size` writable bytes."""
    module = library(name)
    try:
        if name == "lz4":
            body = module.decompress(data, uncompressed_size=size, return_bytearray=True)
        else:
            body = bytearray(size)
            del body[module.ZstdDecompressor().stream_reader(data).readinto(body) :]
    except Exception as error:
        raise DamageError(f"a record does not decompress: {error}") from error
    if len(body) != size:
        raise DamageError("a record decompresses to the wrong size")
    return memoryview(body)
