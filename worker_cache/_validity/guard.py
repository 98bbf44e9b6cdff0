"""Applies the policy: finds out the situation, makes the comparisons that are due, and tells the run the outcome.

Nobody adds to a folder before comparing itself with what is there, and the first entry is written under a lock. So one
folder never mixes source data that a spot check can tell apart.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from worker_cache._errors import CacheWarning, StaleCacheWarning
from worker_cache._records.disk.folder import FIRST_ENTRY_LOCK, Folder
from worker_cache._records.disk.manifest import FILES
from worker_cache._records.disk.record import Record
from worker_cache._records.location import FAULTS, Location
from worker_cache._records.shared_state import Facts
from worker_cache._records.stores.protocol import Key
from worker_cache._system import processes
from worker_cache._system.calls import Calls
from worker_cache._validity import policy, spot_check, twins
from worker_cache._validity.change.watch import State
from worker_cache._validity.decoder import Decoder
from worker_cache._validity.policy import Reason, Situation, Step, Verdict
from worker_cache._validity.source import Source
from worker_cache._validity.spot_check import Candidate, Mismatch, SpotCheck

#: Samples to compare when a run first uses a folder, and after an incidental difference in the dataset.
_FIRST_CHECKS, _LATER_CHECKS = 6, 2

SHARED_PIPE = (
    "{name} reads a pipe or a socket that was opened before the workers were forked, so they would take each other's "
    "data. {consequence} Open it on first use in each process, or in worker_init_fn."
)


class Access(NamedTuple):
    """Permission to use a folder, for the dataset in one state."""

    folder: Folder
    state: State
    verdict: Verdict
    #: Marks the entries that this run stores in this state, which it need not compare.
    writer: int
    may_write: bool

    @property
    def may_read(self) -> bool:
        """False for a folder that has not been compared with the dataset, as an empty one cannot be."""
        return self.verdict is not Verdict.UNKNOWN

    @property
    def is_settled(self) -> bool:
        """Whether its entries may be served without asking `Guard.approves`."""
        return self.verdict is Verdict.SETTLED


class Guard:
    """The one door at which a run asks whether it may read and store."""

    def __init__(self, location: Location, decoder: Decoder) -> None:
        self._location, self._shared, self._decoder = location, location.shared, decoder
        #: A cached function may call itself from inside a comparison.
        self._comparisons = Calls()

    def access(
        self, source: Source, keys: Iterable[Hashable] = (), *, settle: bool = False, may_decode: bool = True
    ) -> Access | None:
        """How the cache may be used to read `keys`, after whatever checks are due. None means: decode without it.

        With `settle`, make now the checks that would otherwise be made as entries are read. Without `may_decode`, no
        check is made, and the answer is what is known so far.
        """
        if source.keys is not None and twins.are_unchecked(source.keys, self._shared):
            if not may_decode or threading.get_ident() in self._comparisons.threads():
                access, _ = self._assess(source, source.watch.state(keys), must_settle=False)
                return access and access._replace(verdict=min(access.verdict, Verdict.OPEN))
            with self._shared.checking(12 * self._decoder.patience()):
                self._comparisons.run(twins.check, source.keys, self._shared, self._decoder, source)
        state = source.watch.state(keys)
        # The last answer holds while the dataset, the run's facts and the folder are the same, in the same process.
        settled: tuple[Facts, int, Access] | None = self._location.settled
        if settled is not None:
            facts, pid, last = settled
            if last.state is state and facts is self._shared.facts and pid == os.getpid() and last.folder.store.alive():
                return last
        access, step = self._assess(source, state, settle)
        if step is not Step.COMPARE or not may_decode or threading.get_ident() in self._comparisons.threads():
            return access
        # One process compares while the others wait, because none may serve an entry before the answer is in.
        with self._shared.checking(12 * self._decoder.patience()) as held:
            access, step = self._assess(source, state, settle)
            if step is Step.COMPARE and access is not None:
                if not held:
                    return None
                self._comparisons.run(self._find_folder, source, access, self._new_check(source, state), None, settle)
        return self.access(source, may_decode=False)

    def approves(
        self, source: Source, access: Access, keys: list[Key], arguments: list[Any], records: list[Record]
    ) -> bool:
        """Compare entries of other writers that are about to be served. If False, ask for access again."""
        entries = map(Candidate, keys, arguments, records)
        candidates = [each for each in entries if each.record.writer != access.writer]
        if access.is_settled or not candidates or threading.get_ident() in self._comparisons.threads():
            return True
        with self._shared.checking(12 * self._decoder.patience()):
            now = self.access(source, may_decode=False)
            if now is None or now.folder is not access.folder or now.state != access.state:
                return False
            return now.verdict is Verdict.SETTLED or self._comparisons.run(self._compare, source, now, candidates)

    def write_first_entry(self, access: Access, write: Callable[[], bool]) -> bool:
        """False if the folder is not empty any more, and must be compared with first."""
        folder = access.folder
        if folder.locks is None:
            return False
        with folder.locks.holding(FIRST_ENTRY_LOCK) as held:
            if not held or len(folder.store.dense_keys()) or len(folder.store.named_keys()):
                return False
            if write():
                self._publish(access.state, {folder: Verdict.SETTLED})
            return True

    def _assess(self, source: Source, state: State, must_settle: bool) -> tuple[Access | None, Step]:
        facts = self._shared.facts
        has_own_folder = self._location.claim(state)
        folder = self._location.folder(state.changes) if has_own_folder else None
        if has_own_folder and folder is None:
            return None, Step.BYPASS  # it cannot be opened, which has been reported
        verdict = Verdict.UNKNOWN if folder is None else self._verdict(folder, state)
        if verdict is Verdict.REJECTED and self._location.folder(state.changes) is not folder:
            return self._assess(source, state, must_settle)  # another process has just moved the run
        self._decoder.heed_mark(source, folder)
        if not has_own_folder and facts.seeds_from_index and source.can_go_live:
            self._decoder.note_random(source, "seeds its draws from state that changes")
        situation = Situation(
            is_changed=bool(state.changes),
            has_own_folder=has_own_folder,
            verdict=verdict,
            needs_matches=folder is not None and self._checks_due(folder, state) > 0,
            can_compare=not self._has_new_incidental(state) or self._decoder.checks_left() > 0,
            must_settle=must_settle,
            is_read_only=self._location.options.read_only,
            shares_a_pipe=source.watch.handles.shares_a_pipe(),
            is_random=self._decoder.must_not_cache(source),
        )
        step, reason = policy.decide(situation)
        self._explain(source, state, reason)
        if folder is None or step is Step.BYPASS:
            return None, step
        writer = xxh3_64_intdigest(ascii((self._shared.address, state.changes, state.incidental)).encode())
        may_write = step is not Step.READ and not situation.is_read_only
        access = Access(folder, state, verdict if situation.needs_matches else Verdict.SETTLED, writer, may_write)
        if access.verdict is Verdict.SETTLED and folder is self._location.opened:
            self._location.settled = (facts, os.getpid(), access)
        return access, step

    def _explain(self, source: Source, state: State, reason: Reason | None) -> None:
        if reason is Reason.CHANGED and not source.keys_hold_state:
            self._warn_changed(state, "which a few samples cannot vouch for")
        elif reason is Reason.CHECKS_SPENT:
            self._warn_changed(state, "more often than the run's checks can follow")
        elif reason is Reason.PIPE:
            consequence = "Workers store nothing, and their samples may be wrong. warm() fills the cache without them."
            self._shared.warn("pipe", CacheWarning, SHARED_PIPE.format(name=source.name, consequence=consequence))

    def _warn_changed(self, state: State, evidence: str) -> None:
        message = (
            f"The dataset was changed after it was wrapped ({state.names}), {evidence}. Reads are uncached while "
            "that lasts. Move the step that changes to transform=, name the slow call with only=, or wrap the "
            "dataset again after each change."
        )
        self._shared.warn("changed", StaleCacheWarning, message)

    def _verdict(self, folder: Folder, state: State) -> Verdict:
        return Verdict(self._shared.facts.verdicts.get(_subject(folder, state), 0))

    def _has_new_incidental(self, state: State) -> bool:
        return self._shared.facts.states.get(state.changes) != state.incidental

    def _checks_due(self, folder: Folder, state: State) -> int:
        # What a reader gives depends on nothing but its file, which is compared on every call.
        if not self._location.options.spot_check or self._location.manifest.kind == FILES:
            return 0
        is_later = self._has_new_incidental(state)
        if is_later and self._shared.facts.is_checked_in_main_process and processes.is_helper():
            return 0
        matches = self._shared.facts.matches.get(_subject(folder, state), 0)
        return max(_LATER_CHECKS - matches, 0) if is_later else max(_FIRST_CHECKS - matches, 1)

    def _new_check(self, source: Source, state: State) -> SpotCheck:
        return SpotCheck(self._decoder, source, state, self._location)

    def _publish(
        self, state: State, verdicts: dict[Folder, Verdict], variant: int | None = None, matches: int = 0
    ) -> None:
        """All in one edit. A worker that saw a rejection before the move would go without a cache."""
        with self._shared.editing() as facts:
            for folder, verdict in verdicts.items():
                subject = _subject(folder, state)
                facts.verdicts[subject] = max(verdict, facts.verdicts.get(subject, 0))
                facts.matches[subject] = facts.matches.get(subject, 0) + matches
            if variant is not None:
                facts.variants[self._location.manifest.identity, state.changes] = variant

    def _compare(self, source: Source, access: Access, candidates: list[Candidate]) -> bool:
        check = self._new_check(source, access.state)
        outcome = check.run(candidates, self._checks_due(access.folder, access.state))
        if outcome.mismatch is not None:
            self._find_folder(source, access, check, outcome.mismatch, settle=False)
            return False
        verdict = Verdict.SETTLED if outcome.is_final else Verdict.OPEN
        self._publish(access.state, {access.folder: verdict}, matches=outcome.matches)
        return not check.is_void

    def _find_folder(
        self, source: Source, access: Access, check: SpotCheck, mismatch: Mismatch | None, settle: bool
    ) -> None:
        """Move the run to the variant that agrees with the dataset. A `mismatch` rules out the current one."""
        location, state = self._location, access.state
        current = location.variant(state.changes)
        other_variants = (
            [] if self._has_new_incidental(state) else [each for each in location.variants(current) if each != current]
        )
        rejected = {} if mismatch is None else {access.folder: Verdict.REJECTED}
        empty = None
        for variant in (current, *other_variants):
            try:
                folder = access.folder if variant == current else location.open(location.path_of(variant))
                if folder in rejected or self._verdict(folder, state) is Verdict.REJECTED:
                    continue
                keys = self._keys_to_try(source, folder, state, check, bool(other_variants))
            except FAULTS as error:
                return location.report(error)
            if not keys:
                empty = variant if empty is None else empty
                continue
            candidates = spot_check.stored_candidates(location, folder, source, keys, access.writer)
            outcome = check.run(candidates, self._checks_due(folder, state))
            if check.is_void:
                return None
            if outcome.mismatch is None:
                verdict = Verdict.SETTLED if outcome.is_final or settle else Verdict.OPEN
                return self._publish(state, {**rejected, folder: verdict}, variant, outcome.matches)
            rejected[folder] = Verdict.REJECTED
            mismatch = mismatch or outcome.mismatch
        if mismatch is not None:
            self._start_afresh(source, state, mismatch, rejected, empty)
        elif empty not in (None, current):
            self._publish(state, {}, empty)

    def _keys_to_try(
        self, source: Source, folder: Folder, state: State, check: SpotCheck, has_other_variants: bool
    ) -> list[Key]:
        """Empty if the folder is."""
        dense = folder.store.dense_keys()
        keys = source.keys_to_try(dense if len(dense) else folder.store.named_keys(), self._checks_due(folder, state))
        self._location.note_structure_checked(folder)
        if not keys or not has_other_variants:
            return keys
        # Variants may differ in a few samples only, so begin where they are known to.
        return list(dict.fromkeys([*reversed(check.keys_decoded()), *self._location.indices_that_differ(), *keys]))

    def _start_afresh(
        self, source: Source, state: State, mismatch: Mismatch, rejected: dict[Folder, Verdict], empty: int | None
    ) -> None:
        location = self._location
        sample, path = source.describe(mismatch.candidate.argument), location.path
        found = f"{sample} now decodes differently from the cache at {path} (in {mismatch.field})"
        if self._has_new_incidental(state):
            self._publish(state, rejected)
            return self._warn_changed(state, f"and {found}")
        if location.options.read_only:
            self._publish(state, rejected)
            return self._shared.warn("stale", StaleCacheWarning, f"{found}, which is read-only. Reads are uncached.")
        variant = location.unused_variant(location.variant(state.changes)) if empty is None else empty
        key = mismatch.candidate.key
        with contextlib.suppress(OSError):  # it is reported when the folder is next opened
            differs_at = key if type(key) is int else None
            location.open(location.path_of(variant), dataclasses.replace(location.manifest, differs_at=differs_at))
        self._publish(state, rejected, variant)
        cure = "If files change that we cannot see it read, pass source_files= to rebuild only their samples."
        if source.keys is not None:
            cure = f"Most likely key= leaves out something that the sample depends on, such as its label. {cure}"
        message = (
            f"{found}, although the code and state look the same, so a new cache starts at {location.path}. {cure}"
        )
        self._shared.warn("stale", StaleCacheWarning, message)


def _subject(folder: Folder, state: State) -> Hashable:
    """What a verdict is about: these files, and the dataset in this state."""
    return folder.generation, state.changes, state.incidental
