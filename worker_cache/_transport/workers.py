"""torch's worker iterator, with room made for it beforehand and its failures explained."""

from __future__ import annotations

import copy
import os
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from worker_cache._cache import run
from worker_cache._errors import LoaderError
from worker_cache._system.semaphores import unlink_semaphores
from worker_cache._transport.arena import Inbox
from worker_cache._transport.collate import prepare_worker
from worker_cache._transport.descriptors import ensure_room_for

_CUDA_AFTER_FORK = ("in forked subprocess", "CUDA error: initialization error", "cudaErrorInitializationError")
_CRASH = "Native code in the dataset crashed. Run with num_workers=0 and python -X faulthandler to find it."
#: By exit code: SIGABRT, SIGSEGV, SIGKILL and SIGBUS.
_DEATHS = {
    -6: _CRASH,
    -11: _CRASH,
    -9: "That is usually the kernel, out of memory. Lower num_workers, prefetch_factor or batch_size.",
    -7: "A file that it had mapped was cut short, or /dev/shm is full (in Docker, raise --shm-size).",
}
_OTHER_DEATH = (
    "Look for its output above, or run with num_workers=0 to see the cause. Under spawn and forkserver, the dataset's "
    'class must be importable and the program must start under `if __name__ == "__main__":`.'
)


def variant_of(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A shallow copy of a loader with other attributes, including those that torch forbids setting."""
    view = copy.copy(loader)
    vars(view).update(attributes, _iterator=None)
    return view


class StandIn:
    """Base for a dataset that a worker reads in place of the user's. `get_worker_info` still shows theirs."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset


class _Start:
    def __init__(self, worker_init_fn: Callable[[int], None] | None) -> None:
        self._worker_init_fn = worker_init_fn

    def __call__(self, worker_id: int) -> None:
        info = get_worker_info()
        if info is not None and isinstance(info.dataset, StandIn):
            object.__setattr__(info, "dataset", info.dataset.dataset)
        run.relay_warnings()
        prepare_worker(os.getpid())
        ForkingPickler.register(ExceptionWrapper, _reduce_failure)
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)


def _reduce_failure(failure: ExceptionWrapper) -> tuple[Any, ...]:
    """An exception of a local class cannot be pickled, which would hang the loader. Send the nearest base that can."""
    for cls in failure.exc_type.__mro__:
        try:
            pickle.dumps(cls)
        except (pickle.PicklingError, AttributeError):
            continue
        break
    return object.__new__, (ExceptionWrapper,), {**vars(failure), "exc_type": cls}


class WorkerIterator(_MultiProcessingDataLoaderIter):
    _shutdown = True  # until torch's constructor has something to shut down

    def __init__(
        self, loader: DataLoader[Any], base_seed: int | None = None, on_indices: Callable[[Any], None] | None = None
    ) -> None:
        """`base_seed` replaces the loader's own draw. `on_indices` sees each batch of indices before a worker does."""
        ensure_room_for(loader.num_workers)
        self._seed, self._on_indices = base_seed, on_indices
        self._silent = set(range(loader.num_workers))
        try:
            super().__init__(variant_of(loader, worker_init_fn=_Start(loader.worker_init_fn)))
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            if len(getattr(self, "_workers", ())) == loader.num_workers or not hasattr(self, "_workers"):
                raise
            raise LoaderError(
                f"cannot start a worker, because its dataset, transform, collate_fn or worker_init_fn cannot be "
                f"pickled: {error}. Define functions and classes at the top level of a module in place of lambdas, "
                'open handles on first use, or pass multiprocessing_context="fork".'
            ) from error
        self._inbox: Inbox | None = Inbox(worker.pid or 0 for worker in self._workers)

    def _shutdown_workers(self) -> None:
        self._inbox = None
        super()._shutdown_workers()

    @property
    def _base_seed(self) -> Any:
        return self._seed

    @_base_seed.setter
    def _base_seed(self, drawn: Any) -> None:
        self._seed = drawn if self._seed is None else self._seed

    def __next__(self) -> Any:
        try:
            return super().__next__()
        except RuntimeError as error:
            explanation = self._explain(str(error))
            if explanation is None:
                raise
            raise LoaderError(explanation) from error
        finally:
            run.deliver_warnings()

    def _next_index(self) -> Any:
        indices = super()._next_index()  # type: ignore[no-untyped-call]
        if self._on_indices is not None:
            self._on_indices(indices)
        return indices

    def _get_data(self) -> Any:
        task, data = super()._get_data()  # type: ignore[no-untyped-call]
        if self._silent and isinstance(task, int) and task in self._task_info:
            self._silent.discard(self._task_info[task][0])
            if not self._silent:
                unlink_semaphores([self._worker_result_queue, self._workers_done_event, *self._index_queues])
        return task, data

    def _explain(self, text: str) -> str | None:
        if any(sign in text for sign in _CUDA_AFTER_FORK):
            return (
                "CUDA was used in a forked worker, where it cannot work. Keep the dataset, transform and collate_fn on "
                'the CPU and move batches in the training loop, or pass multiprocessing_context="spawn".\n\n' + text
            )
        if not text.startswith("DataLoader worker (pid"):
            return None
        codes = [worker.exitcode or 0 for worker in self._workers if str(worker.pid) in text]
        cure = next((_DEATHS[code] for code in codes if code in _DEATHS), _OTHER_DEATH)
        return f"{text.strip().rstrip('.')}. {cure}"
