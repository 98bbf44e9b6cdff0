"""Makes a loader's bookmark, and decides how to go on from one."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from worker_cache._batching import seeds
from worker_cache._datasets.iterable import CachedIterableDataset
from worker_cache._errors import CacheWarning
from worker_cache._loader import bookmark as bookmarks
from worker_cache._loader import epochs
from worker_cache._loader.bookmark import Bookmark
from worker_cache._loader.draws import Generators, distributed_shuffler, samplers_of
from worker_cache._loader.order import Order
from worker_cache._system import messages


def bookmark_of(loader: DataLoader[Any], order: Order | None) -> Bookmark:
    """`order` is that of the loader's latest epoch."""
    if order is None:
        mark = Bookmark.at_the_start(loader)
        mark.generator_states[bookmarks.EPOCH] = Generators(loader).states()
    elif order.is_finished():
        mark = next_epoch(loader, order.bookmark())
    else:
        mark = order.bookmark()
    mark.announced_epochs = epochs.numbers(epochs.announced_counters(loader))
    if isinstance(loader.dataset, CachedIterableDataset):
        workers = loader.num_workers if order is None else order.workers
        mark.stream = {"workers": workers, **dataclasses.asdict(loader.dataset.__cursor__(workers))}
    return mark


def accepted(loader: DataLoader[Any], state: Any) -> Bookmark | None:
    """The bookmark to go on from, or None for a new epoch. It sets the samplers' epochs."""
    mark = Bookmark.from_dict(state)
    if (difference := mark.difference_from(loader)) is not None:
        if not mark.follows_an_epoch:
            raise ValueError(f"cannot resume, because {difference}. Make them equal, or leave the state out.")
        warn(f"The loader's state is not used, because {difference}. Its epoch had ended, so nothing is lost.")
        return None
    for counter, epoch in zip(epochs.counters_of(loader), mark.sampler_epochs, strict=False):
        if mark.position or not counter.is_announced or counter.get() < epoch:
            counter.set(epoch)
    for counter, epoch in zip(epochs.announced_counters(loader), mark.announced_epochs, strict=False):
        if mark.position or counter.get() < epoch:
            counter.set(epoch)
    if mark.rank != seeds.rank():
        _adapt_to_this_rank(loader, mark)
    if mark.position and not mark.is_in_order:
        warn("With in_order=False, a resumed epoch may repeat or leave out the batches that were on their way.")
    return mark


def _adapt_to_this_rank(loader: DataLoader[Any], mark: Bookmark) -> None:
    """A checkpoint holds one rank's state. A sampler that deals samples to ranks draws alike on all of them."""
    deals = any(hasattr(each, "num_replicas") or epochs.has_set_epoch(each) for each in samplers_of(loader))
    drew = mark.generator_states.get(bookmarks.START) or mark.generator_states.get(bookmarks.FIRST_DRAW)
    if not deals and not isinstance(loader.dataset, IterableDataset):
        mark.generator_states.clear()
        if drew and mark.position:
            warn(
                f"The loader's state is that of rank {mark.rank}, and each rank shuffles for itself, so this rank goes "
                "on in another order. Use a DistributedSampler, or save a state for each rank."
            )
    mark.rank, mark.last_batch, mark.is_borrowed = seeds.rank(), "", True


def next_epoch(loader: DataLoader[Any], mark: Bookmark) -> Bookmark:
    return mark.at_the_next_epoch(is_distributed=distributed_shuffler(loader) is not None)


def up_to_date(loader: DataLoader[Any], mark: Bookmark) -> Bookmark:
    """The program may have set a later epoch since it loaded the state, as after one that it ended early."""
    pairs = zip(epochs.announced_counters(loader), mark.announced_epochs, strict=False)
    if mark.position and any(counter.get() > epoch for counter, epoch in pairs):
        mark = next_epoch(loader, mark)
    # An iterator that was never used may have moved the samplers that count their own epochs.
    for counter, epoch in zip(epochs.counters_of(loader), mark.sampler_epochs, strict=False):
        if not counter.is_announced:
            counter.set(epoch)
    return mark


def warn(message: str) -> None:
    messages.warn(message, CacheWarning)
