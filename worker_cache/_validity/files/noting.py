"""Notes the source files of each decode: those that it opens, and those that the dataset has kept from earlier."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from worker_cache._compat import released
from worker_cache._records.disk.source_files import SourceFile
from worker_cache._reflection.hooks import Hooks
from worker_cache._reflection.reached_code import ReachedCode
from worker_cache._system import files
from worker_cache._validity.files import listening, openers
from worker_cache._validity.files.listening import Use
from worker_cache._validity.files.opened import ChangedInUse, Opened

T = TypeVar("T")

#: As many as `functools.lru_cache` keeps by default.
_FILES_FOR_EACH_SITE = 128
_MOST_SITES = 256


class Noted(NamedTuple):
    own: list[SourceFile]
    #: Those that other entries are likely to have too.
    common: list[SourceFile]


class DatasetFiles:
    """What one dataset holds open, and what it has opened in this process.

    A *site* is a place in the code, with the calls that led there. A decode that does not get to a site may be using
    what an earlier one has loaded there, as a lazy handle or a memo does.
    """

    def __init__(self, root: Callable[[], object], may_remember: Callable[[], bool]) -> None:
        self._root, self._may_remember = root, may_remember
        self._openers = openers.Openers()
        self._code: ReachedCode
        self._held: dict[bytes, Opened] = {}
        self._has_checked_handles = False
        self._sites: dict[Hashable, dict[bytes, Opened]] = {}

    def follow(self, code: ReachedCode, held: Iterable[str]) -> None:
        """Take in what decoding reaches now. A handle stands for its file as that was when it was first seen."""
        self._code = code
        self._held = {path: self._held.get(path) or Opened(path) for path in map(os.fsencode, held)}

    def hooks(self) -> Hooks:
        return self._openers.hooks_for(self._root(), self._code)

    def remember(self, site: Hashable, file: Opened) -> None:
        if site in self._sites or len(self._sites) < _MOST_SITES:
            latest = self._sites.setdefault(site, {})
            latest.pop(file.path, None)
            latest[file.path] = file
            if len(latest) > _FILES_FOR_EACH_SITE:
                latest.pop(next(iter(latest.copy())), None)

    def kept(self, visited: set[Hashable]) -> dict[bytes, Opened]:
        """The files that a decode which got to these sites may have used without opening them."""
        skipped = [latest.copy() for site, latest in self._sites.copy().items() if site not in visited]
        if not skipped or not self._may_remember():
            return self._held
        return {**self._held, **{path: file for latest in skipped for path, file in latest.items()}}

    def check_handles(self) -> None:
        """Raises ChangedInUse for a handle that still reads its old file, after another has taken that one's place."""
        if self._held and not self._has_checked_handles:
            replaced = files.open_but_deleted()
            for path, file in self._held.items():
                if file.status is not None and os.path.realpath(path) in replaced:
                    raise ChangedInUse(path)
            self._has_checked_handles = True


class Noting:
    """The files of one decode. They are read for their digests only if its sample is to be stored."""

    def __init__(self, dataset: DatasetFiles) -> None:
        self._dataset = dataset
        self._started_ns = time.time_ns()
        self._opened: dict[bytes, Opened] = {}
        self._written: set[bytes] = set()
        self._of_hits: list[SourceFile] = []
        self._kept_by_others: dict[bytes, Opened] = {}
        self._sites: list[tuple[Hashable, bytes]] = []

    def during(self, function: Callable[..., T], *arguments: Any) -> T:
        outer = listening.present()
        try:
            with self._dataset.hooks():
                listening.replace((*(outer or ()), self))
                return function(*arguments)
        finally:
            listening.replace(outer)
            if self._written:
                self._opened = {path: file for path, file in self._opened.items() if not self._has_written(path)}
            for site, path in self._sites:
                if path in self._opened:
                    self._dataset.remember(site, self._opened[path])

    def pass_on(self) -> None:
        """A miss around this one has heard of what was opened, and has yet to hear of what was kept."""
        for listener in listening.audience():
            listener.on_kept(self._kept())

    def _kept(self) -> dict[bytes, Opened]:
        return {**self._kept_by_others, **self._dataset.kept({site for site, _ in self._sites})}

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


def _site() -> Hashable:
    """The calls since the decode began. Our own are left out, because they differ between a miss and a check."""
    frame: FrameType | None = sys._getframe()
    calls = []
    while frame is not None and (code := frame.f_code) is not Noting.during.__code__:
        if not released.is_ours(frame.f_globals.get("__name__")):
            calls.append((id(code), frame.f_lasti))
        frame = frame.f_back
    return tuple(calls)
