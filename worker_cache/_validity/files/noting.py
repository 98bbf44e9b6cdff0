"""Notes the source files of each decode: those that it opens, and those that the dataset has kept from earlier."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from worker_cache._compat import released
from worker_cache._records.disk.source_files import SourceFile
from worker_cache._validity.files import listening, openers
from worker_cache._validity.files.kept import DatasetFiles, Site
from worker_cache._validity.files.listening import Use
from worker_cache._validity.files.opened import Opened

T = TypeVar("T")


class Noted(NamedTuple):
    own: list[SourceFile]
    #: Those that other entries are likely to have too.
    common: list[SourceFile]


class Noting:
    """The files of one decode. They are read for their digests only if its sample is to be stored."""

    def __init__(self, dataset: DatasetFiles, *, may_be_stored: bool = True) -> None:
        self._dataset, self._may_be_stored = dataset, may_be_stored
        self._started_ns = time.time_ns()
        self._opened: dict[bytes, Opened] = {}
        self._written: set[bytes] = set()
        self._of_hits: list[SourceFile] = []
        self._kept_by_others: dict[bytes, Opened] = {}
        self._sites: list[tuple[Site, bytes]] = []

    def during(self, function: Callable[..., T], *arguments: Any) -> T:
        if not self._may_be_stored and self._dataset.keeps_nothing and not listening.audience():
            return function(*arguments)  # nobody could have a use for its files
        outer = listening.present()
        try:
            with self._dataset.hooks():
                listening.replace((*(outer or ()), self))
                return function(*arguments)
        finally:
            listening.replace(outer)
            if self._written:
                self._opened = {path: file for path, file in self._opened.items() if not self._has_written(path)}
            self._dataset.remember([(site, self._opened[path]) for site, path in self._sites if path in self._opened])

    def pass_on(self) -> None:
        """A miss around this one has heard of what was opened, and has yet to hear of what was kept."""
        for listener in listening.audience():
            listener.on_kept(self._kept())

    def _kept(self) -> dict[bytes, Opened]:
        return {**self._kept_by_others, **self._dataset.kept()}

    def on_kept(self, files: dict[bytes, Opened]) -> None:
        self._kept_by_others.update(files)

    def _has_written(self, path: bytes) -> bool:
        return os.path.abspath(path) in self._written

    def on_open(self, path: bytes, use: Use) -> None:
        if use is Use.WRITING:
            self._written.add(os.path.abspath(path))
            return
        if path not in self._opened:
            file = Opened(path, may_be_written=use is Use.UPDATING)
            # Native code or another program may have written it on decoding's behalf.
            if file.status is not None and self._started_ns < file.status.st_ctime_ns <= time.time_ns():
                return
            self._opened[path] = file
        self._sites.append((_site(), path))

    def on_import(self, module: str) -> None:
        if openers.import_now(module):
            self._dataset.hooks()

    def on_hit(self, files: list[SourceFile]) -> None:
        self._of_hits += files

    def own_sources(self) -> list[SourceFile]:
        """Raises ChangedInUse."""
        opened = filter(None, map(Opened.source, list(self._opened.values())))
        of_hits = (file for file in self._of_hits if not (self._written and self._has_written(file.path)))
        return list(dict.fromkeys([*opened, *of_hits]))

    def sources(self) -> Noted:
        """Raises ChangedInUse."""
        self._dataset.check_handles()
        common = (file.source() for path, file in self._kept().items() if path not in self._opened)
        return Noted(self.own_sources(), list(filter(None, common)))


def _site() -> Site:
    """The calls since the decode began. Our own are left out, because they differ between a miss and a check."""
    frame: FrameType | None = sys._getframe()
    calls = []
    while frame is not None and (code := frame.f_code) is not Noting.during.__code__:
        if not released.is_ours(frame.f_globals.get("__name__")):
            # By line, because the instruction that makes a call changes once Python has specialized the code.
            calls.append((id(code), frame.f_lineno))
        frame = frame.f_back
    return tuple(calls)
