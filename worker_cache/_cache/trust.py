"""Decides whether this run, with its dataset as it is now, may read and write a cache.

The rule: nobody adds to a cache before comparing itself with what is there. The first entry is written under a lock,
so everything in one folder comes from datasets that agreed with each other.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from worker_cache._cache import spot_check
from worker_cache._cache.decoder import CHECK_BUDGET, Decoder
from worker_cache._cache.location import Location
from worker_cache._cache.source import Source
from worker_cache._cache.spot_check import Candidate, Outcome, SpotCheck
from worker_cache._disk import folder as folders
from worker_cache._disk.folder import FIRST_ENTRY_LOCK, Folder
from worker_cache._errors import DamageError, StaleCacheWarning
from worker_cache._store.protocol import Key

_FIRST_CHECKS = 6
_LATER_CHECKS = 2


class Verdict(enum.IntEnum):
    UNKNOWN = 0  # not compared yet, or there was nothing to compare with
    OPEN = 1  # agrees so far; entries of other writers are still checked as they are read
    SETTLED = 2
    REJECTED = 3


class State(NamedTuple):
    """How the dataset differs from when it was wrapped."""

    #: A digest of the changed attributes that decoding mentions, with their values. 0 if there are none.
    read: int
    #: A digest of the names of the others, which are checked once, whatever values they go on to take.
    unread: int
    names: str
    #: What has changed may affect only some samples, so a few cannot vouch for it.
    is_beyond_checks: bool


class Access(NamedTuple):
    folder: Folder
    state: State
    verdict: Verdict
    writer: int
    #: A changed dataset may differ in samples that no check saw, so it never adds to the unchanged one's folder.
    may_write: bool


def _digest(value: object) -> int:
    return xxh3_64_intdigest(ascii(value).encode()) if value else 0


def state_of(source: Source, location: Location) -> State:
    changes = sorted(source.watch.changes().items())
    read = [(path, change.digest) for path, change in changes if change.is_read]
    unread = [path for path, change in changes if not change.is_read] if location.options.spot_check else []
    names = ", ".join(([path or "its contents" for path, _ in read] or unread)[:4])
    return State(_digest(read), _digest(unread), names, any(change.is_partial for _, change in changes))


class Trust:
    def __init__(self, location: Location, decoder: Decoder) -> None:
        self._location, self._shared, self._decoder = location, location.shared, decoder
        self._last: tuple[object, Access] | None = None
        #: Threads that are inside a check. A cached function may call itself from there.
        self._checkers: set[int] = set()

    @contextlib.contextmanager
    def _checking(self) -> Iterator[bool]:
        """One process checks while the others wait, because none may serve an entry before the answer is in."""
        with self._shared.checking(12 * self._decoder.patience()) as held:
            self._checkers.add(threading.get_ident())
            try:
                yield held
            finally:
                self._checkers.discard(threading.get_ident())

    def forget(self) -> None:
        self._last = None

    def known(self, source: Source) -> Access | None:
        """What is known without decoding anything. None if the cache cannot be opened."""
        changes, folder = source.watch.changes(), self._location.folder()
        if folder is None:
            return None
        last = self._last
        if last is not None and last[0] is changes and last[1].folder is folder and last[1].verdict >= Verdict.SETTLED:
            return last[1]
        access = self._access(folder, state_of(source, self._location))
        self._last = (changes, access)
        return access

    def _access(self, folder: Folder, state: State) -> Access:
        verdict = Verdict(self._shared.facts.verdicts.get((folder.generation, state[:2]), 0))
        is_apart = self._location.is_apart(folder.path)
        if not (self._location.options.spot_check or state.read or is_apart):
            verdict = Verdict.SETTLED
            self._use(state)
        writer = _digest((self._shared.address, state.read, state.unread))
        return Access(folder, state, verdict, writer, folder.locks is not None and (is_apart or not state.read))

    def _use(self, state: State) -> None:
        if self._shared.facts.first_state is None:
            with self._shared.editing() as facts:
                facts.first_state = state[:2]

    def _decide(self, access: Access, verdict: Verdict) -> Access:
        verdict = max(verdict, self._access(access.folder, access.state).verdict)
        with self._shared.editing() as facts:
            facts.verdicts[self._passes(access)] = verdict
        if verdict != Verdict.REJECTED:
            self._use(access.state)
        return access._replace(verdict=verdict)

    def access(self, source: Source, *, settle: bool = False) -> Access | None:
        """How the cache may be used, after whatever checks are due. None means: decode without it.

        With `settle`, do now the checks that would otherwise be made as entries are read.
        """
        enough = Verdict.SETTLED if settle else Verdict.OPEN
        access = self.known(source)
        if access is not None and access.verdict < enough and threading.get_ident() not in self._checkers:
            with self._checking() as held:
                access = self.known(source) if held else None
                if access is not None and access.verdict < enough:
                    access = self._admit(source, access, self._new_check(source), None, settle)
        return None if access is None or access.verdict == Verdict.REJECTED else access

    def _new_check(self, source: Source) -> SpotCheck:
        return SpotCheck(self._decoder, source, self._location.options.allow_pickle)

    def _is_first_state(self, state: State) -> bool:
        return self._shared.facts.first_state in (None, state[:2])

    def _checks_due(self, access: Access) -> int:
        first = self._is_first_state(access.state)
        wanted = (_FIRST_CHECKS if first else _LATER_CHECKS) - self._shared.facts.matches.get(self._passes(access), 0)
        # One decode is kept back, to tell a mismatch from randomness.
        return max(min(wanted, CHECK_BUDGET - 1 - self._shared.facts.check_decodes), int(first))

    @staticmethod
    def _passes(access: Access) -> object:
        return (access.folder.generation, access.state[:2])

    def _accept(self, access: Access, outcome: Outcome, settle: bool) -> Access:
        with self._shared.editing() as facts:
            facts.matches[self._passes(access)] = facts.matches.get(self._passes(access), 0) + outcome.passed
        return self._decide(access, Verdict.SETTLED if outcome.final or settle else Verdict.OPEN)

    def _admit(
        self, source: Source, access: Access, check: SpotCheck, failed: Outcome | None, settle: bool = False
    ) -> Access | None:
        """Find the variant that agrees with the dataset, starting with the current one."""
        location, state = self._location, access.state
        if state.read and self._shared.facts.first_state is None and self._starts_apart(access):
            moved = self.known(source)
            return moved and self._admit(source, moved, check, failed, settle)
        if state.is_beyond_checks and not (
            self._is_first_state(state) and location.variant == location.apart(state.read)
        ):
            self._warn_changed(state, "which a few samples cannot vouch for")
            return self._decide(access, Verdict.REJECTED)
        if not self._checks_due(access):
            return self._out_of_checks(source, access)
        current, may_move = location.variant, self._is_first_state(state) and not location.is_apart(location.path)
        others = [each for each in location.variants() if each != current] if may_move else []
        empty = None
        for variant in (current, *others):
            try:
                trial = access if variant == current else self._access(location.open(location.path_of(variant)), state)
                keys = self._keys_to_try(trial, check, bool(others)) if trial.verdict != Verdict.REJECTED else None
            except (OSError, DamageError) as error:
                location.report(error)
                return (
                    self._access(folder, state)
                    if (folder := location.folder()) and folder is not access.folder
                    else None
                )
            if not keys:
                empty = variant if empty is None and keys is not None else empty
                continue
            candidates = spot_check.stored_candidates(trial.folder, source, keys, trial.writer)
            outcome = check.run(candidates, self._checks_due(trial))
            if outcome.mismatch is None:
                location.switch(variant)
                return self._accept(trial, outcome, settle)
            self._decide(trial, Verdict.REJECTED)
            failed = failed or outcome
        if failed is None and empty is not None:
            location.switch(empty)
            return self.known(source)
        return self._start_afresh(source, access, failed, empty)

    def _starts_apart(self, access: Access) -> bool:
        """Move a dataset that changed before its first read to a folder of its own, unless it has nothing to add."""
        location, own = self._location, self._location.apart(access.state.read)
        exists = location.path_of(own).exists()
        if location.is_apart(location.path) or (location.options.read_only and not exists):
            return False
        with contextlib.suppress(OSError, DamageError):
            complete = len(access.folder.store.dense_keys()) == location.manifest.length
            if complete and not exists and not access.state.is_beyond_checks:
                return False
        location.switch(own)
        return True

    def _warn_changed(self, state: State, evidence: str) -> None:
        message = (
            f"The dataset was changed after it was wrapped ({state.names}), {evidence}. Reads are uncached while "
            "that lasts. Move the step that changes to transform=, or wrap the dataset again after each change."
        )
        self._shared.warn("changed", StaleCacheWarning, message)

    def _keys_to_try(self, access: Access, check: SpotCheck, several: bool) -> list[Key]:
        """Empty if the cache is."""
        store = access.folder.store
        dense = store.dense_keys()
        keys = spot_check.spread(dense if len(dense) else store.named_keys(), self._checks_due(access))
        self._location.note_structure_checked(access.folder)
        if not keys or not several:
            return keys
        # Variants may differ in a few samples only, so begin where they are known to.
        ours = (
            found
            for found in folders.readable_manifests(self._location.root).values()
            if found.seed == access.folder.seed
        )
        witnesses = [found.witness for found in ours if found.witness is not None]
        return list(dict.fromkeys([*reversed(check.fresh), *witnesses, *keys]))

    def _start_afresh(self, source: Source, access: Access, failed: Outcome | None, empty: int | None) -> Access | None:
        location, state = self._location, access.state
        if failed is None or failed.mismatch is None:
            return None
        key, argument, _ = failed.mismatch
        found = (
            f"{source.describe(argument)} now decodes differently from the cache at {location.path} (in {failed.field})"
        )
        if state.read or not self._is_first_state(state):
            self._warn_changed(state, f"and {found}")
            return None
        if location.options.read_only:
            self._shared.warn("stale", StaleCacheWarning, f"{found}, which is read-only. Reads are uncached.")
            return None
        taken = location.variants()
        variant = next(each for each in itertools.count() if each not in taken) if empty is None else empty
        with contextlib.suppress(OSError):
            location.open(
                location.path_of(variant),
                dataclasses.replace(location.manifest, witness=key if type(key) is int else None),
            )
        location.switch(variant)
        message = (
            f"{found}, although the code and state look the same, so a new cache starts at {location.path}. "
            "If the source files change, pass source_files= to rebuild only their samples."
        )
        self._shared.warn("stale", StaleCacheWarning, message)
        return self.known(source)

    def _out_of_checks(self, source: Source, access: Access) -> Access:
        if access.verdict == Verdict.OPEN or not access.state.read or not self._location.options.spot_check:
            return (
                access._replace(verdict=Verdict.SETTLED)
                if access.state.read
                else self._accept(access, Outcome(0), True)
            )
        message = (
            f"The dataset keeps changing ({access.state.names}), {source.name} reads what changes, and the "
            f"{CHECK_BUDGET} decodes that a run may spend on checks are used up, so reads are uncached. "
            "Move the step that depends on it to transform=, or pass spot_check=False if the samples never do."
        )
        self._shared.warn("changed", StaleCacheWarning, message)
        return access._replace(verdict=Verdict.REJECTED)

    def approves(self, source: Source, access: Access, candidates: list[Candidate]) -> bool:
        """Check entries of other writers that are about to be served. If False, ask for access again."""
        if threading.get_ident() in self._checkers:
            return True
        with self._checking():
            now = self.known(source)
            if now is None or now.folder is not access.folder or now.verdict >= Verdict.SETTLED:
                return now is not None and now.folder is access.folder and now.verdict == Verdict.SETTLED
            check, due = self._new_check(source), self._checks_due(now)
            outcome = check.run(candidates, due) if due else Outcome(0, final=True)
            if outcome.mismatch is None:
                self._accept(now, outcome, settle=False)
                return True
            self._admit(source, self._decide(now, Verdict.REJECTED), check, outcome)
            return False

    def write_first_entry(self, access: Access, write: Callable[[], bool]) -> bool:
        """Write the first entry of a cache. False if it is not empty any more, and must be compared with first."""
        folder = access.folder
        if folder.locks is None:
            return False
        with folder.locks.holding(FIRST_ENTRY_LOCK) as held:
            if not held or len(folder.store.dense_keys()) or folder.store.named_keys():
                return False
            if write():
                self._decide(access, Verdict.SETTLED)
            return True
