"""How a stream is kept: a cache of its own for each rank and worker, with a mark that says it reached the end."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from worker_cache._errors import DamageError
from worker_cache._records.disk import record
from worker_cache._records.stores.protocol import Store

END = b"\xff" * 16
_ORIGIN = struct.Struct("<QQ")


class Shard(NamedTuple):
    rank: int
    ranks: int
    worker: int
    workers: int

    @property
    def name(self) -> str:
        return f"rank{self.rank}of{self.ranks}-worker{self.worker}of{self.workers}"

    @classmethod
    def named(cls, name: str) -> Shard:
        return cls(*map(int, name.removeprefix("rank").replace("-worker", "of").split("of")))

    def siblings(self) -> list[Shard]:
        """The shards of all of this rank's workers."""
        return [self._replace(worker=worker) for worker in range(self.workers)]


class Ending(NamedTuple):
    #: Stands for one pass over the stream. Recordings of different passes may overlap, so they are never mixed.
    pass_id: int
    samples: int
    #: Digests of how the stream had been changed since its wrapping, and of its `source_files`.
    state: int
    files: int
    #: The packed list of the files that it was seen to read.
    sources: bytes


def end_mark(seed: int, ending: Ending) -> bytearray:
    return record.pack(
        END,
        b"",
        [],
        seed=seed,
        stamp=ending.samples,
        writer=ending.pass_id,
        label=_ORIGIN.pack(ending.state, ending.files),
        method=None,
        sources=ending.sources,
    )[0]


def read_ending(store: Store, seed: int) -> Ending | None:
    """None for a recording that was cut short. Raises DamageError."""
    raw = store.read([END])[0]
    if raw is None:
        return None
    mark = record.parse(raw, END, seed)
    if len(store.dense_keys()) != mark.stamp or len(mark.label) != _ORIGIN.size:
        raise DamageError("a recording has lost samples")
    state, files = _ORIGIN.unpack(mark.label)
    return Ending(mark.writer, mark.stamp, state, files, mark.sources)


def common_pass_id(endings: Iterable[Ending | None]) -> int:
    """The pass that all of these recordings are whole in, or 0."""
    pass_ids = {ending.pass_id if ending else 0 for ending in endings}
    return pass_ids.pop() if len(pass_ids) == 1 else 0


def any_whole(endings: Mapping[Shard, Ending | None]) -> bool:
    """Whether all the workers of some rank and worker count are whole in one pass."""
    return any(common_pass_id(map(endings.get, shard.siblings())) for shard in endings)
