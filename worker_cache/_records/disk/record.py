"""One stored entry: body, layout, label, padding and a footer that ends with the checksum of all the rest."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from worker_cache._codec import compression
from worker_cache._errors import DamageError, UncacheableError
from worker_cache._records.stores.protocol import MAX_RECORD, Block, Key
from worker_cache._system.files import Buffer

#: key, stamp, writer, body size, stored body size, layout size, label size, compression, checksum
FOOTER = struct.Struct("<16sQQIIIHBxQ")
MAX_LABEL = 0xFFFF

_FOOTER_FIELDS = np.dtype(
    [
        *((name, "<u8") for name in ("key", "key_high", "stamp", "writer")),
        *((name, "<u4") for name in ("size", "stored", "layout_size")),
        *(("label_size", "<u2"), ("method", "<u2"), ("checksum", "<u8")),
    ]
)
_STAMP_OFFSET = 16
_new = tuple.__new__
_ALIGNMENT = 16
_WORTH_COMPRESSING = 0.95
_LZ4_BEST_RATIO = 256


class Record(NamedTuple):
    layout: bytes
    stored: memoryview
    size: int
    method: int
    #: A digest of the source files' sizes and times, or 0.
    stamp: int
    #: Stands for the run, and the state of the dataset, that decoded the sample.
    writer: int
    #: The index, for a named key.
    label: bytes

    def body(self) -> memoryview:
        if not self.method:
            return self.stored
        return compression.decompress(str(compression.METHODS[self.method]), self.stored, self.size)


def pack(
    key: Key,
    layout: bytes,
    chunks: list[Buffer],
    *,
    seed: int,
    stamp: int,
    writer: int,
    label: bytes,
    method: str | None,
) -> tuple[bytearray, memoryview]:
    """The record, and a private copy of its uncompressed body."""
    size = stored = sum(map(len, chunks))
    label = label if len(label) <= MAX_LABEL else b""
    if size + len(layout) + len(label) + _ALIGNMENT + FOOTER.size > MAX_RECORD:
        raise UncacheableError("cannot cache a sample of 2 GiB or more. Split it into smaller samples.")
    body, used = None, None
    if method is not None:
        body = bytearray().join(chunks)
        smaller = compression.compress(method, body)
        if len(smaller) < _WORTH_COMPRESSING * size:
            chunks, stored, used = [smaller], len(smaller), method
    padding = bytes(-(stored + len(layout) + len(label) + FOOTER.size) % _ALIGNMENT)
    sizes = (size, stored, len(layout), len(label))
    owner = key.to_bytes(16, "little") if isinstance(key, int) else key
    footer = FOOTER.pack(owner, stamp, writer, *sizes, compression.METHODS.index(used), 0)
    record = bytearray().join([*chunks, layout, label, padding, footer])
    view = memoryview(record)
    view[-8:] = xxh3_64_intdigest(view[:-8], seed).to_bytes(8, "little")
    return record, view[:size] if body is None else memoryview(body)


def parse(raw: memoryview, key: Key, seed: int | None) -> Record:
    """Check a record against its checksum and its key. `seed` ties it to one identity.

    With no seed, the checksum is left out, for a record that has passed it before.
    """
    end = len(raw) - FOOTER.size
    if end < 0:
        raise DamageError("a record is cut short")
    owner, stamp, writer, size, stored, layout_size, label_size, method, checksum = FOOTER.unpack_from(raw, end)
    if seed is not None and xxh3_64_intdigest(raw[:-8], seed) != checksum:
        raise DamageError("a record fails its checksum")
    if owner != (key.to_bytes(16, "little") if type(key) is int else key):
        raise DamageError("the index points to the record of another sample")
    label = stored + layout_size
    if label + label_size > end or (method and _impossible(method, size, stored)):
        raise DamageError("a record's sizes do not add up")
    index = raw[label : label + label_size].tobytes() if label_size else b""
    # This skips the named tuple's constructor, which would be a third of the cost of a small record.
    return _new(Record, (raw[stored:label].tobytes(), raw[:stored], size, method, stamp, writer, index))


def records_in(block: Block, keys: NDArray[np.int64]) -> list[Record]:
    """The records where they lie, once they have been checked."""
    view, places = block.data.data, zip(block.starts.tolist(), block.lengths.tolist(), keys.tolist(), strict=True)
    return [parse(view[start : start + length], key, None) for start, length, key in places]


def stamps_in(block: Block) -> list[int]:
    """The stamp of each record, once they have been checked."""
    places = block.starts + block.lengths - FOOTER.size + _STAMP_OFFSET
    stamps: list[int] = _pieces(block.data, places, 8).view("<u8").tolist()
    return stamps


def parse_alike(block: Block, keys: NDArray[np.int64], seed: int) -> Record | None:
    """`parse` for many records at once. Returns the first, or None unless all have its layout and no compression."""
    data, starts, lengths = block
    if ((starts < 0) | (lengths < FOOTER.size) | (lengths > len(data)) | (starts > len(data) - lengths)).any():
        raise DamageError("a record is cut short")
    view, ends = data.data, starts + lengths
    first = parse(view[starts[0] : ends[0]], int(keys[0]), seed)
    sums = [xxh3_64_intdigest(view[a:b], seed) for a, b in zip(starts.tolist(), (ends - 8).tolist(), strict=True)]
    footers = _pieces(data, ends - FOOTER.size, FOOTER.size).view(_FOOTER_FIELDS)
    if footers["checksum"].tolist() != sums or footers["key"].tobytes() != keys.tobytes() or footers["key_high"].any():
        raise DamageError("a record fails its checksum, or is that of another sample")
    stored, size = footers["stored"].astype(np.int64), len(first.layout)
    unlike = footers["method"] | (footers["layout_size"] != size) | (footers["size"] != stored)
    if not size or unlike.any() or (stored + size + FOOTER.size > lengths).any():
        return None
    return first if _pieces(data, starts + stored, size).tobytes() == first.layout * len(keys) else None


def _pieces(data: NDArray[np.uint8], starts: NDArray[np.int64], size: int) -> NDArray[np.void]:
    return np.ndarray(len(data) - size + 1, f"V{size}", data, 0, (1,))[starts]


def _impossible(method: int, size: int, stored: int) -> bool:
    return method >= len(compression.METHODS) or size > MAX_RECORD or (method == 1 and size > stored * _LZ4_BEST_RATIO)
