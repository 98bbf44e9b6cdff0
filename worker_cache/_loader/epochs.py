"""The epoch numbers that samplers keep, and that a training loop announces through `set_epoch`."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from worker_cache._loader.draws import samplers_of
from worker_cache._reflection import origins

_NAMES = ("epoch", "current_epoch", "cur_epoch")


class Announcements:
    """Serves as `set_epoch` of a sampler that has none, and changes nothing but its own number.

    Lightning calls `set_epoch` wherever it finds one. Nothing else tells a resumed loader that the saved epoch was
    ended early, as by `limit_train_batches`, and that the next has begun.
    """

    def __init__(self) -> None:
        self.epoch = 0

    def __call__(self, epoch: int) -> None:
        self.epoch = int(epoch)


def listen_for_announcements(loader: DataLoader[Any]) -> None:
    state = origins.own_dict(loader.sampler)
    if state and isinstance(state, dict) and not hasattr(loader.sampler, "set_epoch"):
        state["set_epoch"] = Announcements()


class Counter(NamedTuple):
    holder: Any
    name: str
    #: Whether the loop sets it. Otherwise the sampler counts by itself.
    is_announced: bool

    def get(self) -> int:
        return int(getattr(self.holder, self.name))

    def set(self, epoch: int) -> None:
        setattr(self.holder, self.name, epoch)


def counters_of(loader: DataLoader[Any]) -> list[Counter]:
    """Those that a sampler's order may depend on."""
    return [
        Counter(sampler, name, has_set_epoch(sampler))
        for sampler in samplers_of(loader)
        for name, value in origins.own_dict(sampler).items()
        if type(value) is int and name.lstrip("_") in _NAMES
    ]


def has_set_epoch(sampler: Any) -> bool:
    return hasattr(type(sampler), "set_epoch")


def announced_counters(loader: DataLoader[Any]) -> list[Counter]:
    ours = getattr(loader.sampler, "set_epoch", None)
    own = [counter for counter in counters_of(loader) if counter.is_announced]
    return own or ([Counter(ours, "epoch", True)] if isinstance(ours, Announcements) else [])


def numbers(counters: list[Counter]) -> list[int]:
    return [counter.get() for counter in counters]
