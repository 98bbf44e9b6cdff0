"""What one cached object shares with its workers during one run: counters, flags and warnings.

It lives in anonymous memory, so it needs no disk, works beside a read-only cache and cannot be left behind.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import secrets
import sys
import warnings
import weakref

from xxhash import xxh3_64_intdigest

from worker_cache import _errors
from worker_cache._system import memfiles
from worker_cache._system.files import File
from worker_cache._system.forks import ForkAware, registry_lock
from worker_cache._system.locks import Locks

#: Held while samples are decoded to be compared.
CHECK_LOCK = 1
_TABLE_LOCK = 2

# The memory is an array of 64-bit words. Warnings on their way to the owner follow it in the file.
_VERSION, _POSTED = 0, 1
_COUNTERS, _PROCESSES = 8, 512
_TABLE, _SLOTS = _COUNTERS + 2 * _PROCESSES, 2048
_SIZE = 8 * (_TABLE + 2 * _SLOTS)

_runs: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()
_relaying_pid = 0


def name_digest(name: object) -> int:
    """A positive number that fits in a word."""
    return xxh3_64_intdigest(ascii(name).encode()) >> 1 | 1


class Run(ForkAware):
    def __init__(self, file: File, address: memfiles.Address, *, owner: bool) -> None:
        super().__init__()
        self.address = address
        self.locks = Locks(file)
        self._owner = os.getpid() if owner else 0
        # If the file could not be sized, only forked workers share this. Spawned ones start runs of their own.
        memory = mmap.mmap(-1, _SIZE) if owner and file.size() < _SIZE else file.map_for_writing(_SIZE)
        self._words = memoryview(memory).cast("q")
        self._counter = 0
        self._delivered = 0
        _runs[address.name] = self

    @classmethod
    def start(cls, label: str = "run") -> Run:
        file, address = memfiles.create(f"{label}-{secrets.token_hex(8)}")
        with contextlib.suppress(OSError):
            file.allocate(_SIZE)
        return cls(file, address, owner=True)

    @classmethod
    def join(cls, address: memfiles.Address | None) -> Run | None:
        """The run at `address`, or None if it is over."""
        with registry_lock, contextlib.suppress(OSError, ValueError):
            if address is not None:
                return _runs.get(address.name) or cls(address.open(), address, owner=False)
        return None

    def after_fork(self) -> None:
        self._counter = 0

    def count(self, hits: int, misses: int) -> None:
        with self.mutex:
            if not self._counter:
                # Each live process adds to a pair of its own. One that exits passes its pair, and its sums, on.
                pairs = range(_COUNTERS, _TABLE, 2)
                self._counter = next((pair for pair in pairs if self.locks.try_acquire(pair)), _COUNTERS)
            self._words[self._counter] += hits
            self._words[self._counter + 1] += misses

    def counts(self) -> tuple[int, int]:
        return sum(self._words[_COUNTERS:_TABLE:2]), sum(self._words[_COUNTERS + 1 : _TABLE : 2])

    @property
    def version(self) -> int:
        """Goes up when every process has to look up again which folder it uses."""
        return self._words[_VERSION]

    def advance(self) -> None:
        self._words[_VERSION] += 1

    def _slot(self, name: object) -> tuple[int, int]:
        """The word that holds or would hold the name's digest, which is 0 if the table is full, and the digest."""
        digest = name_digest(name)
        for step in range(64):
            word = _TABLE + 2 * ((digest // 2 + step) % _SLOTS)
            if self._words[word] in (0, digest):
                return word, digest
        return 0, digest

    def get(self, name: object) -> int:
        """A shared number, 0 until it is set. Names are compared by their `repr`."""
        word, digest = self._slot(name)
        return self._words[word + 1] if word and self._words[word] == digest else 0

    def set(self, name: object, value: int) -> None:
        with self.locks.holding(_TABLE_LOCK):
            self._store(name, value)

    def add(self, name: object, amount: int = 1) -> int:
        """Add to a shared number, and return the sum."""
        with self.locks.holding(_TABLE_LOCK):
            total = self.get(name) + amount
            self._store(name, total)
            return total

    def _store(self, name: object, value: int) -> None:
        word, digest = self._slot(name)
        if word:
            self._words[word + 1] = value
            self._words[word] = digest

    def warn(self, topic: str, category: type[Warning], message: str) -> None:
        """Warn about each topic once in the run, whichever process meets it first."""
        if self.get(("warned", topic)) or self.add(("warned", topic)) > 1:
            return
        if _relaying_pid == os.getpid() != self._owner:
            line = json.dumps([category.__name__, message]).encode() + b"\n"
            with contextlib.suppress(OSError), self.locks.holding(_TABLE_LOCK):
                self.locks.file.write(_SIZE + self._words[_POSTED], line)
                self._words[_POSTED] += len(line)
                return
        _warn(message, category)

    def deliver(self) -> None:
        """Give the warnings that workers have passed on."""
        if self._words[_POSTED] == self._delivered or _relaying_pid == os.getpid():
            return
        with self.locks.holding(_TABLE_LOCK):
            start, self._delivered = self.get("delivered"), self._words[_POSTED]
            self._store("delivered", self._delivered)
        for line in self.locks.file.read(_SIZE + start, self._delivered - start).splitlines():
            category, message = json.loads(line)
            _warn(message, getattr(_errors, category))


def _warn(message: str, category: type[Warning]) -> None:
    """Warn at the nearest line of the user's own code."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("worker_cache", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def relay_warnings() -> None:
    """Call this in a worker whose parent calls `deliver_warnings`, so that the user's filters and notebook see them."""
    global _relaying_pid
    _relaying_pid = os.getpid()


def deliver_warnings() -> None:
    for reference in _runs.valuerefs():
        if (run := reference()) is not None:
            run.deliver()
