"""Resumes a replayed stream, whose workers take turns to deliver a batch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from worker_cache._datasets.iterable import CachedIterableDataset
from worker_cache._loader import resuming
from worker_cache._loader.bookmark import Bookmark
from worker_cache._streams.cursor import Cursor
from worker_cache._transport.workers import StandIn


class StreamStart(NamedTuple):
    """How the first epoch after a resume is read."""

    #: Those of the saved loader, because the recordings are theirs.
    workers: int
    cursor: Cursor
    position: int = 0
    #: The workers skip whole rounds. These batches, of the round that was broken off, are read again and dropped.
    repeated: int = 0


class ResumedStream(StandIn):
    def __init__(self, dataset: Any, cursor: Cursor) -> None:
        super().__init__(dataset)
        self._cursor = cursor

    def __iter__(self) -> Iterator[Any]:
        self.dataset.load_state_dict(self._cursor.as_state())
        samples: Iterator[Any] = iter(self.dataset)
        return samples


def resumed(loader: DataLoader[Any], mark: Bookmark) -> tuple[Bookmark, StreamStart | None]:
    """Where the stream really goes on, and how."""
    start = _stream_start(loader, mark)
    if start is None:
        return dataclasses.replace(mark, position=0), None
    has_ended = mark.position > start.position
    return resuming.next_epoch(loader, mark) if has_ended else mark, start


def _stream_start(loader: DataLoader[Any], mark: Bookmark) -> StreamStart | None:
    """None for a stream that has to start again."""
    stream = loader.dataset
    if not isinstance(stream, CachedIterableDataset) or mark.stream is None:
        return _start_again(mark, f"{type(stream).__name__} is a stream with no recording. Use CachedIterableDataset.")
    fields = dict(mark.stream)
    workers, cursor = fields.pop("workers"), Cursor(**fields)
    next_pass = StreamStart(loader.num_workers, Cursor(epoch=cursor.epoch))
    if not mark.position:
        return next_pass
    lengths = stream.__recorded_lengths__(workers)
    if lengths is None:
        return _start_again(mark, "the stream has not been recorded to its end. Only a replay can be resumed.")
    size = loader.batch_size or 1
    batches = [length // size if loader.drop_last else math.ceil(length / size) for length in lengths]
    if mark.position >= sum(batches):
        return next_pass
    rounds, repeated = _rounds(batches, mark.position)
    cursor = dataclasses.replace(cursor, has_begun=True, served=rounds * size)
    return StreamStart(workers or min(loader.num_workers, 1), cursor, mark.position, repeated)


def _rounds(batches: list[int], position: int) -> tuple[int, int]:
    """The whole rounds in this many batches, and the batches left over. A worker that has ended is passed over."""
    rounds = 0
    for ended, count in enumerate(sorted(batches)):
        workers = len(batches) - ended
        more = min(count - rounds, position // workers)
        rounds += more
        position -= more * workers
        if rounds < count:
            break
    return rounds, position


def _start_again(mark: Bookmark, why: str) -> StreamStart | None:
    if mark.position:
        resuming.warn(f"The loader cannot resume at batch {mark.position}, and starts its epoch again, because {why}")
    return None
