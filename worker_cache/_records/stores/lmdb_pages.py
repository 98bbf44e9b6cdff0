"""Checks the structure of an LMDB 0.9 file before the library follows a pointer in it.

LMDB trusts its file, so a flipped bit in a tree page or a short file ends the process with a signal.
py-lmdb's own verifier is for files at rest only, and visits one node at a time.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker_cache._errors import DamageError
from worker_cache._system.files import File

KEY_SIZE = 20
#: A file keeps the page size of the host that made it, and opens on any other.
PAGE_SIZES = (4096, 8192, 16384, 32768)

_META = struct.Struct("<Q2xH4xIIQQ" + "IHH32xQ" * 2 + "QQ")
_HEADER = 16
_BRANCH, _LEAF, _OVERFLOW, _META_PAGE = 1, 2, 4, 8
_INTEGER_KEYS = 0x08
_NO_PAGE = 2**64 - 1
_PAGES_AT_ONCE = 256

#: A page, and the range that its keys must lie in.
_CHILD = np.dtype([("page", "i8"), ("low", f"S{KEY_SIZE + 1}"), ("high", f"S{KEY_SIZE + 1}")])

Numbers = NDArray[np.int64]
Children = NDArray[np.void]


class Meta(NamedTuple):
    transaction: int
    page_size: int
    last_page: int
    free_tree: tuple[int, int]  # root and depth
    main_tree: tuple[int, int]


def _require(condition: Any, what: str) -> None:
    if not np.all(condition):
        raise DamageError(f"the LMDB file has {what}")


def read_meta(file: File) -> Meta:
    """The newer of the two meta pages, after checking that both are safe to open."""
    first = _meta_at(file, 0, 0)
    second = _meta_at(file, 1, first.page_size)
    _require(first.page_size == second.page_size, "two page sizes")
    _require(abs(first.transaction - second.transaction) <= 1, "meta pages that are not consecutive")
    newest = max(first, second)
    _require(not newest.transaction or (newest is second) == newest.transaction % 2, "meta pages out of turn")
    _require((newest.last_page + 1) * newest.page_size <= file.size(), "been cut short")
    return newest


def _meta_at(file: File, number: int, offset: int) -> Meta:
    raw = file.read(offset, _META.size)
    _require(len(raw) == _META.size, "been cut short")
    page, kind, magic, version, address, _, page_size, free_flags, *rest = _META.unpack(raw)
    free_depth, free_root, _, main_flags, main_depth, main_root, last_page, transaction = rest
    _require((page, kind, magic, version, address, main_flags) == (number, _META_PAGE, 0xBEEFC0DE, 1, 0, 0), "no meta")
    _require(free_flags & 0x7F == _INTEGER_KEYS and last_page >= 1, "a damaged meta page")
    _require(page_size in PAGE_SIZES, "a bad page size")
    return Meta(transaction, page_size, last_page, (free_root, free_depth), (main_root, main_depth))


def check_trees(file: File, meta: Meta) -> None:
    """Raise DamageError unless every page is well formed and used once. Hold a transaction on `meta` meanwhile."""
    walk = _Walk(file, meta)
    walk.tree(*meta.main_tree, key_size=KEY_SIZE)
    listed: list[Numbers] = []
    walk.tree(*meta.free_tree, key_size=8, values=listed)
    for pages in listed:
        walk.claim(pages, 1)
    _require(np.cumsum(walk.edges) <= 1, "a page that is used twice")


class _Walk:
    def __init__(self, file: File, meta: Meta) -> None:
        self.file, self.size, self.last = file, meta.page_size, meta.last_page
        #: +1 where a run of used pages starts and -1 after its end, so that the running sum counts each page's uses.
        self.edges = np.zeros(meta.last_page + 2, np.int32)

    def claim(self, first: Numbers, count: Numbers | int) -> None:
        _require((first >= 2) & (first <= self.last) & (first + count <= self.last + 1), "a pointer outside the file")
        np.add.at(self.edges, first, np.int32(1))
        np.add.at(self.edges, first + count, np.int32(-1))

    def tree(self, root: int, depth: int, key_size: int, values: list[Numbers] | None = None) -> None:
        _require((root == _NO_PAGE) == (depth == 0) and depth <= 32, "a damaged root")
        if not depth:
            return
        _require(root <= self.last, "a root outside the file")
        level = np.array([(root, b"", b"\xff" * (KEY_SIZE + 1))], _CHILD)
        for height in range(depth, 0, -1):
            _require(len(level) <= self.last, "a loop")
            self.claim(level["page"], 1)
            level = level[level["page"].argsort()]
            blocks = (level[start : start + _PAGES_AT_ONCE] for start in range(0, len(level), _PAGES_AT_ONCE))
            level = np.concatenate([self.pages(block, height == 1, key_size, values) for block in blocks])

    def pages(self, level: Children, leaves: bool, key_size: int, values: list[Numbers] | None) -> Children:
        """Check some pages of one level, and return their children."""
        numbers = level["page"]
        raw = b"".join([self.file.read(number * self.size, self.size) for number in numbers.tolist()])
        _require(len(raw) == len(numbers) * self.size, "been cut short")
        words = np.frombuffer(raw, "<u2")
        heads = words.reshape(len(numbers), -1)[:, :8].astype(np.int64)
        kind, lower, upper = heads[:, 5], heads[:, 6], heads[:, 7]
        _require(_join(*heads[:, :4].T) == numbers, "a page with the wrong number")
        _require(kind == (_LEAF if leaves else _BRANCH), "a page of the wrong kind")
        counts = (lower - _HEADER) // 2
        _require((counts >= (1 if leaves else 2)) & (lower % 2 == 0) & (lower <= upper), "a damaged page header")
        _require(upper <= self.size, "a damaged page header")

        page = np.repeat(np.arange(len(numbers)), counts)
        firsts = np.cumsum(counts) - counts
        position = np.arange(len(page)) - firsts[page]
        start = words[page * (self.size // 2) + _HEADER // 2 + position].astype(np.int64)
        _require((start % 2 == 0) & (start + 8 <= self.size), "a node outside its page")
        start += page * self.size
        low, high, flags, key_sizes = (words[start // 2 + word].astype(np.int64) for word in range(4))
        _require((key_sizes == key_size) | ((key_sizes == 0) & (position == 0) & (not leaves)), "a damaged key")
        length = _join(low, high)
        payload = np.where(flags == 1, 8, length) if leaves else 0
        end = start + (8 + key_sizes + payload + 1) // 2 * 2
        # The nodes of a page fill it exactly, from `upper` to its end.
        ordered_start, ordered_end = np.sort(start), np.sort(end)
        last = position == counts[page] - 1
        _require(ordered_start[firsts] == np.arange(len(numbers)) * self.size + upper, "a gap in a page")
        _require(ordered_end == np.where(last, (page + 1) * self.size, np.roll(ordered_start, -1)), "overlapping nodes")
        children = np.zeros(len(page), _CHILD)
        if key_size == KEY_SIZE:
            # A key that is out of order would hide its neighbours from every search, even once they are written again.
            keys = np.ndarray(len(raw), f"S{KEY_SIZE}", raw + bytes(KEY_SIZE + 8), 8, (1,))[start]
            children["low"] = keys if leaves else np.where(position == 0, level["low"][page], keys)
            children["high"] = np.where(last, level["high"][page], np.roll(children["low"], -1))
            _require((children["low"] < children["high"]).all(), "keys out of order")
            _require(children["low"][firsts] >= level["low"], "keys out of order")
        if not leaves:
            children["page"] = _join(low, high, flags)
            return children

        _require(flags <= 1, "a node of the wrong kind")
        data = start + 8 + key_size
        big = flags == 1
        overflow = _join(*(words[data[big] // 2 + word].astype(np.int64) for word in range(4)))
        self.claim(overflow, (length[big] + _HEADER - 1) // self.size + 1)
        if values is not None:
            inline = zip(data[~big].tolist(), length[~big].tolist(), strict=True)
            values.extend(_page_list(raw[offset : offset + size]) for offset, size in inline)
            values.extend(map(self.long_page_list, overflow.tolist(), length[big].tolist()))
        return children[:0]

    def long_page_list(self, page: int, length: int) -> Numbers:
        raw = self.file.read(page * self.size, _HEADER + length)
        number, kind, count = struct.unpack_from("<Q2xHI", raw)
        needed = (length + _HEADER - 1) // self.size + 1
        _require((number, kind) == (page, _OVERFLOW) and count >= needed, "a damaged free list")
        self.claim(np.arange(page + needed, min(page + count, self.last + 2)), 1)
        return _page_list(raw[_HEADER:])


def _join(*words: Numbers) -> Numbers:
    """Little-endian numbers from their 16-bit words."""
    return np.bitwise_or.reduce([word << (16 * place) for place, word in enumerate(words)])  # type: ignore[no-any-return]


def _page_list(raw: bytes) -> Numbers:
    numbers = np.frombuffer(raw, "<i8", len(raw) // 8)
    _require(len(numbers) and 0 <= numbers[0] < len(numbers), "a damaged free list")
    pages = numbers[1 : 1 + numbers[0]]
    _require(np.diff(pages) < 0, "a free list out of order")
    return pages
