"""Keeps one contestant alive in a process of its own, idle until it is asked for an epoch."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from . import allocator, measure
from .augment import Augment
from .check import check_epoch
from .contestants import Entry
from .contestants.base import Data
from .workloads import Batch

# Forking from a server that has imported torch saves seconds per contestant, and each still imports only its own peer.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch"])
_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Setting:
    scenario: str  # "plain" or "augmented"
    workers: int


class ContestantError(Exception):
    """The contestant raised, died or hung."""


class Host:
    """The parent's handle: `call` runs a method of `_Guest` in the contestant's process."""

    def __init__(self) -> None:
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def call(self, method: str, *args: Any) -> Any:
        try:
            self._pipe.send((method, args))
            if not self._pipe.poll(_PATIENCE_SECONDS):
                self.close()
                raise ContestantError(f"no answer in {_PATIENCE_SECONDS} s")
            error, result = self._pipe.recv()
        except (EOFError, OSError):
            raise ContestantError("its process died") from None
        if error:
            raise ContestantError(error)
        return result

    def close(self) -> None:
        self._pipe.close()
        self._process.join(10)
        if self._process.is_alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                root = psutil.Process(self._process.pid)
                for process in (root, *root.children(recursive=True)):
                    process.kill()
            self._process.join()


class _Guest:
    def __init__(self) -> None:
        self.loaders: dict[Setting, Iterable[Batch]] = {}

    def fill(self, entry: Entry, data: Data, folder: Path) -> int:
        """Build the cache and return its bytes on disk."""
        self.data = data
        self.contestant = entry.load()(data, folder)
        allocator.settle()
        return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))

    def check(self, setting: Setting, expected: list[int]) -> None:
        """Make the setting's loader and run its untimed first epoch, compared with the source."""
        augment = Augment(pinned=True)
        loader = self.contestant.loader(setting.workers, augment if setting.scenario == "augmented" else None)
        check_epoch(loader, expected, self.data.workload)
        # Workers are re-created when augmenting, so the next epoch's see this.
        augment.pinned = False
        self.loaders[setting] = loader
        # Otherwise a full collection over the imported modules lands in some epochs and not in others.
        gc.freeze()

    def recheck(self, setting: Setting, expected: list[int]) -> None:
        check_epoch(self.loaders[setting], expected, self.data.workload)

    def time(self, setting: Setting) -> float:
        return measure.epoch_seconds(self.loaders[setting])

    def drop(self, setting: Setting) -> None:
        """Let the setting's persistent workers go."""
        loader = self.loaders.pop(setting, None)
        # litdata's loader is in a reference cycle, so deleting it would not stop them.
        if hasattr(loader, "_iterator"):
            loader._iterator = None

    def pss(self, setting: Setting) -> int:
        return measure.epoch_pss(self.loaders[setting], len(self.data.decoded) // self.data.workload.batch_size)


def _serve(pipe: Connection) -> None:
    # Standard output carries the report, and Ctrl-C is the parent's to handle.
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The quickest way to start workers, and the only one that shares an in-RAM peer's data.
    multiprocessing.set_start_method("fork", force=True)
    # A worker that held the pipe would hide this process's death from the parent.
    os.register_at_fork(after_in_child=pipe.close)
    guest = _Guest()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, args = pipe.recv()
            try:
                reply = None, getattr(guest, method)(*args)
            except Exception:
                reply = traceback.format_exc(), None
            pipe.send(reply)
