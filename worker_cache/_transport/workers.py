"""torch's own workers, with room made for them beforehand, their batches in the arena and their failures explained."""

from __future__ import annotations

import multiprocessing
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from worker_cache._errors import LoaderError
from worker_cache._records import shared_state
from worker_cache._system import finalizers, interrupts
from worker_cache._system.offsets import separate_offsets
from worker_cache._system.semaphores import unlink_semaphores
from worker_cache._torch import loaders
from worker_cache._transport import failures
from worker_cache._transport.collate import Sender, prepare_worker
from worker_cache._transport.descriptors import ensure_room_for
from worker_cache._transport.inbox import Inbox

_END = object()
#: torch's iterators that a forked child has got from its parent. Dropping one would end the parent's workers.
_inherited: list[object] = []


class StandIn:
    """Base for a dataset that a worker reads in place of the user's. `get_worker_info` still shows theirs."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset


class _WorkerInit:
    def __init__(self, worker_init_fn: Callable[[int], None] | None) -> None:
        self._worker_init_fn = worker_init_fn

    def __call__(self, worker_id: int) -> None:
        info = get_worker_info()
        if info is not None and isinstance(info.dataset, StandIn):
            object.__setattr__(info, "dataset", info.dataset.dataset)
        shared_state.relay_warnings()
        prepare_worker(os.getpid())
        failures.make_errors_picklable()
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)


class _Started:
    """One start of the workers."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        others = multiprocessing.active_children()
        #: A copy for this start alone, because it keeps the iterator of persistent workers.
        self.loader: Iterable[Any] = loaders.plain_copy(loader)
        self.batches: Iterator[Any] = iter(self.loader)
        self.processes = [child for child in multiprocessing.active_children() if child not in others]
        self.inbox = Inbox(process.pid or 0 for process in self.processes)
        self.semaphores_have_names = True
        self.pid = os.getpid()
        #: Whether a call to torch has not returned. After a Ctrl-C in one, half a batch may be left in its queue.
        self.is_in_a_call = False
        channels = loaders.channels_of(self.batches)
        interrupts.defer_in_queues(channels)
        # The collector would otherwise close the queues before the workers have been told through them to end.
        finalizers.keep_as_long_as(self.batches, channels)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.is_in_a_call = True
        try:
            result = function(*arguments)
        except Exception:
            self.is_in_a_call = False
            raise
        self.is_in_a_call = False
        return result

    def end(self) -> None:
        if self.pid != os.getpid():
            _inherited.append(self.batches)
            return
        # Dropping torch's iterator runs finalizers, its own and those of its queues.
        with interrupts.Deferred():
            loaders.shut_down(self.batches)
            self.loader, self.batches, self.processes = (), iter(()), []


class Workers:
    """The workers of a loader. Each `iter` begins an epoch, with the same workers if the loader's are persistent."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loaders.plain_copy(
            loader, collate_fn=Sender(loader.collate_fn), worker_init_fn=_WorkerInit(loader.worker_init_fn)
        )
        self._started: _Started | None = None
        self._finalizer: object = None
        self._offsets = separate_offsets()

    @property
    def can_go_on(self) -> bool:
        return self._started is not None and self._started.pid == os.getpid() and not self._started.is_in_a_call

    @property
    def torchs_iterator(self) -> Iterator[Any] | None:
        return None if self._started is None else self._started.batches

    def __iter__(self) -> Iterator[Any]:
        if self._started is not None and self.can_go_on and self._loader.persistent_workers:
            self._started.call(iter, self._started.loader)
        else:
            self.close()
            self._start()
        return _Epoch(self)

    def _start(self) -> None:
        ensure_room_for(self._loader.num_workers)
        try:
            # Python drops an interrupt that strikes in any library's handler for a fork.
            with interrupts.Deferred():
                self._started = _Started(self._loader)
                self._finalizer = finalizers.finalizer(self._started.end)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            if (explanation := failures.explain_start(error)) is None:
                raise
            raise LoaderError(explanation) from error

    def next_batch(self) -> Any:
        started = self._started
        if started is None:
            raise StopIteration
        if started.pid != os.getpid():
            raise LoaderError("this epoch's workers belong to the parent process. Call iter(loader) in the child.")
        try:
            batch = started.call(next, started.batches, _END)
        except RuntimeError as error:
            if (explanation := failures.explain_batch(error, started.processes)) is None:
                raise
            raise LoaderError(explanation) from error
        finally:
            shared_state.deliver_warnings()
        if batch is _END:
            if not self._loader.persistent_workers:
                self.close()
            raise StopIteration
        # A worker that has sent a batch has opened the queues, so their names are no longer needed.
        if started.semaphores_have_names and not started.inbox.awaited:
            started.semaphores_have_names = False
            unlink_semaphores(loaders.channels_of(started.batches))
        return batch

    def close(self) -> None:
        if self._started is not None:
            self._started.end()
            self._started.inbox.close()
        self._started = self._finalizer = None


class _Epoch(Iterator[Any]):
    """Not a generator, because a loop may go on with the epoch after a batch has raised an error."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def __next__(self) -> Any:
        return self._workers.next_batch()
