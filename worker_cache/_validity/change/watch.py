"""Notices when a dataset's code or state changes after it was wrapped, cheaply enough to ask before every read.

A difference from the first snapshot is one of three things:

- Decoding's own work, such as a lazy handle, a memo or a counter. That is no difference.
- An *incidental* difference: the code shows no way for it to affect a sample. A spot check confirms that.
- A *change*. No sample can vouch for a change, because it may affect only other samples.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest

from worker_cache._codec.classes import attributes
from worker_cache._compat import folders, released
from worker_cache._reflection import generators, origins
from worker_cache._reflection.reached_code import ReachedCode
from worker_cache._system import processes
from worker_cache._system.calls import Calls
from worker_cache._system.forks import ForkAware
from worker_cache._validity.change import roles
from worker_cache._validity.change.handles import Handles
from worker_cache._validity.change.roles import Role
from worker_cache._validity.change.schedule import TableSchedule
from worker_cache._validity.change.snapshot import Reading, Snapshot
from worker_cache._validity.files.kept import DatasetFiles
from worker_cache._validity.identity.hasher import Hasher

T = TypeVar("T")

#: How long a worker's first look at the tables may take. Its private tables can change only by its own work.
_SECONDS_IN_A_WORKER = 0.05
_NOTHING = Reading()


class State(NamedTuple):
    """How the dataset differs from when it was wrapped. Each digest is 0 if there is nothing to digest."""

    #: Of the changes, with their values. It is the same in every process and run.
    changes: int = 0
    #: Of the incidental differences.
    incidental: int = 0
    #: What has changed, or else what differs incidentally, for a message.
    names: str = ""
    #: Another digest of the changes, under which a folder may exist already. `_compat.folders` says why.
    earlier_digest: int = 0


class OriginalState(NamedTuple):
    """How the dataset had changed when it was copied or pickled. The copy's own watch goes on from there."""

    state: State
    #: Code, globals and shared memory do not travel in a pickle, so the copy compares its own with these digests.
    digests: dict[str, int]


@dataclasses.dataclass
class _Findings:
    """All that a watch knows. It is replaced in one step, so that Ctrl-C cannot leave it half updated."""

    snapshot: Snapshot
    #: What each path would hold if nobody but decoding had touched the dataset.
    baseline: dict[str, Reading]
    files: dict[str, str]
    known_variables: set[str]
    changes: dict[str, int] = dataclasses.field(default_factory=dict)
    incidental: dict[str, int] = dataclasses.field(default_factory=dict)
    #: How often decoding has written each path. Those that it keeps writing are its scratch space, and go unwatched.
    writes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    scratch: dict[str, Role] = dataclasses.field(default_factory=dict)
    #: A memo that decoding fills while the dataset is changed keeps those results after the change is undone.
    #: This has the path of such a memo, by the digest of the changes that it was filled under.
    memos: dict[int, str] = dataclasses.field(default_factory=dict)
    #: The digest of `changes`.
    digest: int = 0
    #: Counts the times that `changes` has become something else, so that a change that was undone still shows.
    edition: int = 0
    state: State = dataclasses.field(default_factory=State)

    def copy(self, snapshot: Snapshot) -> _Findings:
        containers = {name: value.copy() for name, value in vars(self).items() if isinstance(value, (dict, set))}
        return dataclasses.replace(self, snapshot=snapshot, **containers)  # type: ignore[arg-type]


class Watch(ForkAware):
    def __init__(
        self,
        root: object,
        original: OriginalState | None = None,
        *,
        method: object = None,
        length: int | None = None,
        has_position: bool = False,
        also_calls: tuple[str, ...] = (),
    ) -> None:
        """With `method`, decoding is that function, and not the special methods of `root`.

        A stream `has_position`: what its own code keeps writing decides its samples, so that stays watched.
        `also_calls` names methods of `root` that decoding calls beside the usual ones.
        """
        self._root = _reference_to(root)
        self._method = None if method is None else (root if isinstance(root, type) else type(root), method)
        self._has_position, self._also_calls = has_position, also_calls
        self._reached: dict[tuple[Any, ...], ReachedCode] = {}
        self._decodes = Calls()
        self._schedule = TableSchedule(length)
        self._began_alone = True
        self._has_decoded = False
        self._is_settled_worker = False
        self._inherited = State() if original is None else original.state
        snapshot = self._snapshot((), None)
        self._first_variables = set(snapshot.code.variables)
        self._found = _Findings(snapshot, dict(snapshot.readings), dict(snapshot.files), set(self._first_variables))
        self._compare_with(self._found, {} if original is None else original.digests)
        self._schedule.assign(snapshot.slow_tables)
        self.handles = Handles(functools.partial(_values_read, weakref.ref(self)))
        self.files = DatasetFiles(self._root)
        self._follow_files(self._found)
        super().__init__()

    def _compare_with(self, found: _Findings, digests: Mapping[str, int]) -> None:
        own = _portable_digests(found.snapshot)
        for path in own.keys() & digests.keys():
            if own[path] != digests[path]:
                found.baseline[path] = Reading(notes=digests[path], is_empty=False)
                found.changes[path] = own[path]
        self._summarize(found, changed=bool(found.changes))

    def _snapshot(self, scratch: Iterable[str], earlier: Snapshot | None) -> Snapshot:
        seconds = _SECONDS_IN_A_WORKER if processes.is_helper() and earlier is None else math.inf
        return Snapshot(self._root, self._find_code, frozenset(scratch), earlier, seconds)

    def _find_code(self, code: list[Any]) -> ReachedCode:
        reached = self._reached.get(tuple(code))
        if reached is None or not reached.poll.holds():
            reached = ReachedCode(code, self._method, self._also_calls)
            self._reached = {**dict(list(self._reached.items())[-15:]), tuple(code): reached}
        return reached

    @property
    def code(self) -> ReachedCode:
        return self._found.snapshot.code

    @property
    def generators(self) -> generators.Held:
        return self._found.snapshot.generators

    @property
    def has_written(self) -> bool:
        """Whether decoding has been seen to write to the dataset in this process."""
        return bool(self._found.writes)

    def keeps_state(self) -> bool:
        """Whether a decode may depend on the ones before it, as through a buffer of recent samples or an iterator."""
        found = self._found
        has_written = any(Role.READ < found.snapshot.written_role(path) <= Role.EDITED for path in found.writes)
        return has_written or any(isinstance(each, Iterator) for each in _values_read(weakref.ref(self)))

    def _follow_files(self, found: _Findings) -> None:
        snapshot = found.snapshot
        # What a library's object inside the dataset writes to itself, as a transform does, is no data from a file.
        writes = ((path, snapshot.written_role(path)) for path in found.writes)
        writes_state = any(role < Role.BOOKKEEPING or "." not in path for path, role in writes)
        self.files.follow(snapshot.code, snapshot.held_files(), snapshot.memoized, writes_state=writes_state)

    def before_fork(self) -> None:
        # Under torch's loader, a fork is all that this process sees of a new epoch.
        self._schedule.begin_epoch()

    def after_fork(self) -> None:
        self._decodes = Calls()

    def begin_epoch(self) -> None:
        # A worker's parent has just checked all that the worker has a copy of.
        self._schedule.begin_epoch(whatever_it_costs=not processes.is_helper())

    def original_state(self) -> OriginalState:
        return OriginalState(self.exact_state(), _portable_digests(self._found.snapshot))

    def exact_state(self) -> State:
        """The state after checking every table, however long that takes."""
        self._schedule.check_all()
        return self._current()

    def state(self, keys: Iterable[Hashable] = ()) -> State:
        """Pass the keys that are about to be read. The same object is returned for as long as nothing differs."""
        self._schedule.note_read(keys)
        return self._current()

    def _current(self) -> State:
        # A new snapshot keeps the tables of the last, and one of those may turn out to be stale too.
        for _ in range(3):
            if not self._schedule.found_a_change and self._found.snapshot.holds():
                break
            with self.mutex:
                self._look_again()
        return self._found.state

    def decoding(self, function: Callable[..., T], *arguments: Any) -> tuple[T, State | None]:
        """Call the user's code. Returns its result, and the state that it ran under, or None if that changed."""
        is_first = not self._has_decoded
        if is_first or not self._schedule.is_complete:
            self._prepare_to_decode()
        self._began_alone = origins.is_users_only_thread()
        state, found = self._current(), self._found
        result = self._decodes.run(self._decode, function, arguments, is_first)
        self._schedule.check_small()
        if self._schedule.found_a_change:
            self._current()
        if found.digest and found.digest not in self._found.memos:
            self._note_memos(found.digest)
        return result, state if self._found.edition == found.edition and found.state is state else None

    def _prepare_to_decode(self) -> None:
        if processes.is_helper() and self._schedule.is_complete:
            self._schedule.check_small()  # `worker_init_fn` may have edited one
        else:
            self._schedule.check_all()
        self._current()
        self._is_settled_worker = processes.is_helper()
        self._assign_tables(self._found.snapshot)
        self._has_decoded = True

    def _assign_tables(self, snapshot: Snapshot) -> None:
        self._schedule.assign([each for each in snapshot.slow_tables if each.is_shared or not self._is_settled_worker])

    def _decode(self, function: Callable[..., T], arguments: tuple[Any, ...], is_first: bool) -> T:
        try:
            return function(*arguments)
        finally:
            if is_first:
                self._schedule.check_all()  # this shows which tables decoding edits
            self._current()

    def _note_memos(self, digest: int) -> None:
        with self.mutex:
            found = self._found
            memo = next((path for path, role in found.scratch.items() if role <= Role.EDITED), None)
            if memo is not None:
                found.memos[digest] = memo

    def _look_again(self) -> None:
        old = self._found
        self._schedule.found_a_change = False
        try:
            found = self._next_findings(old)
        except BaseException:
            self._schedule.found_a_change = True
            raise
        self._assign_tables(found.snapshot)
        self._follow_files(found)
        self._found = found

    def _next_findings(self, old: _Findings) -> _Findings:
        snapshot = self._snapshot(old.scratch, old.snapshot)
        found = old.copy(snapshot)
        before, now = old.snapshot.readings, snapshot.readings
        paths = [path for path in {**before, **now} if not now.get(path, _NOTHING).matches(before.get(path, _NOTHING))]
        attribute_moved = any((now.get(path) or before[path]).variable is None for path in paths)
        for path in paths:
            self._classify(found, path, now.get(path), before.get(path), attribute_moved)
        found.known_variables.update(snapshot.code.variables)
        for path, name in snapshot.files.items():
            if found.files.setdefault(path, name) != name and snapshot.written_role(path) is Role.READ:
                found.changes[f"{path} (its file)"] = _digest(name)
            else:
                found.changes.pop(f"{path} (its file)", None)
        if found.scratch != old.scratch:
            found.snapshot = self._snapshot(found.scratch, snapshot)
        self._summarize(found, changed=found.changes != old.changes)
        return found

    def _classify(
        self, found: _Findings, path: str, now: Reading | None, before: Reading | None, attribute_moved: bool
    ) -> None:
        """File one path that differs from the last snapshot as decoding's own work, as incidental or as a change."""
        known = now or before or _NOTHING
        now, baseline = now or _NOTHING, found.baseline.get(path, _NOTHING)
        was_changed = found.changes.pop(path, None) is not None
        found.incidental.pop(path, None)
        if known.variable is not None and known.variable not in found.snapshot.code.variables:
            return  # no code leads to it any more
        is_new_variable = known.variable is not None and known.variable not in found.known_variables
        if now.matches(baseline):
            return
        if is_new_variable and attribute_moved:
            found.baseline[path] = now  # a new object has brought its code along
        elif not was_changed and self._is_own_work(known, before or _NOTHING):
            self._adopt(found, path, now, known.role)
        elif known.role >= Role.BOOKKEEPING:
            found.incidental[path] = now.digest if known.role is Role.BOOKKEEPING else 0
        elif _is_opened_or_closed(known.role, baseline, now) and not self._has_position:
            # Most likely the user has indexed the dataset directly, or has closed what it had opened.
            self._adopt(found, path, now, known.role)
            found.incidental[f"{path} "] = 0
        else:
            found.changes[path] = now.digest

    def _is_own_work(self, reading: Reading, before: Reading) -> bool:
        """Whether decoding, and nobody else, has just written to a path."""
        # A tensor counts only the edits that this process makes.
        is_edited_here = [table.marks for table in reading.tables] != [table.marks for table in before.tables]
        if reading.is_shared and not (is_edited_here and before.tables):
            return Role.READ < reading.role < Role.UNREAD
        if not self._decodes.threads():
            return False
        is_alone = processes.is_helper() or (self._began_alone and origins.is_users_only_thread())
        return is_alone or Role.READ < reading.role < Role.UNREAD

    def _adopt(self, found: _Findings, path: str, now: Reading, role: Role) -> None:
        found.baseline[path] = now
        found.writes[path] += 1
        grows = role is Role.EDITED or (bool(now.tables) and found.writes[path] == 1 and role is Role.READ)
        if path and (grows or (found.writes[path] > 1 and not self._has_position)):
            found.scratch[path] = role
        if found.digest and role <= Role.EDITED:
            found.memos[found.digest] = path

    def _summarize(self, found: _Findings, *, changed: bool) -> None:
        inherited, earlier_digest = self._inherited, found.state.earlier_digest
        if changed:
            found.edition += 1
            found.digest = self._digest_of_changes(found)
            earlier_digest = _earlier_digest(found)
        memos = sorted(pair for pair in found.memos.items() if pair[0] != found.digest)
        changes = _combined(inherited.changes, found.digest, _digest(memos))
        incidental = _combined(inherited.incidental, _digest(sorted(found.incidental.items())))
        paths = sorted(found.changes) or [path for _, path in memos] or sorted(found.incidental)
        names = ", ".join(path.strip() or "its contents" for path in paths[:4])
        if inherited.changes and not found.changes:
            names, earlier_digest = inherited.names, inherited.earlier_digest
        state = State(changes, incidental, names or inherited.names, 0 if memos else earlier_digest)
        if state != found.state:
            found.state = state

    def _digest_of_changes(self, found: _Findings) -> int:
        """The code that new objects have brought along counts too, so that a later run cannot mistake it."""
        readings = found.snapshot.readings.items()
        brought = [
            (path, each.digest)
            for path, each in readings
            if each.variable is not None and each.variable not in self._first_variables and each.role is Role.READ
        ]
        return _digest([sorted(found.changes.items()), sorted(brought)] if found.changes else None)


def _is_opened_or_closed(role: Role, baseline: Reading, now: Reading) -> bool:
    """Whether a memo or a lazy reader has come or gone. Data that decoding would load may be the user's own instead."""
    is_reader = bool(now.tables) and not any(table.parts for table in now.tables)
    is_opened = baseline.is_empty and (role is Role.EDITED or is_reader)
    return role is not Role.READ and (now.is_empty or is_opened)


def _digest(value: object) -> int:
    return xxh3_64_intdigest(ascii(value).encode()) if value else 0


def _combined(*digests: int) -> int:
    present = list(filter(None, digests))
    return present[0] if len(present) == 1 else _digest(present)


def _earlier_digest(found: _Findings) -> int:
    hasher = Hasher(lambda code: code.__name__, lambda cls: cls.__name__, None)
    readings = {path: found.snapshot.readings.get(path, _NOTHING) for path in sorted(found.changes)}
    return _digest([(path, folders.earlier_digest(reading, hasher.digest)) for path, reading in readings.items()])


def _portable_digests(snapshot: Snapshot) -> dict[str, int]:
    unset = {label: 0 for label in snapshot.code.variables if snapshot.written_role(label) is Role.READ}
    digests = {path: each for path, each in unset.items() if path not in snapshot.readings}
    for path, reading in snapshot.readings.items():
        # In a copy, a global and an attribute are no longer one object.
        stays_behind = (reading.variable is not None or reading.is_shared) and not reading.has_alias
        if stays_behind and reading.role is Role.READ and all(table.is_portable for table in reading.tables):
            digests[path] = reading.digest
    return digests


def _reference_to(value: object) -> Callable[[], object]:
    """A weak reference where there can be one, so that watching an instance does not keep it alive."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _values_read(reference: weakref.ref[Watch]) -> list[Any]:
    watch = reference()
    if watch is None:
        return []
    root, code = watch._root(), watch.code
    members = {} if released.is_ours(type(root).__module__) else attributes(root)
    read = [value for name, value in members.items() if roles.role_of_name(code, name) is Role.READ]
    return [*(read if members else [root]), *(value for values in code.variables.values() for value in values)]
