"""A loader's place in its epoch, as `state_dict` gives it."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from worker_cache._batching import seeds
from worker_cache._compat.pickles import LATER_BOOKMARK_FIELDS
from worker_cache._loader.draws import States, samplers_of
from worker_cache._loader.epochs import counters_of, numbers
from worker_cache._torch.datasets import length_of

_VERSION_KEY, _VERSION = "worker_cache", 1
#: The fields that have another name in a saved state.
_SAVED_AS = {"generator_states": "moments"}
#: An epoch's order may be drawn at any of three stages: in `iter(loader)`, in `iter(sampler)`, or for the first batch.
EPOCH, START, FIRST_DRAW = "epoch", "start", "first draw"
#: The generators as they were when the state was saved.
SAVED = "saved"


@dataclasses.dataclass
class Bookmark:
    """It holds no indices. A resumed loader has its sampler draw them again, from the same states."""

    #: What the position is counted in.
    sizes: dict[str, int | None]
    rank: int
    #: Batches that the loop has received.
    position: int = 0
    #: Whether it was made after an epoch's last batch, and so stands at the start of the next.
    follows_an_epoch: bool = False
    #: For each stage, the states of the generators just before it.
    generator_states: dict[str, States] = dataclasses.field(default_factory=dict)
    #: The samplers' epoch numbers when the epoch began, and those that the loop had announced when this was saved.
    sampler_epochs: list[int] = dataclasses.field(default_factory=list)
    announced_epochs: list[int] = dataclasses.field(default_factory=list)
    #: A digest of the indices of the last batch received, which shows whether the sampler has repeated itself.
    last_batch: str = ""
    is_in_order: bool = True
    #: For fused steps: the epochs before this one, and its seed if it has begun.
    epochs: int = 0
    epoch_seed: int | None = None
    #: For a cached stream, the number of workers and their cursor.
    stream: dict[str, Any] | None = None
    #: The samplers' epoch numbers when this was saved.
    saved_sampler_epochs: list[int] = dataclasses.field(default_factory=list)
    #: Whether the loader had no workers, so that its random steps drew from the program's generators.
    is_inline: bool = False
    is_persistent: bool = False
    #: Whether persistent workers have their seeds from an earlier epoch, so that this one draws none.
    keeps_seeds: bool = False
    #: Whether another rank has saved it.
    is_borrowed: bool = False

    @classmethod
    def at_the_start(cls, loader: DataLoader[Any]) -> Bookmark:
        return cls(
            sizes_of(loader),
            seeds.rank(),
            sampler_epochs=numbers(counters_of(loader)),
            is_inline=not loader.num_workers,
            is_persistent=bool(loader.persistent_workers and loader.num_workers),
        )

    def at_the_next_epoch(self, *, is_distributed: bool) -> Bookmark:
        """Where the loader would be if its epoch ended here."""
        saved = self.generator_states.get(SAVED, {})
        return dataclasses.replace(
            self,
            position=0,
            follows_an_epoch=True,
            # torch starts the sampler twice for new workers, and only once for those that go on.
            generator_states={EPOCH: saved, START: saved if self.is_persistent else {}},
            sampler_epochs=self.saved_sampler_epochs,
            last_batch="",
            epochs=self.epochs + 1 if self.is_persistent or is_distributed else 0,
            epoch_seed=None,
            keeps_seeds=self.is_persistent,
        )

    def as_dict(self) -> dict[str, Any]:
        fields = {_SAVED_AS.get(name, name): value for name, value in dataclasses.asdict(self).items()}
        return {_VERSION_KEY: _VERSION, **fields}

    @classmethod
    def from_dict(cls, state: Any) -> Bookmark:
        if not isinstance(state, Mapping) or _VERSION_KEY not in state:
            raise ValueError("this is not the state of a worker_cache.DataLoader. Pass what its state_dict() returned.")
        if state[_VERSION_KEY] != _VERSION:
            raise ValueError("this loader state was saved by a later worker_cache. Upgrade worker-cache.")
        state = {**LATER_BOOKMARK_FIELDS, **state}
        try:
            return cls(*(copy.deepcopy(state[_SAVED_AS.get(each.name, each.name)]) for each in dataclasses.fields(cls)))
        except KeyError as error:
            raise ValueError(f"this loader state lacks {error}. Pass all that state_dict() returned.") from None

    def difference_from(self, loader: DataLoader[Any]) -> str | None:
        for name, own in sizes_of(loader).items():
            if self.sizes[name] != own:
                return f"the state was saved with a {name} of {self.sizes[name]}, and this loader has {own}"
        return None


def sizes_of(loader: DataLoader[Any]) -> dict[str, int | None]:
    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    replicas = (getattr(sampler, "num_replicas", None) for sampler in samplers_of(loader))
    return {
        "dataset length": length_of(loader.dataset),
        "batch size": batch_size if type(batch_size) is int else None,
        "number of ranks": next((count for count in replicas if type(count) is int), 1),
    }
