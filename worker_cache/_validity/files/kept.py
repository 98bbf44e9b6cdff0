"""The files that a dataset holds open, or may have kept the contents of. A decode uses them without opening them."""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

from worker_cache._reflection.hooks import Hooks
from worker_cache._reflection.reached_code import ReachedCode
from worker_cache._system import files
from worker_cache._validity.files.keepers import Keeper, keepers_in
from worker_cache._validity.files.opened import ChangedInUse, Opened
from worker_cache._validity.files.openers import Openers

#: A place that opens files, as the calls that led there, nearest first. Each is the id of its code and a line.
Site = tuple[tuple[int, int], ...]

#: As many as `functools.lru_cache` keeps by default.
_FILES_FOR_EACH_SITE = 128
_MOST_SITES = 256
_DECODES_TO_TELL = 16


@dataclasses.dataclass
class _History:
    """What one site has opened in this process."""

    keeper: Keeper | None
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


#: By the id of the code of a global keeper, the sites that end in it.
_global_sites: dict[int, dict[Site, _History]] = collections.defaultdict(dict)


class DatasetFiles:
    def __init__(self, root: Callable[[], object]) -> None:
        self._root, self._openers = root, Openers()
        self._code: ReachedCode
        self._held: dict[bytes, Opened] = {}
        self._has_checked_handles = False
        self._keepers: dict[int, Keeper] = {}
        self._writes_state = False
        self._decodes = 0
        self._own_sites: dict[Site, _History] = {}

    def follow(self, code: ReachedCode, held: Iterable[str], memoized: Iterable[Any], *, writes_state: bool) -> None:
        """Take in what decoding reaches now, and whether it has been seen to write to the dataset.

        A handle stands for its file as that was when it was first seen.
        """
        self._code, self._writes_state = code, writes_state
        self._held = {path: self._held.get(path) or Opened(path) for path in map(os.fsencode, held)}
        for number, keeper in keepers_in(code, memoized).items():
            if number not in self._keepers and keeper.is_global and keeper.is_empty:
                _global_sites.pop(number, None)
            self._keepers[number] = keeper

    @property
    def keeps_nothing(self) -> bool:
        """Whether neither its code nor its decodes so far show a way to keep what it has read."""
        return self._decodes >= _DECODES_TO_TELL and not self._keepers and not self._writes_state

    def hooks(self) -> Hooks:
        return self._openers.hooks_for(self._root(), self._code)

    def remember(self, opened: list[tuple[Site, Opened]]) -> None:
        """Call this after each decode, with the calls that led to each file."""
        self._decodes += 1
        by_site: dict[Site, dict[bytes, Opened]] = collections.defaultdict(dict)
        for calls, file in opened:
            by_site[self._site_of(calls)][file.path] = file
        for site, history in self._sites():
            history.add(list(by_site[site].values()))

    def _site_of(self, calls: Site) -> Site:
        """It ends at the nearest keeper, because all of that one's callers share what it keeps."""
        end = next((place for place, (code, _) in enumerate(calls) if code in self._keepers), None)
        site, keeper = (calls, None) if end is None else (calls[: end + 1], self._keepers[calls[end][0]])
        sites = _global_sites[site[-1][0]] if keeper is not None and keeper.is_global else self._own_sites
        if site not in sites and len(sites) < _MOST_SITES:
            sites[site] = _History(keeper)
        return site

    def _sites(self) -> list[tuple[Site, _History]]:
        shared = (_global_sites[number] for number in self._keepers.keys() & _global_sites.keys())
        return [pair for sites in (self._own_sites, *shared) for pair in sites.copy().items()]

    def kept(self) -> dict[bytes, Opened]:
        kept = self._held.copy()
        for _, history in self._sites():
            # A dataset with nowhere to keep anything has only taken another branch where it skips a site.
            may_keep = history.keeper is not None or self._writes_state
            if (history.is_skipped and may_keep) or (history.keeper is not None and history.keeper.is_memoized):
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
