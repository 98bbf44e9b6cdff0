"""torch's loader, its iterators, and what they do to a batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Event
from typing import Any

import torch
from torch.utils.data import DataLoader

from worker_cache._torch import probes

Rule = Callable[..., Any]


def plain_copy(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A torch loader with the settings of `loader` but for these, including those that torch forbids setting."""
    copy: DataLoader[Any] = object.__new__(DataLoader)
    vars(copy).update(vars(loader), **attributes)
    keep_iterator(copy, None)
    return copy


def keep_iterator(loader: DataLoader[Any], iterator: object) -> None:
    """Keep the iterator of persistent workers where frameworks look for it, which is how they end those workers."""
    vars(loader)["_iterator"] = iterator


def kept_iterator(loader: DataLoader[Any]) -> Any:
    return vars(loader).get("_iterator")


def shut_down(iterator: object) -> None:
    """End an iterator's workers now. Without this method of torch's, they end when the iterator is dropped."""
    method = getattr(iterator, "_shutdown_workers", None)
    if method is not None:
        method()


def channels_of(iterator: object) -> list[object]:
    """The queues and events between an iterator and its workers."""
    groups = (member if type(member) is list else [member] for member in vars(iterator).values())
    return [each for group in groups if group and isinstance(group[0], (Queue, Event)) for each in group]


def pass_on_length(loader: DataLoader[Any], iterator: object) -> None:
    """An iterator warns when a stream yields more than the length that the program has been told."""
    name = "_IterableDataset_len_called"
    if hasattr(iterator, name):
        setattr(iterator, name, getattr(loader, name, None))


#: Lightning knows by this class that an iterator has to be left out of a pickle.
_ITERATOR_BASE: Any = getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", object)


class LikeTorchsIterator(_ITERATOR_BASE):  # type: ignore[misc]
    """Base for an iterator that programs can use as they use torch's, which they do through its private names."""

    def begin_epoch(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def torchs_iterator(self) -> object:
        """The one that this takes its batches from, or None."""
        raise NotImplementedError

    def _reset(self, loader: object, first_iter: bool = False) -> None:
        self.begin_epoch()

    def _shutdown_workers(self) -> None:
        self.close()

    @property
    def _workers(self) -> list[Any]:
        """It is empty while threads do their work."""
        return getattr(self.torchs_iterator(), "_workers", [])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not vars(self) or (iterator := self.torchs_iterator()) is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(iterator, name)


def pins(loader: DataLoader[Any]) -> bool:
    return loader.pin_memory and torch.accelerator.is_available()


def pinned(batch: Any) -> Any:
    """The batch with its tensors in pinned memory."""
    pin = probes.PIN_MEMORY.value
    if pin is not None:
        return pin(batch)
    options = {"collate_fn": lambda same: same, "generator": torch.Generator()}
    return next(iter(DataLoader([batch], batch_size=None, pin_memory=True, **options)))  # type: ignore[arg-type]


def collate_rules() -> dict[Any, Rule]:
    """A copy of the rules of `default_collate`, by type. Users can add to them."""
    return dict(probes.COLLATE_RULES.value or {})


def replace_stacking(make: Callable[[Rule], Rule]) -> None:
    """Have `default_collate` stack tensors with the rule that `make` returns for torch's own. A user's rule stays."""
    rules = probes.COLLATE_RULES.value
    if rules is None:
        return
    original = inspect.unwrap(rules[torch.Tensor])
    if str(getattr(original, "__module__", "")).startswith("torch."):
        rules[torch.Tensor] = make(original)
        rules[torch.Tensor].__wrapped__ = original


def error_wrapper() -> type | None:
    """The class in which a worker sends an error to its parent."""
    cls: type | None = probes.ERROR_WRAPPER.value
    return cls
