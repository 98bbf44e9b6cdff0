"""What a library's file has to say about its readers, and what it is given to answer their calls with."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgpack
import numpy as np

from worker_cache._records import keys
from worker_cache._records.disk.record import Record
from worker_cache._records.sources import Sources
from worker_cache._reflection import hooks, origins
from worker_cache._reflection.hooks import Call
from worker_cache._source.calls.encoded import Declined, Encoded
from worker_cache._source.calls.sample_read import SampleRead, Work, WorkSource
from worker_cache._system import files
from worker_cache._system.finalizers import WeakSet
from worker_cache._system.lazy import lazy
from worker_cache._validity.change.watch import Watch
from worker_cache._validity.files import listening

#: Gives the result of a call, or raises Declined.
Serve = Callable[["Decoding"], Any]


class Library(NamedTuple):
    #: The module that has to be imported for its readers to exist.
    module: str
    #: By their path from that module, the functions and methods that decode.
    readers: Mapping[str, Serve]
    #: Those that encode, as a JPEG augmentation does.
    encoders: tuple[str, ...] = ()
    #: A module of the library that imports that one only as it opens its first file, which would then be missed.
    needed_by: str = ""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


class ReaderSource(WorkSource):
    may_draw = False

    def __init__(self, package: str, sources: Sources) -> None:
        self.name, self.watch, self._sources = package, Watch(()), sources
        self.files = lambda work: ()

    def is_current(self, argument: Work, stored: Record) -> bool:
        """The stamp is that of the entry's own source, so a new one may still be of the same content."""
        return stored.stamp == argument.stamp or self._sources.are_copies(stored.sources, argument.stamp)

    @lazy
    def version(self) -> str | None:
        return origins.loaded_version(self.name)


class Decoding:
    """One call of a reader."""

    def __init__(self, read: SampleRead, call: Call, source: ReaderSource) -> None:
        self._read, self.call, self._source = read, call, source

    @property
    def opened(self) -> WeakSet[Any]:
        return self._read.opened

    def with_keywords(self, kwargs: dict[str, Any]) -> Decoding:
        return Decoding(self._read, Call(self.call.function, self.call.args, kwargs), self._source)

    def arguments(self, /, **defaults: Any) -> tuple[Any, ...]:
        """The values of these parameters, which are the reader's first. A call that has others is declined."""
        args, kwargs = self.call.args, self.call.kwargs
        named = list(defaults)[len(args) :]
        if len(args) > len(defaults) or not kwargs.keys() <= set(named):
            raise Declined
        return (*args, *(kwargs.get(name, defaults[name]) for name in named))

    def cached(
        self,
        encoded: Encoded,
        settings: tuple[Any, ...],
        decode: Callable[[], Any],
        *,
        is_unbounded: bool = False,
        size: int = 0,
        share: float = 1.0,
        pack: Callable[[Any], Any] | None = None,
    ) -> Any:
        """What `decode` gives, which may depend on nothing but `encoded` and `settings`. The rest is as in `Work`."""
        if self._is_made_by_the_dataset(encoded):
            raise Declined
        try:
            parts = self._source.name, self._source.version, encoded.name, settings
            key = keys.named_key(msgpack.packb(parts, default=_plain_number, unicode_errors="surrogatepass"))
        except (TypeError, OverflowError):
            raise Declined from None

        def run() -> Any:
            if not encoded.is_in_memory:
                listening.tell(encoded.name)  # the library may have opened it before this call
            return hooks.unanswered(decode)

        work = Work(key, run, encoded.stamp, is_unbounded or encoded.is_in_memory, size, share, pack)
        return self._read.answer(self._source, work, self._read.figures.site(self._caller()))

    def whole(
        self, encoded: Encoded, settings: tuple[Any, ...], decode: Callable[[], Any], *, size: int, share: float
    ) -> Any:
        """The same for an entry to cut a window from. A file that cannot be decoded whole may still have the window."""

        def decode_or_decline() -> Any:
            try:
                return decode()
            except Exception:
                raise Declined from None

        return self.cached(encoded, settings, decode_or_decline, size=size, share=share)

    def _is_made_by_the_dataset(self, encoded: Encoded) -> bool:
        """Or else so new that the next write to it could leave its times as they are."""
        if encoded.is_in_memory:
            return self._read.has_encoded
        tick = files.tick_ns(encoded.changed_ns)
        return self._read.started_ns - tick < encoded.changed_ns < time.time_ns() + tick

    def _caller(self) -> str:
        """The nearest line outside the library."""
        frame, inside = sys._getframe(1), ("worker_cache", self._source.name)
        while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in inside:
            frame = frame.f_back
        return f"{self._source.name}'s reader at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _plain_number(value: Any) -> Any:
    if not isinstance(value, (np.integer, np.bool_)):
        raise TypeError
    return value.item()


def answer(source: ReaderSource, serve: Serve, read: SampleRead, call: Call) -> Any:
    return read.handle(functools.partial(serve, Decoding(read, call, source)), call)


def note_encoding(read: SampleRead, call: Call) -> Any:
    read.has_encoded = True
    return call()
