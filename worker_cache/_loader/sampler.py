"""NodeLocalSampler."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator, Sized

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from worker_cache._torch import ranks

_FREE_LAUNCHERS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_STEP_NUM_TASKS")


class NodeLocalSampler(DistributedSampler[int]):
    """Gives each node a fixed share of the data, so that it decodes and stores only that share.

    The share is a random choice by `seed`. Within it, samples are shuffled and dealt to the node's ranks anew each
    epoch: call `set_epoch`, as for a `DistributedSampler`. Every rank gets the same number of samples, by repeating
    a few or, with `drop_last`, by leaving a few out.

    Attributes:
        indices: This node's share, in order, for `warm(indices=...)`.
    """

    def __init__(self, dataset: Sized, *, shuffle: bool = True, seed: int = 0, drop_last: bool = False) -> None:
        super().__init__(dataset, 1, 0, shuffle, seed, drop_last)  # type: ignore[arg-type]
        self._take_place(*(ranks.rank_and_world() or (0, 1)))

    def _take_place(self, rank: int, world: int) -> None:
        self._local_rank, self._local_size, self._first = _place_on_node(rank, world)
        epoch = self.epoch
        super().__init__(self.dataset, world, rank, self.shuffle, self.seed, self.drop_last)
        self.epoch = epoch
        size = len(self.dataset)  # type: ignore[arg-type]
        order = self._order(size, 0) if self.shuffle else np.arange(size)
        start, stop = (size * edge // world for edge in (self._first, self._first + self._local_size))
        self._share = np.sort(order[start : max(stop, start + 1)])
        vars(self)["indices"] = self._share.tolist()

    def _catch_up(self) -> None:
        """The ranks may have been started after this was made, as by Lightning's `fit`."""
        found = ranks.rank_and_world()
        if found is not None and found != (self.rank, self.num_replicas):
            self._take_place(*found)

    @property
    def indices(self) -> list[int]:
        self._catch_up()
        indices: list[int] = vars(self)["indices"]
        return indices

    @indices.setter
    def indices(self, value: list[int]) -> None:
        vars(self)["indices"] = value

    def __len__(self) -> int:
        self._catch_up()
        return self.num_samples

    def _order(self, size: int, *stream: int) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
        seed = int(np.random.SeedSequence([self.seed % 2**64, *stream]).generate_state(1)[0])
        return torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu").numpy()

    def __iter__(self) -> Iterator[int]:
        self._catch_up()
        if (
            self.num_replicas == 1
            and ranks.rank_and_world() is None
            and os.environ.get("WORLD_SIZE", "1") not in ("", "1")
        ):
            raise RuntimeError(
                "NodeLocalSampler cannot tell this process's rank, although WORLD_SIZE is set. Set RANK too, or "
                "iterate it only after torch.distributed.init_process_group."
            )
        share = self._share[self._order(len(self._share), 1, self.epoch, self._first)] if self.shuffle else self._share
        dealt = np.resize(share, self.num_samples * self._local_size)
        own: list[int] = dealt[self._local_rank :: self._local_size].tolist()
        return iter(own)


def _place_on_node(rank: int, world: int) -> tuple[int, int, int]:
    """This rank's number on its node, the node's ranks, and the ranks on the nodes before it."""
    if world == 1:
        return 0, 1, 0
    place = ranks.from_environment(
        ("LOCAL_RANK", "LOCAL_WORLD_SIZE"), ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
    )
    is_torchrun = "GROUP_RANK" in os.environ
    if place is not None and place[1] == world:
        return rank, world, 0
    # srun and mpirun can deal ranks to nodes in any way, and do not tell a rank how they did.
    is_dealt_freely = not is_torchrun and any(name in os.environ for name in _FREE_LAUNCHERS)
    if is_dealt_freely and not ranks.in_process_group():
        return 0, 1, rank
    if place is not None and (is_torchrun or not ranks.in_process_group()):
        local_rank, local_size = place
        first = rank - local_rank
        # Nodes that could all have this size are taken to have it. Then the ranks are not consecutive.
        is_out_of_line = not is_torchrun and not world % local_size and first % local_size
        if local_rank < local_size and 0 <= first <= world - local_size and not is_out_of_line:
            return local_rank, local_size, first
    if not ranks.in_process_group():
        raise RuntimeError(
            "NodeLocalSampler cannot tell which ranks share a node. Launch with torchrun, set LOCAL_RANK and "
            "LOCAL_WORLD_SIZE with consecutive ranks on each node, or create it on every rank after "
            "torch.distributed.init_process_group."
        )
    own = (os.environ.get("NODE_RANK", ""), socket.gethostname())
    nodes = [own] * world
    dist.all_gather_object(nodes, own)
    return nodes[:rank].count(own), nodes.count(own), sum(nodes.index(node) < nodes.index(own) for node in nodes)
