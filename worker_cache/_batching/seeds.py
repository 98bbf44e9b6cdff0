"""The seeds of fused steps. Each holds the rank, because ranks are often seeded alike."""

from __future__ import annotations

import random

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from worker_cache._torch import ranks


def mixed(*numbers: int) -> int:
    return xxh3_64_intdigest(ascii(numbers).encode())


def rank() -> int:
    found = ranks.rank_and_world()
    return 0 if found is None else found[0]


def drawn() -> int:
    """For a read outside our loader. torch's generator decides, as it does for torchvision's own steps."""
    return mixed(int(torch.randint(1 << 62, (), device="cpu")), rank())


def peeked(generator: torch.Generator | None) -> int:
    """A number that follows from the generator's state, which stays as it is."""
    return xxh3_64_intdigest((generator or torch.default_generator).get_state().numpy().data)


def seed_global_generators(seed: int) -> None:
    """In a worker, so that the other steps of a batch do not depend on the batches before it."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
