"""torch's own workers, with room made for them beforehand, their batches in the arena and their failures explained."""

from __future__ import annotations

import multiprocessing
import os
import pickle
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from worker_cache._errors import LoaderError
from worker_cache._records import shared_state
from worker_cache._system.offsets import separate_offsets
from worker_cache._system.semaphores import unlink_semaphores
from worker_cache._torch import loaders
from worker_cache._transport import failures
from worker_cache._transport.collate import Sender, prepare_worker
from worker_cache._transport.descriptors import ensure_room_for
from worker_cache._transport.inbox import Inbox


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


class Workers:
    """The workers of a loader. Each `iter` begins an epoch, with the same workers if the loader's are persistent."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loaders.plain_copy(
            loader, collate_fn=Sender(loader.collate_fn), worker_init_fn=_WorkerInit(loader.worker_init_fn)
        )
        self._batches: Iterator[Any] = iter(())
        self._processes: list[BaseProcess] = []
        self._inbox: Inbox | None = None
        self._semaphores_have_names = False
        self._offsets = separate_offsets()

    def __iter__(self) -> Iterator[Any]:
        if self._processes and self._loader.persistent_workers:
            self._batches = iter(self._loader)
        else:
            self._start()
        return _Epoch(self)

    def _start(self) -> None:
        ensure_room_for(self._loader.num_workers)
        others = multiprocessing.active_children()
        try:
            self._batches = iter(self._loader)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            if (explanation := failures.explain_start(error)) is None:
                raise
            raise LoaderError(explanation) from error
        self._processes = [child for child in multiprocessing.active_children() if child not in others]
        self._inbox = Inbox(process.pid or 0 for process in self._processes)
        self._semaphores_have_names = True

    def next_batch(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            if not self._loader.persistent_workers:
                self.close()
            raise
        except RuntimeError as error:
            if (explanation := failures.explain_batch(error, self._processes)) is None:
                raise
            raise LoaderError(explanation) from error
        finally:
            shared_state.deliver_warnings()
        # A worker that has sent a batch has opened the queues, so their names are no longer needed.
        if self._semaphores_have_names and self._inbox is not None and not self._inbox.awaited:
            self._semaphores_have_names = False
            unlink_semaphores(self._batches)
        return batch

    def close(self) -> None:
        loaders.shut_down(self._batches)
        loaders.keep_iterator(self._loader, None)
        if self._inbox is not None:
            self._inbox.close()
        self._batches, self._processes, self._inbox = iter(()), [], None


class _Epoch(Iterator[Any]):
    """Not a generator, because a loop may go on with the epoch after a batch has raised an error."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def __next__(self) -> Any:
        return self._workers.next_batch()
