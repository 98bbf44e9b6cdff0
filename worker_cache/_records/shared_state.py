"""What one cached object shares with its workers for one run: counters, what the checks have found, and warnings."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worker_cache._records.disk.recordings import Shard
from worker_cache._system import finalizers, messages
from worker_cache._system.locks import Hold
from worker_cache._system.shared_blocks import BlockAddress, SharedBlock

_states: weakref.WeakValueDictionary[BlockAddress, SharedState] = weakref.WeakValueDictionary()
_tallies: finalizers.WeakSet[Tally] = finalizers.WeakSet()
_relaying_pid = 0


class PassPlan(NamedTuple):
    """What the workers of one rank do in their current pass over a stream."""

    #: Counts the rank's passes in this run.
    number: int
    #: The same in all the workers of one pass, and usually another in the next pass.
    pass_token: object
    #: The recording to replay, or 0.
    replay: int
    may_record: bool
    joined: frozenset[int]
    #: What a shuffled replay's order follows from, as in `Cursor`.
    seed: int
    epoch: int

    def awaits(self, worker: int, pass_token: object) -> bool:
        """Whether this is the plan of the pass that a worker is about to begin."""
        return self.pass_token == pass_token and worker not in self.joined


@dataclasses.dataclass
class Facts:
    """What the processes of a run have learnt. Change them only inside `SharedState.editing`."""

    #: The states of the dataset that have a folder, in the order of their first use. Each is the digest of its changes,
    #: and has the digest of the incidental differences that it had then.
    states: dict[int, int] = dataclasses.field(default_factory=dict)
    #: By identity and changes, the variant of the cache that the run uses.
    variants: dict[tuple[str, int], int] = dataclasses.field(default_factory=dict)
    #: The identities whose caches the run has left for another.
    abandoned: set[str] = dataclasses.field(default_factory=set)
    #: By folder name, the inode of the store whose structure has been checked.
    checked_stores: dict[str, int] = dataclasses.field(default_factory=dict)

    #: By generation of a folder and state of the dataset: the verdict, and the samples that were found to match.
    verdicts: dict[object, int] = dataclasses.field(default_factory=dict)
    matches: dict[object, int] = dataclasses.field(default_factory=dict)

    #: Whether the dataset's pipelines can be cut. None until a sample has shown it.
    is_split: bool | None = None

    #: Decodes that the checks have added, and how many of them only repeated a miss.
    check_decodes: int = 0
    repeats: int = 0
    #: How many pairs of indices with one key have been found to have one sample.
    twins_compared: int = 0
    #: By the name of the user's code, how it has shown that it is random, or that its samples have no keys.
    random_code: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Whether two decodes of a sample have shown that the generators are seeded from its index.
    seeds_from_index: bool = False
    slowest_decode: float = 0.0

    #: The samples of batches that have matched single decodes, and whether batches are no longer decoded.
    batch_matches: int = 0
    are_batches_refused: bool = False
    #: Whether `warm(0)` has run a batched decoder here, such as a model on a GPU, which no worker must call.
    is_checked_in_main_process: bool = False

    #: For a dataset that runs live, the generation of the folder into which `warm` has stored all that it met.
    warmed_whole: object = None

    #: By the shard of a rank's first worker.
    plans: dict[Shard, PassPlan] = dataclasses.field(default_factory=dict)
    #: Recordings that agree with the stream, each with the state of the stream.
    trusted_recordings: set[tuple[int, object]] = dataclasses.field(default_factory=set)
    stream_too_long: bool = False

    #: The topics that have had their warning, and the warnings that workers have left for their parent to give.
    warned: set[str] = dataclasses.field(default_factory=set)
    undelivered: list[tuple[type[Warning], str]] = dataclasses.field(default_factory=list)


class SharedState:
    def __init__(self, block: SharedBlock, *, owner: int | None) -> None:
        self._block, self._owner = block, owner
        self.address = block.address
        #: Adds hits and misses to the run's totals.
        self.count = block.count
        self.area = block.area
        self._latest = (0, Facts())
        _states[self.address] = self

    @classmethod
    def start(cls, label: int = 1) -> SharedState:
        return cls(SharedBlock.create(label), owner=os.getpid())

    @classmethod
    def join(cls, address: BlockAddress) -> SharedState | None:
        """The state at `address`, or None if its run is over."""
        return _states.get(address) or cls._of(SharedBlock.join(address))

    @classmethod
    def find_in_ancestors(cls, label: int) -> SharedState | None:
        return cls._of(SharedBlock.find_in_ancestors(label))

    @classmethod
    def _of(cls, block: SharedBlock | None) -> SharedState | None:
        return None if block is None else _states.get(block.address) or cls(block, owner=None)

    def counts(self) -> tuple[int, int]:
        """The run's hits and misses."""
        for tally in _tallies.values():
            tally.hand_in()
        return self._block.counts()

    @property
    def facts(self) -> Facts:
        """The newest facts. The same object is returned until some process edits them."""
        if self._latest[0] != self._block.version:
            self._latest = self._load()
        return self._latest[1]

    def _load(self) -> tuple[int, Facts]:
        version, value = self._block.read()
        return version, pickle.loads(value) if version else Facts()

    @contextlib.contextmanager
    def editing(self) -> Iterator[Facts]:
        """A copy of the facts that replaces them when the block ends. Keep the block short, and do not nest it."""
        with self._block.editing():
            _, facts = self._load()
            yield facts
            self._block.write(pickle.dumps(facts))

    def checking(self, patience: float) -> Hold:
        """The lock that one process holds while it compares samples, and that the others wait for."""
        return self._block.holding(patience)

    def warn(self, topic: str, category: type[Warning], message: str) -> None:
        """Warn about each topic once in the run, whichever process meets it first."""
        if topic in self.facts.warned:
            return
        relay = _relaying_pid == os.getpid() != self._owner
        with self.editing() as facts:
            is_first = topic not in facts.warned
            facts.warned.add(topic)
            if is_first and relay:
                facts.undelivered.append((category, message))
        if is_first and not relay:
            messages.warn(message, category)

    def deliver_warnings(self) -> None:
        """Give the warnings that workers have passed on."""
        if not self.facts.undelivered or _relaying_pid == os.getpid():
            return
        with self.editing() as facts:
            due, facts.undelivered = facts.undelivered, []
        for category, message in due:
            messages.warn(message, category)


class Tally:
    """Counts hits for many runs at once. They reach each run's counter when this process next asks for one."""

    def __init__(self, states: list[SharedState]) -> None:
        self._hits = np.zeros(len(states), np.int64)
        self.hand_in = functools.partial(_hand_in, states, self._hits, os.getpid())
        finalizers.keep_as_long_as(self, finalizers.finalizer(self.hand_in))
        _tallies.add(self)

    def add(self, numbers: NDArray[np.int64]) -> None:
        """One hit for each of these places among the runs."""
        self._hits += np.bincount(numbers, minlength=len(self._hits))


def _hand_in(states: list[SharedState], hits: NDArray[np.int64], owner: int) -> None:
    for number in np.flatnonzero(hits).tolist() if os.getpid() == owner else ():
        count = int(hits[number])
        hits[number] -= count
        states[number].count(count, 0)


def relay_warnings() -> None:
    """Call this in a worker whose parent calls `deliver_warnings`, so that the user's filters and notebook see them."""
    global _relaying_pid
    _relaying_pid = os.getpid()


def deliver_warnings() -> None:
    for reference in _states.valuerefs():
        if (state := reference()) is not None:
            state.deliver_warnings()
