"""Which indices make up each batch of an epoch, and how far the epoch has come."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler
from xxhash import xxh3_64_hexdigest

from worker_cache._batching import seeds
from worker_cache._batching.maker import Task
from worker_cache._errors import CacheWarning
from worker_cache._loader import epochs
from worker_cache._loader.bookmark import EPOCH, FIRST_DRAW, SAVED, START, Bookmark
from worker_cache._loader.draws import Generators, distributed_shuffler
from worker_cache._loader.replay import Replay
from worker_cache._reflection import generators
from worker_cache._reflection.generators import TORCH
from worker_cache._system import interrupts, messages
from worker_cache._torch.datasets import length_of

_BATCHES_REMEMBERED = 8

Indices = list[Any] | NDArray[np.int64]


def _digest(indices: Any) -> str:
    text = ascii(indices.tolist() if isinstance(indices, np.ndarray) else indices)
    # An object with no text of its own shows its address, which is another in every run.
    return xxh3_64_hexdigest(re.sub(" at 0x[0-9a-f]+", "", text).encode())


class Order:
    """A sampler may draw random numbers as it goes, so this asks it for each batch exactly when torch would.

    Batches are *drawn* from the sampler, *taken* by whatever reads their samples, and *received* by the loop.
    """

    def __init__(self, loader: DataLoader[Any], earlier: Order | None, *, for_maker: bool) -> None:
        """For the batch maker, a batch is a list or an array. Otherwise it is whatever the sampler yields.

        `earlier` is the order of the loader's last epoch.
        """
        self._loader, self._for_maker = loader, for_maker
        self._sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._generators = Generators(loader)
        self._distributed = distributed_shuffler(loader)
        #: Counts epochs where the generators need not differ between them: those of this iterator, or of all ranks.
        self._epochs: int = earlier._epochs if earlier is not None and self._distributed is not None else 0
        self._replay: Replay = Replay(None) if earlier is None else earlier._replay
        self._undrawn: Iterator[Any] = iter(())
        self._awaits_first_draw = False
        self._drawn: collections.deque[Any] = collections.deque()
        #: Batches that have been taken and not yet received, and the last few that have been received.
        self._on_their_way: collections.deque[Any] = collections.deque()
        self.latest: collections.deque[Any] = collections.deque(maxlen=_BATCHES_REMEMBERED)
        #: That of this epoch so far, and the one that it was resumed from.
        self._mark = Bookmark.at_the_start(loader)
        self._resumed: Bookmark | None = None
        #: Unless it is None, the workers' seeds have to follow from this, or they would repeat earlier draws.
        self.fresh_seed: int | None = None
        self._restarts = 0
        self._has_ended = False
        #: Of this epoch. A resumed stream finishes its epoch with as many as it had before.
        self.workers = loader.num_workers

    def __len__(self) -> int:
        return len(self._sampler)

    @contextlib.contextmanager
    def beginning(self, resumed: Bookmark | None, *, keeps_seeds: bool) -> Iterator[None]:
        """An epoch's first steps, which may draw, are made inside this."""
        self._resumed, self._has_ended = resumed, False
        self._mark = mark = Bookmark.at_the_start(self._loader)
        mark.position = 0 if resumed is None else resumed.position
        mark.keeps_seeds = keeps_seeds if resumed is None else resumed.keeps_seeds
        self._replay = self._replay.in_the_next_epoch() if resumed is None else Replay(resumed)
        mark.is_borrowed = self._replay.is_borrowed
        with self._replay.for_the_sampler():
            if resumed is not None:
                self._generators.restore(resumed.generator_states.get(EPOCH, {}))
                self._epochs = resumed.epochs
            mark.generator_states[EPOCH], mark.epochs = self._generators.usual_states(), self._epochs
            mark.epoch_seed = (resumed and resumed.position and resumed.epoch_seed) or self._new_epoch_seed()
            self._epochs += 1
            self.fresh_seed = self._replay.fresh_seed(seeds.peeked(self._loader.generator), mark.epoch_seed)
            yield
        if isinstance(self._loader.dataset, IterableDataset):
            self._replay.catch_up(self._generators)

    @property
    def keeps_seeds(self) -> bool:
        """Whether the unbroken run draws no seeds for its workers in this epoch."""
        return self._mark.keeps_seeds

    def drawing_inline(self) -> contextlib.AbstractContextManager[None]:
        """With no workers, each batch is made inside this."""
        if self._awaits_first_draw and self._resumed is not None:
            self._draw_first()
        return self._replay.for_random_steps()

    def _new_epoch_seed(self) -> int:
        # All ranks must get the same, because a checkpoint holds only one rank's.
        if self._distributed is not None:
            return seeds.mixed(self._distributed.seed, self._distributed.epoch, self._epochs)
        return seeds.mixed(seeds.peeked(self._loader.generator), self._epochs)

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        """Note the states of the generators that the sampler draws from now. After a resume, restore them first."""
        with self._replay.for_the_sampler():
            if self._resumed is not None:
                self._generators.restore(self._resumed.generator_states.get(name, {}))
            before = self._generators.states()
            with interrupts.allowed():
                yield
            after = self._generators.states()
        self._mark.generator_states[name] = {name: state for name, state in before.items() if state != after[name]}

    def restart(self) -> None:
        counters = epochs.counters_of(self._loader)
        # A sampler may count its epochs itself, and torch starts it twice.
        if self._resumed is not None:
            for counter, epoch in zip(counters, self._resumed.sampler_epochs, strict=False):
                if self._resumed.position or (self._resumed.keeps_seeds and not counter.is_announced):
                    counter.set(epoch)
        self._mark.sampler_epochs = epochs.numbers(counters)
        with self._stage(START):
            started = _only_advancing(iter(self._sampler))
        self._undrawn = _as_lists_or_arrays(self._sampler, started) if self._for_maker else started
        self._restarts += 1
        self._awaits_first_draw = True
        self._drawn.clear()
        self._on_their_way.clear()

    def _draw_first(self) -> None:
        self._awaits_first_draw = False
        with self._stage(FIRST_DRAW):
            first = list(itertools.islice(self._undrawn, 1))
        self._undrawn = itertools.chain(first, self._undrawn)
        if self._resumed is not None and self._resumed.position:
            self._skip(self._undrawn, self._resumed)
            self._replay.catch_up(self._generators)

    def _skip(self, batches: Iterator[Any], resumed: Bookmark) -> None:
        with self._replay.for_the_sampler(), interrupts.allowed():
            self.latest.append(next(itertools.islice(batches, resumed.position - 1, None), None))
        if resumed.last_batch not in ("", _digest(self.latest[-1])):
            message = (
                "The sampler has not repeated the order that it had when the loader's state was saved, so the rest of "
                "this epoch may repeat or leave out samples. Draw the whole order at once, from a seed or a generator."
            )
            messages.warn(message, CacheWarning)

    def receive(self) -> None:
        """The loop has got one more batch."""
        self._mark.position += 1
        if self._on_their_way:
            self.latest.append(self._on_their_way.popleft())

    def finish(self) -> None:
        self._has_ended = True

    def is_finished(self) -> bool:
        """Whether the loop has had every batch. If so, the sampler is run to its end, as the loop is about to."""
        length = None if isinstance(self._loader.dataset, IterableDataset) else length_of(self._sampler)
        if not self._has_ended and length is not None and self._mark.position >= length and not self._on_their_way:
            return not self.upcoming(1)
        return self._has_ended

    def bookmark(self) -> Bookmark:
        with self._replay.for_the_next_epoch():
            now = self._generators.states()
        return dataclasses.replace(
            self._mark,
            generator_states={FIRST_DRAW: now, **self._mark.generator_states, SAVED: now},
            saved_sampler_epochs=epochs.numbers(epochs.counters_of(self._loader)),
            last_batch=_digest(self.latest[-1]) if self.latest else "",
            is_in_order=getattr(self._loader, "in_order", True) or self._loader.num_workers < 2,
        )

    def upcoming(self, count: int) -> collections.deque[Indices]:
        """Draw until `count` batches wait to be taken, or the sampler ends. Returns those that wait."""
        if count > len(self._drawn):
            if self._awaits_first_draw:
                self._draw_first()
            # Swapping a generator takes time, so this leaves out those that the first batch did not draw from.
            with self._replay.for_the_sampler([TORCH, *self._mark.generator_states.get(FIRST_DRAW, ())]):
                self._drawn.extend(itertools.islice(self._undrawn, count - len(self._drawn)))
        return self._drawn

    def take(self) -> Any:
        """Raises StopIteration at the end of the epoch."""
        if not (self._drawn or self.upcoming(1)):
            raise StopIteration
        indices = self._drawn.popleft()
        self._on_their_way.append(indices)
        return indices

    @property
    def taken(self) -> int:
        """The batches of this epoch that have been taken, also before a resume."""
        return self._mark.position + len(self._on_their_way)

    def task(self, ahead: int = 0) -> Task:
        """For the next batch to be taken, or for one that many batches after it. It must have been drawn."""
        seed = seeds.mixed(self._mark.epoch_seed or 0, self._mark.rank, self.taken + ahead)
        return Task(self._drawn[ahead], seed, self._restarts)

    def take_task(self) -> Task:
        """Raises StopIteration at the end of the epoch."""
        if not self.upcoming(1):
            raise StopIteration
        task = self.task()
        self.take()
        return task

    def as_sampler(self) -> Iterator[Any]:
        """A sampler for torch's loader, which then begins each epoch and takes its batches."""
        return _Feed(self)


class _Feed(Iterator[Any]):
    def __init__(self, order: Order) -> None:
        self._order = order

    def __iter__(self) -> _Feed:
        self._order.restart()
        return self

    def __next__(self) -> Any:
        return self._order.take()


def _only_advancing(started: Iterator[Any]) -> Iterator[Any]:
    """A sampler that is its own iterator starts again at each `iter`, which any `for` loop would call."""
    return map(next, itertools.repeat(started))


def _as_lists_or_arrays(batch_sampler: Any, started: Iterator[Any]) -> Iterator[Indices]:
    """What `started` would yield. For plain `shuffle=True` the batches are made as arrays, which is far quicker."""
    sampler: Any = getattr(batch_sampler, "sampler", None)
    if (
        (type(batch_sampler), type(sampler)) == (BatchSampler, RandomSampler)
        and sampler.generator is None
        and not sampler.replacement
        and sampler.num_samples == len(sampler.data_source)
        and _matches_torch(RandomSampler.__iter__, BatchSampler.__iter__)
    ):
        return _shuffled(sampler.num_samples, batch_sampler.batch_size, batch_sampler.drop_last)
    return map(list, started)


def _shuffled(length: int, size: int, drop_last: bool) -> Iterator[NDArray[np.int64]]:
    seed = int(torch.empty((), dtype=torch.int64).random_().item())
    order = torch.randperm(length, generator=torch.Generator().manual_seed(seed)).numpy()
    for start in range(0, length - (length % size if drop_last else 0), size):
        yield order[start : start + size]


@functools.cache
def _matches_torch(*methods: object) -> bool:
    """Whether these versions of torch's samplers shuffle as `_shuffled` does."""
    with generators.preserved():
        theirs = list(BatchSampler(RandomSampler(range(50)), 7, False)), torch.rand(()).item()
    with generators.preserved():
        return theirs == ([each.tolist() for each in _shuffled(50, 7, False)], torch.rand(()).item())
