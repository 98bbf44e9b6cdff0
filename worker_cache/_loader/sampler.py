"""NodeLocalSampler."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator, Sized

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from worker_cache._datasets import ranks


class NodeLocalSampler(DistributedSampler[int]):
    """Gives each node a fixed share of the data, so that it decodes and stores only that share.

    The share is a random choice by `seed`. Within it, samples are shuffled and dealt to the node's ranks anew each
    epoch: call `set_epoch`, as for a `DistributedSampler`. Every rank gets the same number of samples, by repeating
    a few or, with `drop_last`, by leaving a few out.

    Attributes:
        indices: This node's share, in order, for `warm(indices=...)`.
    """

    def __init__(self, dataset: Sized, *, shuffle: bool = True, seed: int = 0, drop_last: bool = False) -> None:
        rank, world = ranks.rank_and_world() or (0, 1)
        super().__init__(dataset, world, rank, shuffle, seed, drop_last)  # type: ignore[arg-type]
        self._local_rank, self._local_size, self._first = _place_on_node(rank, world)
        size = len(dataset)
        order = self._order(size, 0) if shuffle else np.arange(size)
        start, stop = (size * edge // world for edge in (self._first, self._first + self._local_size))
        self._share = np.sort(order[start : max(stop, start + 1)])
        self.indices: list[int] = self._share.tolist()

    def _order(self, size: int, *stream: int) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
        seed = int(np.random.SeedSequence([self.seed % 2**64, *stream]).generate_state(1)[0])
        return torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu").numpy()

    def __iter__(self) -> Iterator[int]:
        share = self._share[self._order(len(self._share), 1, self.epoch, self._first)] if self.shuffle else self._share
        dealt = np.resize(share, self.num_samples * self._local_size)
        own: list[int] = dealt[self._local_rank :: self._local_size].tolist()
        return iter(own)


def _place_on_node(rank: int, world: int) -> tuple[int, int, int]:
    """This rank's number on its node, the node's ranks, and the ranks on the nodes before it."""
    place = ranks.from_environment(
        ("LOCAL_RANK", "LOCAL_WORLD_SIZE"), ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
    )
    if world == 1:
        return 0, 1, 0
    if place is not None and place[0] < place[1] and 0 <= rank - place[0] <= world - place[1]:
        return *place, rank - place[0]
    if not ranks.in_process_group():
        raise RuntimeError(
            "NodeLocalSampler cannot tell which ranks share a node. Launch with torchrun, set LOCAL_RANK and "
            "LOCAL_WORLD_SIZE, or create it on every rank after torch.distributed.init_process_group."
        )
    own = (os.environ.get("NODE_RANK", ""), socket.gethostname())
    nodes = [own] * world
    dist.all_gather_object(nodes, own)
    return nodes[:rank].count(own), nodes.count(own), sum(nodes.index(node) < nodes.index(own) for node in nodes)
