import itertools
import threading
import time

import pytest
import torch
from support import TorchLoader, random_state, wait_until

from worker_cache import DataLoader, prefetch


def test_ordered_and_bounded():
    made = []
    items = iter(prefetch((made.append(number) or number for number in range(50)), size=3))
    assert next(items) == 0
    wait_until(lambda: len(made) == 4)
    time.sleep(0.1)
    assert len(made) == 4 and list(items) == list(range(1, 50))


def test_a_slow_producer_is_not_the_end():
    assert list(prefetch(time.sleep(pause) for pause in (0, 1.2, 0))) == [None] * 3


def test_errors_arrive_in_their_turn():
    failure, seen = KeyError("mine"), []

    def produce():
        yield from (1, 2)
        raise failure

    with pytest.raises(KeyError) as caught:
        seen.extend(prefetch(produce(), size=5))
    assert caught.value is failure and seen == [1, 2]


def test_break_stops_the_thread_and_closes_the_generator():
    closed = threading.Event()

    def endless():
        try:
            yield from itertools.count()
        finally:
            closed.set()

    for _ in prefetch(endless()):
        break
    assert closed.wait(30)
    wait_until(lambda: not any(thread.name == "worker_cache.prefetch" for thread in threading.enumerate()))


class Ahead(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(prefetch(range(5)))


def test_inside_a_daemonic_worker():
    assert list(TorchLoader(Ahead(), batch_size=None, num_workers=1)) == list(range(5))


class OwnIterator:
    """A sampler in lhotse's style: `iter` resets it and returns itself."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 6

    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        time.sleep(0.01)
        self.place += 1
        if self.place > 6:
            raise StopIteration
        return self.place + self.epoch


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_keeps_len_and_set_epoch_over_epochs_and_breaks(workers):
    sampler = prefetch(OwnIterator())
    loader = DataLoader(range(20), batch_size=None, sampler=sampler, num_workers=workers)
    for number in range(3):
        next(iter(loader))
        sampler.set_epoch(number) if number % 2 else setattr(sampler, "epoch", number)
        assert len(loader) == 6 and list(loader) == [number + place for place in range(1, 7)]


def test_a_random_sampler_gives_the_same_order():
    def run(wrap):
        torch.manual_seed(0)
        return list(TorchLoader(range(9), None, sampler=wrap(torch.utils.data.RandomSampler(range(9))))), random_state()

    assert run(prefetch) == run(lambda sampler: sampler)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="size=0"):
        prefetch([], 0)
    with pytest.raises(TypeError, match="iterable"):
        prefetch(3)
