"""One look at all the state and code that decoding can reach, and a quick way to see that it still holds."""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import functools
import itertools
import time
import types
from collections.abc import Callable, Collection, Container, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from worker_cache._codec.classes import attributes
from worker_cache._compat import released
from worker_cache._reflection import bytecode, generators, origins
from worker_cache._reflection.hooks import Hook
from worker_cache._reflection.objects import SCALARS
from worker_cache._reflection.poll import Poll
from worker_cache._reflection.reached_code import ReachedCode
from worker_cache._validity.change import roles, schedule, tables
from worker_cache._validity.change.roles import Role, joined
from worker_cache._validity.change.tables import Table

#: A longer list or dict is a table, whose rows get no paths of their own.
_LONGEST_LIST, _LONGEST_DICT = 32, 128
_ROWS_PROBED = 4
_MOST_UNREAD_VALUES = 500
_CONTAINERS = (list, tuple, dict, set, frozenset)


@dataclasses.dataclass
class Reading:
    """What one path holds."""

    role: Role = Role.READ
    #: A digest of its scalars, sizes, classes and code. Folders are named after this, so it must never change.
    notes: int = 0
    #: A digest of what `notes` leaves out: the places of None, and of objects that another path leads to as well.
    links: int = 0
    tables: list[Table] = dataclasses.field(default_factory=list)
    #: Its containers and arrays of more than four items, for `_compat.folders.earlier_digest`.
    collections: list[Any] = dataclasses.field(default_factory=list)
    #: The label that the path starts at, if not at the dataset.
    variable: str | None = None
    is_empty: bool = True
    is_shared: bool = False
    has_alias: bool = False

    @property
    def digest(self) -> int:
        digests = [*(table.digest for table in self.tables), *filter(None, [self.links])]
        return xxh3_64_intdigest(ascii(digests).encode(), self.notes) if digests else self.notes

    def matches(self, other: Reading) -> bool:
        is_same = (self.notes, self.links, self.tables) == (other.notes, other.links, other.tables)
        return is_same or self.digest == other.digest

    def link(self, fact: object) -> None:
        self.links = xxh3_64_intdigest(ascii((fact, self.notes)).encode(), self.links)


class _Value(NamedTuple):
    path: str
    value: Any
    role: Role
    variable: str | None = None
    #: For an attribute, its name and its object.
    name: str | None = None
    holder: object = None

    def holding(self, value: Any, name: str = "") -> _Value:
        return _Value(joined(self.path, name), value, self.role, self.variable)


class Snapshot:
    code: ReachedCode
    #: By the id of their source.
    tables: dict[int, Table]

    def __init__(
        self,
        root: Callable[[], object],
        find_code: Callable[[list[Any]], ReachedCode],
        skipped: Container[str],
        earlier: Snapshot | None,
        seconds: float,
    ) -> None:
        """The `skipped` paths are left out. Reading tables that `earlier` has not read may take `seconds`."""
        self.readings: dict[str, Reading] = {}
        #: By path, the file that an open handle reads.
        self.files: dict[str, str] = {}
        #: The files behind the handles and memory maps that decoding reads, each with the path of what holds it.
        self._held: list[tuple[str, str]] = []
        #: The functions behind the values that `functools` memoizes.
        self.memoized: list[Any] = []
        self.generators = generators.Held()
        self._root, self._skipped = root, skipped
        self._counters = set() if earlier is None else earlier.code.counted - earlier.code.names
        self._poll = Poll()
        self._seen: dict[int, _Value] = {}
        #: By path, how often None has come since the last value.
        self._gaps: collections.Counter[str] = collections.Counter()
        self._functions_seen: set[types.FunctionType] = set()
        self._code: dict[Any, None] = {}
        self._instances: list[tuple[str, type]] = []
        self._written: dict[str, Role] = {}
        self._table_sources: list[_Value] = []
        self._unread: list[_Value] = []
        #: What is not looked into, but for the generators that it may hold.
        self._opaque: list[Any] = []
        self.code = self._walk_what_is_read(find_code)
        # The rest matters only if it is read in some way that the code does not show, so a glance will do.
        self._walk([each._replace(role=Role.UNREAD, name=None) for each in self._unread], _MOST_UNREAD_VALUES)
        self._settle_roles()
        self.tables = self._read_tables({} if earlier is None else earlier.tables, time.monotonic() + seconds)
        self._quick_tables, self.slow_tables = schedule.split_off_quick(self.tables.values())
        self._poll.include(self.code.poll)
        self.generators.add_hidden_in(self._opaque)
        del self._seen, self._unread, self._table_sources, self._opaque

    def holds(self) -> bool:
        """Whether a new snapshot would find the same, but for the slow tables. False alarms are harmless."""
        for table in self._quick_tables:
            if not table.check():
                return False
        return self._poll.holds()

    def _walk_what_is_read(self, find_code: Callable[[list[Any]], ReachedCode]) -> ReachedCode:
        """Objects bring code, and code mentions more attributes and variables. Go on until neither grows."""
        self.code = find_code([])
        walked: set[tuple[str, int]] = set()
        pending = [_Value("", self._root(), Role.READ)]
        while True:
            self._walk(pending)
            self.code = find_code(list(self._code))
            waiting, self._unread, pending = self._unread, [], []
            for each in waiting:
                is_read = roles.role_of_name(self.code, each.name or "") is Role.READ
                (pending if is_read else self._unread).append(each)
            for label, values in self.code.variables.items():
                pending += [_Value(label, each, Role.READ, label) for each in values if (label, id(each)) not in walked]
                walked.update((label, id(each)) for each in values)
            if not pending:
                self._unread = [
                    each for each in self._unread if roles.role_of_name(self.code, each.name or "") is Role.UNREAD
                ]
                return self.code

    def _walk(self, roots: list[_Value], most: int | None = None) -> None:
        pending = collections.deque(roots)
        for _ in itertools.repeat(None) if most is None else range(most):
            if not pending:
                return
            item = pending.popleft()
            if item.path in self._skipped:
                self._opaque.append(item.value)
            elif item.name is not None and roles.role_of_name(self.code, item.name) is not Role.READ:
                self._unread.append(item)
            else:
                pending.extend(self._look_or_glance_at(item))

    def _look_or_glance_at(self, item: _Value) -> list[_Value]:
        """An object that raises when it is looked at still shows its class and its plain attributes."""
        try:
            return self._look_at(item)
        except Exception:
            self._note(item, type(item.value).__qualname__)
            self._seen[id(item.value)] = item
            return self._members(item)

    def _reading(self, item: _Value) -> Reading:
        reading = self.readings.setdefault(item.path, Reading(item.role, variable=item.variable))
        reading.role = min(reading.role, item.role)
        if item.path in self._gaps:
            reading.link(self._gaps.pop(item.path))
        return reading

    def _note(self, item: _Value, fact: object, *, is_empty: bool = False) -> Reading:
        reading = self._reading(item)
        text = ascii(fact).replace("<class '__mp_main__.", "<class '__main__.")
        reading.notes = xxh3_64_intdigest(text.encode(), reading.notes)
        reading.is_empty &= is_empty
        return reading

    def _look_at(self, item: _Value) -> list[_Value]:
        """Note what a value is, and return its members."""
        if type(item.value) is Hook:
            item = item._replace(value=item.value.__wrapped__)
        value, cls = item.value, type(item.value)
        if value is None or origins.is_sealed(value):
            self._gaps[item.path] += 1
            return []
        if issubclass(cls, SCALARS):
            self._note(item, hex(value) if cls is int else value)
            if isinstance(value, type):
                self._note_code(item, value)
            return []
        if issubclass(cls, generators.GENERATOR_TYPES):
            self.generators.add(value, item.holder, is_read=item.role is not Role.UNREAD)
            return []
        if item.role is Role.READ and (file := origins.data_file_of(value)) is not None:
            self._held.append((item.path, file))
        if origins.is_handle(value):
            return self._handle(item)
        if id(value) in self._seen and cls is not types.FunctionType:
            reading = self._reading(item)
            reading.link(self._seen[id(value)].path)
            reading.has_alias = True
            return []
        if not issubclass(cls, tuple):
            self._seen[id(value)] = item
        if issubclass(cls, _CONTAINERS):
            return self._container(item) + ([] if cls in _CONTAINERS else self._members(item))
        if issubclass(cls, (np.ndarray, torch.Tensor)) or tables.is_frame(value):
            self._array(item)
            return []
        if cls is types.MethodType:
            return [item.holding(released.without_our_layer(value.__func__)), item.holding(value.__self__)]
        if issubclass(cls, functools.partial):
            return [item.holding(value.func), item.holding(value.args), item.holding(value.keywords)]
        if cls is types.FunctionType:
            return self._function(item)
        self._note(item, (cls.__qualname__, isinstance(value, types.BuiltinFunctionType) and value.__name__))
        if issubclass(cls, types.ModuleType):
            self._note_code(item, value)
            return []
        if issubclass(cls, types.BuiltinFunctionType):
            self._opaque.append(value)
            return [item.holding(value.__self__)] if isinstance(value.__self__, (str, bytes, *_CONTAINERS)) else []
        if origins.is_memoized(value):
            # Not a bound method, which would keep the dataset alive.
            self.memoized.append(getattr(value.__wrapped__, "__func__", value.__wrapped__))
        if (functions := origins.functions_in(value)) and not origins.is_users_class(cls):
            return [item.holding(origins.own_dict(value).get("__wrapped__") or functions)]
        if not origins.is_users_class(cls) and not attributes(value):
            self._table_sources.append(item)
        return self._members(item)

    def _note_code(self, item: _Value, code: Any) -> None:
        # What a variable holds has been reached already, and by the rules for code that is only named.
        if item.role is not Role.UNREAD and item.variable != item.path:
            self._code[code] = None

    def _members(self, item: _Value) -> list[_Value]:
        value, cls, state = item.value, type(item.value), origins.own_dict(item.value)
        if item.role is not Role.UNREAD:
            self._code[cls] = None
            self._instances.append((item.path, cls))
        if origins.is_users_class(cls):
            # IPython's autoreload gives old objects the new class. The root must not be kept alive.
            self._poll.same(_class_of, self._root if value is self._root() else lambda: value)
        is_ours = released.is_ours(cls.__module__)
        names = ["dataset", "transform"] if is_ours else list(attributes(value))
        watched = [name for name in names if name in state and not self._is_left_out(item.path, name)]
        if len(watched) == len(state):
            self._poll.items(state.values())
        else:
            self._poll.size(state)
            for name in watched:
                self._poll.same(state.get, name)
        members = attributes(value)
        for name in members.keys() - state.keys():
            members[name] = self._poll.same(getattr, value, name)
        if is_ours:
            return [item.holding(members.get(name), name) for name in names]
        names = [name for name in names if not _repeats_the_default(cls, name, members.get(name))]
        for name in names:
            if members.get(name) is None and _default_of(cls, name) is not None:
                members[name] = "None, in place of what its class has"
        return [item.holding(members.get(name), str(name))._replace(name=str(name), holder=value) for name in names]

    def _is_left_out(self, path: str, name: str) -> bool:
        """What decoding writes for every sample is not polled, or each would cost a new snapshot."""
        return joined(path, str(name)) in self._skipped or name in self._counters

    def _function(self, item: _Value) -> list[_Value]:
        function = item.value
        if released.is_ours(function.__globals__.get("__name__")):
            self._note(item, function.__qualname__)
            return []
        self._note_code(item, function)
        summary = bytecode.summarize(function.__code__)
        self._note(item, summary.digest)
        # A function that a second path leads to is noted there too, but its closure, which may hold it, is not.
        if function in self._functions_seen:
            return []
        self._functions_seen.add(function)
        members = [item.holding(function.__defaults__), item.holding(function.__kwdefaults__)]
        if not origins.is_users(function.__globals__):
            self._opaque.append(function)
            return [members[0], item.holding(vars(function).get("__wrapped__"))]
        self._poll.same(getattr, function, "__defaults__")
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name in summary.variables and joined(item.path, f"<{name}>") not in self._skipped:
                members.append(item.holding(self._poll.same(_contents_of, cell), f"<{name}>"))
        self._written.update(
            (joined(item.path, path), role) for path, role in roles.written_in_closure(function).items()
        )
        return members

    def _container(self, item: _Value) -> list[_Value]:
        value = item.value
        # The methods of the base class, because those of a subclass are the user's code.
        base: Any = next(base for base in _CONTAINERS if isinstance(value, base))
        size = base.__len__(value)
        rows = dict.values(value) if base is dict else value
        first = list(itertools.islice(rows if base is dict else base.__iter__(value), _ROWS_PROBED))
        is_concatenation = bool(first) and isinstance(first[0], torch.utils.data.Dataset)
        is_small = size <= (_LONGEST_DICT if base is dict else _LONGEST_LIST) or is_concatenation
        reading = self._note(item, size, is_empty=not size)
        if size > 4 and not (base is dict and is_small):
            reading.collections.append(value)
        if not is_small:
            self._table(item, first)
            return []
        if base is dict:
            self._poll.items(dict.keys(value))
            self._poll.items(rows)
            return [item.holding(each) for each in (*dict.keys(value), *rows)]
        if base in (list, set):
            self._poll.items(value if type(value) is base else _BaseView(base, value))
        items = list(base.__iter__(value))
        return [item.holding(each) for each in (sorted(map(ascii, items)) if base in (set, frozenset) else items)]

    def _table(self, item: _Value, first_rows: list[Any]) -> None:
        self._table_sources.append(item)
        self._opaque.append(first_rows)
        self.generators.are_too_many |= item.role is Role.READ and isinstance(first_rows[0], generators.GENERATOR_TYPES)
        # The types of a few rows show a change such as from 1 to 1.0, which comparing them would miss.
        self._note(item, [type(row).__qualname__ for row in first_rows])
        if type(item.value) is list:
            self._poll.same(list.__getitem__, item.value, 0)
        for row in first_rows:
            if isinstance(row, types.FunctionType) or attributes(row):
                self._note_code(item._replace(variable=None), row if isinstance(row, types.FunctionType) else type(row))

    def _array(self, item: _Value) -> None:
        value = item.value
        if torch.nn.parameter.is_lazy(value) or (getattr(type(value), "is_nested", None) and value.is_nested):
            return
        reading = self._note(item, tuple(value.shape), is_empty=0 in value.shape)
        if np.prod(value.shape) > 4:
            reading.collections.append(value)
        self._table_sources.append(item)

    def _handle(self, item: _Value) -> list[_Value]:
        """Of all handles, only shared memory holds state. An open file stands for its name."""
        self._opaque.append(item.value)
        state = origins.own_dict(item.value)
        inner = state.get("_obj", state.get("_buf", item.value))
        if isinstance(inner, ctypes._SimpleCData):
            self._note(item, self._poll.equal(getattr, inner, "value")).is_shared = True
        elif isinstance(inner, (ctypes.Array, ctypes.Structure, memoryview, *tables.PROXIES)):
            self._note(item, type(inner).__qualname__).is_shared = True
            self._table_sources.append(item.holding(inner))
        elif "shm" in state:
            return [item.holding(state["shm"])]
        elif item.role is Role.READ and (name := origins.file_behind(item.value)) is not None:
            self.files.setdefault(item.path, name)
        return []

    def _settle_roles(self) -> None:
        written = self._written
        written.update(roles.written_variables(self.code))
        in_instances = functools.cache(functools.partial(roles.written_in_instances, self.code))
        for path, cls in self._instances:
            written.update((joined(path, inner), role) for inner, role in in_instances(cls).items())
        # A write inside a table or a shared value is an edit of the whole.
        wholes = {item.path for item in self._table_sources} | {p for p, r in self.readings.items() if r.is_shared}
        for path, role in list(written.items()):
            for whole in wholes.intersection(_prefixes(path)[:-1]):
                written[whole] = max(role, Role.EDITED)
        for path, reading in self.readings.items():
            reading.role = max(reading.role, self.written_role(path))

    def held_files(self) -> list[str]:
        """Those that decoding reads and does not write."""
        return [file for path, file in self._held if self.written_role(path) is not Role.EDITED]

    def written_role(self, path: str) -> Role:
        return max((self._written.get(each, Role.READ) for each in _prefixes(path)), default=Role.READ)

    def _read_tables(self, earlier: dict[int, Table], deadline: float) -> dict[int, Table]:
        hasher = tables.RowHasher(self._ignored_in_rows)
        found: dict[int, Table] = {}
        for item in self._table_sources:
            reading = self.readings[item.path]
            if reading.role is Role.UNREAD:
                continue
            try:
                marks = self._poll.equal(tables.marks_of, item.value) if tables.marks_of(item.value) else ()
                table = earlier.get(id(item.value))
                if table is None or table.is_stale or table.marks != marks:
                    table = tables.table_of(item.value, hasher, deadline)
                table.is_shared = tables.is_shared(item.value)
            except ValueError:  # its memory has been released
                continue
            found[id(item.value)] = table
            reading.tables.append(table)
            reading.is_shared |= table.is_shared
        return found

    def _ignored_in_rows(self, cls: type) -> set[str]:
        written = {path.partition(".")[0] for path in roles.written_in_instances(self.code, cls)}
        return written | (self.code.counted - self.code.names)


def _prefixes(path: str) -> list[str]:
    return list(itertools.accumulate(path.split("."), joined))


def _default_of(cls: type, name: str) -> object:
    default = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    return None if hasattr(type(default), "__get__") else default


def _repeats_the_default(cls: type, name: str, value: object) -> bool:
    """Setting an attribute to what its class already has changes nothing."""
    default = _default_of(cls, name)
    return type(value) in (bool, int, float, str) and type(default) is type(value) and default == value


def _class_of(reference: Callable[[], object]) -> type:
    return type(reference())


def _contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


class _BaseView(Collection[Any]):
    """The items of a subclass of list or set, without calling its own methods."""

    def __init__(self, base: Any, container: Any) -> None:
        self._base, self._container = base, container

    def __len__(self) -> int:
        return int(self._base.__len__(self._container))

    def __iter__(self) -> Iterator[Any]:
        yield from self._base.__iter__(self._container)

    def __contains__(self, item: object) -> bool:
        return bool(self._base.__contains__(self._container, item))
