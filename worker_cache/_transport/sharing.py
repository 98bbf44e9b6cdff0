"""Under torch's own loader: moves a worker to the `file_system` strategy before descriptors run out, and only then.

By default every tensor storage on its way costs a descriptor in the worker, and then one in the parent for as long
as it is kept. `file_system` costs none, but can leak shared memory and helper processes.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import get_worker_info

from worker_cache._system import files, limits
from worker_cache._system.messages import log
from worker_cache._torch import loaders
from worker_cache._transport import metadata

STRATEGIES = ("auto", "file_system", None)

_STORAGES_BETWEEN_LOOKS = 4
_settled_pid = 0


def headroom(limit: int) -> int:
    """Descriptors to leave for the trainer's own files and for the next epoch's workers."""
    return max(limit // 4, 32)


def disable_guard() -> None:
    """Keep `guard_worker` from acting in this worker, as when its batches travel through the arena."""
    global _settled_pid
    _settled_pid = os.getpid()


def guard_worker(strategy: str | None) -> None:
    """Call this on every read. It acts once, in a worker."""
    if strategy is None or _settled_pid == os.getpid() or (info := get_worker_info()) is None:
        return
    disable_guard()
    if strategy == "file_system":
        _use_file_system()
    # A dataset cannot know what the collate function will make, so count at the two places where storages are shared.
    accountant = _Accountant(info.num_workers)
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    for cls in (torch.UntypedStorage, torch.TypedStorage):
        if cls in reducers:
            reducers[cls] = accountant.before(reducers[cls])
    if metadata.send_by_value(reducers):
        loaders.replace_stacking(lambda rule: metadata.keeping_fields_private(accountant.before(rule)))
    else:
        loaders.replace_stacking(accountant.before)


def _use_file_system() -> None:
    # The strategy starts a helper that outlives this worker. If that inherited the pipe whose closing tells the parent
    # of our exit, the parent would wait five seconds for each spawned worker.
    files.keep_pipes_from_programs()
    torch.multiprocessing.set_sharing_strategy("file_system")


class _Accountant:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._parent = getattr(multiprocessing.parent_process(), "pid", None) or os.getppid()
        self._at_start = limits.open_files()
        self._calls = 0
        self._done = torch.multiprocessing.get_sharing_strategy() == "file_system"

    def before(self, share: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            if not self._done and self._calls % _STORAGES_BETWEEN_LOOKS == 0:
                self._look()
            self._calls += 1
            return share(*args, **kwargs)

        return counted

    def _look(self) -> None:
        own, own_limit = limits.open_files(), limits.file_limits()[0]
        parent, parent_limit = 0, own_limit
        with contextlib.suppress(OSError):
            parent, parent_limit = limits.open_files(self._parent), limits.file_limits(self._parent)[0]
        # What we hold beyond our start is on its way to the parent, and the other workers will have sent as much.
        coming = self._workers * (max(own - self._at_start, 0) + _STORAGES_BETWEEN_LOOKS)
        if own + headroom(own_limit) > own_limit or parent + coming + headroom(parent_limit) > parent_limit:
            self._done = True
            _use_file_system()
            log.info(
                "worker %d switched to the file_system sharing strategy: it has %d of %d files open, "
                "and its parent has %d of %d, with up to %d more on the way",
                *(os.getpid(), own, own_limit, parent, parent_limit, coming),
            )
