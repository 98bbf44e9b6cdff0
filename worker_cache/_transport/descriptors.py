"""What starting workers costs in open files."""

from __future__ import annotations

import gc

from worker_cache._errors import LoaderError
from worker_cache._records import open_folders
from worker_cache._system import limits

#: In the parent: both ends of the worker's index queue, and two pipes to watch its life.
PER_WORKER = 4
#: The result queue, and what starting a process or receiving a batch opens for a moment.
PER_ITERATOR = 6
#: A forked worker has all of the parent's, and then opens its slots, its cache and the dataset's files.
_IN_WORKER = 14
_SPARE = 256


def ensure_room_for(workers: int) -> None:
    """Raise the soft limit on open files if these workers need it. Raise LoaderError if that is not enough."""
    own = PER_ITERATOR + _IN_WORKER + PER_WORKER * workers
    soft, hard = limits.file_limits()
    if limits.open_files() + own <= soft:
        return
    gc.collect()  # an abandoned iterator may be waiting in a cycle
    open_folders.close_down_to(hard - own)
    already = limits.open_files()
    if already + own <= hard:
        limits.raise_file_limit(already + own + _SPARE)
        return
    fit = max((hard - already - PER_ITERATOR - _IN_WORKER) // PER_WORKER, 0)
    raise LoaderError(
        f"{workers} workers need {already + own} open files, counting the {already} that this process has, and the "
        f"hard limit is {hard}. Use num_workers={fit}, or raise the limit (ulimit -Hn; in Docker, --ulimit nofile=)."
    )
