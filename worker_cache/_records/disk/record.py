"""One stored entry: body, layout, label, padding, sources and a footer that ends with the checksum of the rest."""

from __future__ import annotations

import struct
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from worker_cache._codec import compression
from worker_cache._errors import DamageError, UncacheableError
from worker_cache._records.stores.protocol import MAX_RECORD, Key
from worker_cache._system.files import Buffer

#: key, stamp, writer, body size, stored body size, layout size, label size, compression, has sources, checksum
FOOTER = struct.Struct("<16sQQIIIHBBQ")
#: That byte, counted from the end of a record.
_HAS_SOURCES = -9
_SIZE_OF_SOURCES = struct.Struct("<I")
MAX_LABEL = 0xFFFF

_new = tuple.__new__
_ALIGNMENT = 16
_WORTH_COMPRESSING = 0.95
_LZ4_BEST_RATIO = 256


class Record(NamedTuple):
    layout: bytes
    stored: memoryview
    size: int
    method: int
    #: A digest of the sizes and times of the files that are compared on every read, or 0.
    stamp: int
    #: Stands for the run, and the state of the dataset, that decoded the sample.
    writer: int
    #: The index, for a named key.
    label: bytes
    #: The packed list of the files that decoding was seen to read.
    sources: bytes = b""

    def body(self) -> memoryview:
        if not self.method:
            return self.stored
        return compression.decompress(str(compression.METHODS[self.method]), self.stored, self.size)


def pack(
    key: Key,
    layout: bytes,
    chunks: list[Buffer],
    *,
    seed: int | None,
    stamp: int,
    writer: int,
    label: bytes,
    method: str | None,
    sources: bytes = b"",
) -> tuple[bytearray, memoryview]:
    """The record, and a private copy of its uncompressed body. With no seed, it gets no checksum."""
    size = stored = sum(map(len, chunks))
    label = label if len(label) <= MAX_LABEL else b""
    sources += _SIZE_OF_SOURCES.pack(len(sources)) if sources else b""
    if size + len(layout) + len(label) + len(sources) + _ALIGNMENT + FOOTER.size > MAX_RECORD:
        raise UncacheableError("cannot cache a sample of 2 GiB or more. Split it into smaller samples.")
    body, used = None, None
    if method is not None:
        body = bytearray().join(chunks)
        smaller = compression.compress(method, body)
        if len(smaller) < _WORTH_COMPRESSING * size:
            chunks, stored, used = [smaller], len(smaller), method
    padding = bytes(-(stored + len(layout) + len(label) + len(sources) + FOOTER.size) % _ALIGNMENT)
    sizes = (size, stored, len(layout), len(label))
    owner = key.to_bytes(16, "little") if isinstance(key, int) else key
    footer = FOOTER.pack(owner, stamp, writer, *sizes, compression.METHODS.index(used), bool(sources), 0)
    record = bytearray().join([*chunks, layout, label, padding, sources, footer])
    view = memoryview(record)
    if seed is not None:
        view[-8:] = xxh3_64_intdigest(view[:-8], seed).to_bytes(8, "little")
    return record, view[:size] if body is None else memoryview(body)


def parse(raw: memoryview, key: Key, seed: int | None) -> Record:
    """Check a record against its checksum and its key. `seed` ties it to one identity.

    With no seed, the checksum is left out, for a record that has passed it before.
    """
    end = len(raw) - FOOTER.size
    if end < 0:
        raise DamageError("a record is cut short")
    footer = FOOTER.unpack_from(raw, end)
    owner, stamp, writer, size, stored, layout_size, label_size, method, has_sources, checksum = footer
    if seed is not None and xxh3_64_intdigest(raw[:-8], seed) != checksum:
        raise DamageError("a record fails its checksum")
    if owner != (key.to_bytes(16, "little") if type(key) is int else key):
        raise DamageError("the index points to the record of another sample")
    label = stored + layout_size
    if label + label_size > end or (method and _impossible(method, size, stored)):
        raise DamageError("a record's sizes do not add up")
    index = raw[label : label + label_size].tobytes() if label_size else b""
    sources = b""
    if has_sources:
        end -= _SIZE_OF_SOURCES.size
        start = end - _SIZE_OF_SOURCES.unpack_from(raw, end)[0]
        if start < label + label_size:
            raise DamageError("a record's sizes do not add up")
        sources = raw[start:end].tobytes()
    # This skips the named tuple's constructor, which would be a third of the cost of a small record.
    return _new(Record, (raw[stored:label].tobytes(), raw[:stored], size, method, stamp, writer, index, sources))


def sources_in(ending: Buffer) -> bytes | None:
    """Given a record's last bytes, which are not checked. None if that is not enough of them."""
    end = len(ending) - FOOTER.size - _SIZE_OF_SOURCES.size
    if end < 0:
        return None
    if not ending[_HAS_SOURCES]:
        return b""
    (size,) = _SIZE_OF_SOURCES.unpack_from(ending, end)
    return bytes(ending[end - size : end]) if size <= end else None


def _impossible(method: int, size: int, stored: int) -> bool:
    return method >= len(compression.METHODS) or size > MAX_RECORD or (method == 1 and size > stored * _LZ4_BEST_RATIO)
