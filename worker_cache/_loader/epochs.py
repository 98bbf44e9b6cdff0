"""The epoch numbers that samplers keep, and that a training loop announces through `set_epoch`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Sampler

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


class _Listener:
    """Stands in for a sampler that takes no attributes, such as a list."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.set_epoch = sampler, Announcements()

    def __iter__(self) -> Iterator[Any]:
        yield from self.sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __getitem__(self, position: Any) -> Any:
        return self.sampler[position]


def listen_for_announcements(loader: DataLoader[Any]) -> None:
    sampler, state = loader.sampler, origins.own_dict(loader.sampler)
    if hasattr(sampler, "set_epoch"):
        return
    if isinstance(state, dict) and (state or isinstance(sampler, Sampler)):
        state["set_epoch"] = Announcements()
    elif loader.batch_sampler is None:
        vars(loader)["sampler"] = _Listener(sampler)
    elif _inner_sampler(loader) is sampler:
        vars(loader.batch_sampler)["sampler"] = _Listener(sampler)


def _inner_sampler(loader: DataLoader[Any]) -> object:
    return getattr(loader.batch_sampler, "sampler", None)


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
    methods = (getattr(sampler, "set_epoch", None) for sampler in (loader.sampler, _inner_sampler(loader)))
    own = [counter for counter in counters_of(loader) if counter.is_announced]
    return own or [Counter(each, "epoch", True) for each in methods if isinstance(each, Announcements)][:1]


def numbers(counters: list[Counter]) -> list[int]:
    return [counter.get() for counter in counters]
