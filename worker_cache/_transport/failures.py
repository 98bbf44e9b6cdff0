"""Errors on their way from a worker to its parent, and what to tell the user about a worker that failed."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Iterable
from multiprocessing import reduction
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from worker_cache._torch import loaders

#: How two messages of torch begin.
TIMED_OUT, _WORKER_DIED = "DataLoader timed out", "DataLoader worker (pid"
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


class _Verbatim(str):
    """A KeyError shows the `repr` of its message, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


class Failure:
    """An error in a form that can be pickled, to be raised again in another process."""

    def __init__(self, error: Exception, where: str | None = None) -> None:
        """With `where`, the error is the user's own, and its traceback becomes part of the message."""
        self._class = _picklable_base(type(error))
        self._message = str(error)
        if where is not None:
            original = "".join(traceback.format_exception(error))
            self._message = f"Caught {type(error).__name__} {where}.\nOriginal {original}"

    def reraise(self) -> NoReturn:
        try:
            error = self._class(_Verbatim(self._message))
        except Exception:  # its constructor takes other arguments
            error = RuntimeError(self._message)
        raise error


def _picklable_base(cls: type) -> type:
    """The class itself, or for a local class the nearest base that can be pickled."""
    try:
        pickle.dumps(cls)
    except (pickle.PicklingError, AttributeError):
        return _picklable_base(cls.__mro__[1])
    return cls


def make_errors_picklable() -> None:
    """Call this in a worker. An error of a local class would otherwise fail in the queue, and hang the loader."""
    wrapper = loaders.error_wrapper()
    if wrapper is not None:
        reduction.ForkingPickler.register(wrapper, _reduce_wrapped_error)


def _reduce_wrapped_error(wrapped: Any) -> tuple[Any, ...]:
    return object.__new__, (type(wrapped),), {**vars(wrapped), "exc_type": _picklable_base(wrapped.exc_type)}


def explain_start(error: Exception) -> str | None:
    """Why workers could not be started, if we know better than the error says."""
    if not any(frame.f_code is reduction.dump.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
        return None
    return (
        f"cannot start a worker, because its dataset, transform, collate_fn or worker_init_fn cannot be "
        f"pickled: {error}. Define functions and classes at the top level of a module in place of lambdas, "
        'open handles on first use, or pass multiprocessing_context="fork".'
    )


def is_of_no_batch(error: Exception) -> bool:
    """Whether the error says that no batch has come. Any other takes the place of its batch."""
    return isinstance(error, RuntimeError) and str(error).startswith((TIMED_OUT, _WORKER_DIED))


def explain_batch(error: Exception, workers: Iterable[BaseProcess]) -> str | None:
    """Why a batch did not arrive, if we know better than the error says."""
    text = str(error)
    if any(sign in text for sign in _CUDA_AFTER_FORK):
        return (
            "CUDA was used in a forked worker, where it cannot work. Keep the dataset, transform and collate_fn on "
            'the CPU and move batches in the training loop, or pass multiprocessing_context="spawn".\n\n' + text
        )
    if not text.startswith(_WORKER_DIED):
        return None
    codes = [worker.exitcode or 0 for worker in workers if str(worker.pid) in text]
    cure = next((_DEATHS[code] for code in codes if code in _DEATHS), _OTHER_DEATH)
    return f"{text.strip().rstrip('.')}. {cure}"
