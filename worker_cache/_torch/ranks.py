"""This process's place among the ranks of a job."""

from __future__ import annotations

import os

import torch.distributed as dist


def from_environment(*pairs: tuple[str, str]) -> tuple[int, int] | None:
    """The first pair of variables that are both set, as numbers."""
    for names in pairs:
        first, second = (os.environ.get(name, "") for name in names)
        if first.isdigit() and second.isdigit():
            return int(first), int(second)
    return None


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world() -> tuple[int, int] | None:
    """From the process group, or else from the launcher's variables. None if there is neither."""
    if in_process_group():
        return dist.get_rank(), dist.get_world_size()
    return from_environment(
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    )
