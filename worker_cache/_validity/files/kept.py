"""The files that a dataset holds open, or may have kept the contents of. A decode uses them without opening them."""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

from worker_cache._reflection.hooks import Hooks
from worker_cache._reflection.reached_code import ReachedCode
from worker_cache._reflection.writes import writes_of
from worker_cache._system import files
from worker_cache._validity.files.opened import ChangedInUse, Opened
from worker_cache._validity.files.openers import Openers

#: A place that opens files, as the calls that led there, nearest first. Each is the id of its code and an instruction.
Site = tuple[tuple[int, int], ...]

#: As many as `functools.lru_cache` keeps by default.
_FILES_FOR_EACH_SITE = 128
_MOST_SITES = 256


@dataclasses.dataclass
class _History:
    """What one site has opened in this process."""

    is_memoized: bool
    latest: dict[bytes, Opened] = dataclasses.field(default_factory=dict)
    most_in_a_decode: int = 0
    #: Whether a decode has opened fewer files there than another, as it does behind a lazy handle or a memo.
    is_skipped: bool = False

    def add(self, opened: list[Opened]) -> None:
        """The files of one decode."""
        self.is_skipped |= len(opened) < self.most_in_a_decode
        self.most_in_a_decode = max(self.most_in_a_decode, len(opened))
        for file in opened:
            self.latest.pop(file.path, None)
            self.latest[file.path] = file
        for path in list(self.latest)[:-_FILES_FOR_EACH_SITE] if opened else ():
            self.latest.pop(path, None)


class DatasetFiles:
    def __init__(self, root: Callable[[], object]) -> None:
        self._root, self._openers = root, Openers()
        self._code: ReachedCode
        self._held: dict[bytes, Opened] = {}
        self._has_checked_handles = False
        #: The ids of the code of memoized functions.
        self._memoized: set[int] = set()
        #: Those, and the ids for the user's that write to an object or a variable.
        self._keepers: set[int] = set()
        self._writes_state = False
        self._sites: dict[Site, _History] = {}

    def follow(self, code: ReachedCode, held: Iterable[str], memoized: Iterable[Any], *, writes_state: bool) -> None:
        """Take in what decoding reaches now, and whether it has been seen to write to the dataset.

        A handle stands for its file as that was when it was first seen.
        """
        self._code, self._writes_state = code, writes_state
        self._held = {path: self._held.get(path) or Opened(path) for path in map(os.fsencode, held)}
        self._memoized |= {id(getattr(function, "__code__", None)) for function in memoized}
        own_code = (function.__code__ for function in code.own_functions)
        self._keepers = self._memoized | {
            id(each) for each in own_code if writes_of(each).assigned or writes_of(each).edited
        }

    def hooks(self) -> Hooks:
        return self._openers.hooks_for(self._root(), self._code)

    def remember(self, opened: list[tuple[Site, Opened]]) -> None:
        """Call this after each decode."""
        by_site = collections.defaultdict(list)
        for calls, file in opened:
            site = self._site_of(calls)
            by_site[site].append(file)
            if site not in self._sites and len(self._sites) < _MOST_SITES:
                self._sites[site] = _History(any(code in self._memoized for code, _ in site))
        for site, history in self._sites.copy().items():
            history.add(by_site[site])

    def _site_of(self, calls: Site) -> Site:
        """It ends at the nearest function that could keep the file, because all callers share what that keeps."""
        keepers = (place for place, (code, _) in enumerate(calls) if code in self._keepers)
        return calls[: next(keepers, len(calls)) + 1]

    def kept(self) -> dict[bytes, Opened]:
        """Without state, a dataset that skips a site has only taken another branch."""
        kept = self._held.copy()
        for history in list(self._sites.values()):
            if history.is_memoized or (history.is_skipped and self._writes_state):
                kept.update(history.latest)
        return kept

    def check_handles(self) -> None:
        """Raises ChangedInUse for a handle that still reads its old file, after another has taken that one's place."""
        if self._held and not self._has_checked_handles:
            replaced = files.open_but_deleted()
            for path, file in self._held.items():
                if file.status is not None and os.path.realpath(path) in replaced:
                    raise ChangedInUse(path)
            self._has_checked_handles = True
