import multiprocessing
import resource

import psutil
import pytest
from support import Child, Images, cache_warnings, epoch, isolated

from worker_cache import CachedDataset, DataLoader, cached
from worker_cache._records.shared_state import SharedState


def add_topics(shared, first, count):
    for number in range(first, first + count, 50):
        with shared.editing() as facts:
            facts.warned.update(f"topic {each}" for each in range(number, number + 50))
            facts.repeats += 1


def join_and_add(address, first, count):
    add_topics(SharedState.join(address), first, count)


def test_no_write_is_dropped_however_many_there_are_and_whoever_makes_them():
    shared, neighbour = SharedState.start(), SharedState.start()
    stranger = multiprocessing.get_context("forkserver").Process(target=join_and_add, args=(shared.address, 0, 4000))
    stranger.start()
    children = [Child(add_topics, shared, 4000, 4000), Child(add_topics, neighbour, 0, 4000)]
    add_topics(shared, 8000, 4000)
    for child in children:
        child.result()
    stranger.join(60)
    assert shared.facts.warned == {f"topic {number}" for number in range(12_000)} and shared.facts.repeats == 240
    assert len(neighbour.facts.warned) == 4000


def test_an_edit_that_is_interrupted_changes_nothing():
    shared = SharedState.start()
    with pytest.raises(KeyboardInterrupt), shared.editing() as facts:
        facts.repeats = 5
        raise KeyboardInterrupt
    add_topics(shared, 0, 50)
    assert shared.facts.repeats == 1


def test_shared_state_costs_no_descriptor_for_each_wrapper(cache_dir):
    def added_descriptors():
        before = psutil.Process().num_fds()
        functions = [cached(cache_dir)(abs) for _ in range(1500)]
        assert [function(-1) for function in functions[::100]] == [1] * 15
        return psutil.Process().num_fds() - before

    assert isolated(added_descriptors) < 12


def test_a_run_that_is_over_cannot_be_joined():
    kept, address = SharedState.start(), SharedState.start().address
    assert SharedState.join(address) is None and SharedState.join(kept.address) is kept


def test_forked_workers_share_it_even_where_no_file_may_grow(cache_dir):
    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        with cache_warnings() as found:
            dataset = CachedDataset(Images(side=64), cache_dir, fingerprint="v1")
            epoch(DataLoader(dataset, num_workers=3), 64)
        return len(found), dataset.stats().misses

    assert isolated(run) == (1, 24)
