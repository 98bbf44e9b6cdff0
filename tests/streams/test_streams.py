import itertools
import os

import numpy as np
import pytest
import torch
from support import LOADERS, Stream, cache_warnings, damage_sample, disk_usage, epoch, image, random_state
from torch.utils.data import IterableDataset, get_worker_info

from worker_cache import CachedIterableDataset, CacheFullWarning, DataLoader, StaleCacheWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*in the same order in every epoch:worker_cache.CacheWarning")


ALL = list(range(20))


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "forkserver"},
    ],
)
def test_recorded_once_then_replayed(backend, tally, loader, options):
    stream = CachedIterableDataset(Stream(20, tally), backend=backend)
    batches = loader(stream, batch_size=3, **options)
    first = epoch(batches)
    assert sorted(first) == sorted(tally.take()) == ALL
    assert epoch(batches) == epoch(batches) == first and tally.take() == []
    stats = stream.stats()
    assert (stats.hits, stats.misses, stats.entries, stats.complete) == (40, 20, 20, True)


def test_a_later_run_checks_and_replays_or_records_again(backend, cache_dir, tally, monkeypatch):
    def run(salt=0):
        stream = CachedIterableDataset(Stream(20, tally), cache_dir, backend=backend)
        assert sorted(epoch(DataLoader(stream, num_workers=2), salt=salt)) == ALL
        return len(tally.take())

    assert [run(), run()] == [20, 2]
    monkeypatch.setenv("SALT", "1")
    with pytest.warns(StaleCacheWarning, match="other samples"):
        assert [run(1), run(1)] == [20, 2]


def test_a_pass_that_was_cut_short_is_not_replayed_and_leaves_no_pile(backend):
    stream, sizes = CachedIterableDataset(Stream(), backend=backend), set()
    for _ in range(3):
        assert len(list(itertools.islice(stream, 19))) == 19
        sizes.add(stream.stats().size)
        assert not stream.stats().complete
    assert len(sizes) == 1 and epoch(DataLoader(stream)) == ALL and stream.stats().complete


class Failing(Stream):
    def __iter__(self):
        dealt = Stream()
        dealt.epoch = os.environ.get("FAIL")  # so each pass gives the workers other samples
        yield from dealt
        if os.environ.get("FAIL") == str(get_worker_info().id):
            raise OSError("connection lost")


def test_recordings_of_different_passes_are_never_mixed(monkeypatch):
    stream = CachedIterableDataset(Failing())
    for failing in "10":
        monkeypatch.setenv("FAIL", failing)
        with pytest.raises(OSError, match="connection lost"):
            list(DataLoader(stream, num_workers=2))
    monkeypatch.delenv("FAIL")
    for _ in range(2):
        assert sorted(epoch(DataLoader(stream, num_workers=2))) == ALL
    assert stream.stats().hits == 20


def test_other_worker_counts_and_ranks_lose_and_repeat_nothing(cache_dir, monkeypatch):
    stream = CachedIterableDataset(Stream(), cache_dir)
    for workers in (2, 3, 0, 1, 2, 3):
        assert sorted(epoch(DataLoader(stream, batch_size=4, num_workers=workers))) == ALL
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (0, 1, 0, 1):
        monkeypatch.setenv("RANK", str(rank))
        assert sorted(epoch(DataLoader(stream, num_workers=2))) == ALL[rank::2]
    assert stream.stats().hits == 80


class Endless(IterableDataset):
    def __iter__(self):
        return ((image(index, 32), index) for index in itertools.count())


def test_an_endless_stream_stops_recording_at_the_budget(backend, cache_dir):
    stream = CachedIterableDataset(Endless(), cache_dir, backend=backend, max_size="1MB")
    with cache_warnings() as found:
        for _ in range(2):
            assert len(epoch(itertools.islice(DataLoader(stream, batch_size=50, num_workers=2), 16), 32)) == 800
    assert [type(each) for each in found] == [CacheFullWarning]
    assert disk_usage(cache_dir) == pytest.approx(1e6, rel=0.07) and not stream.stats().complete


def test_a_frozen_order_is_said_once():
    stream = CachedIterableDataset(Stream())
    with cache_warnings() as found:
        for _ in range(3):
            epoch(DataLoader(stream, num_workers=2))
    assert len(found) == 1 and "shuffle=True" in str(found[0])


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_shuffle_gives_a_new_seeded_order_each_epoch(options):
    def orders():
        torch.manual_seed(0)
        with CachedIterableDataset(Stream(), shuffle=True) as stream:
            loader = DataLoader(stream, **options)
            return [tuple(epoch(loader)) for _ in range(4)], random_state()

    first = orders()
    assert first == orders() and len(set(first[0])) == 4 and all(sorted(order) == ALL for order in first[0])


class Curriculum(Stream):
    def __iter__(self):
        return ((image(index), index) for index in range(10 * (self.epoch + 1)))


def test_a_stream_that_reads_a_changed_attribute_is_recorded_again():
    stream = CachedIterableDataset(Curriculum(), shuffle=True)
    with cache_warnings() as found:
        for stream.epoch in (0, 1, 2, 2):
            assert sorted(epoch(DataLoader(stream, num_workers=1))) == list(range(10 * (stream.epoch + 1)))
    assert len(found) == 1 and "epoch, which has changed" in str(found[0]) and stream.stats().hits == 30


class Sampler:
    """As a library's sampler does, it keeps its epoch beside counters that every pass writes to."""

    __module__ = "torch.utils.data.sampler"

    def __init__(self):
        self.epoch = self.batches = 0

    def __iter__(self):
        for index in np.random.default_rng(self.epoch).permutation(20).tolist():
            self.batches += 1
            yield index


class Sampled(IterableDataset):
    def __init__(self, counts_itself):
        self.sampler, self.counts_itself = Sampler(), counts_itself

    def __iter__(self):
        self.sampler.epoch += self.counts_itself
        return iter(self.sampler)


@pytest.mark.parametrize("counts_itself", [False, True])
def test_a_stream_follows_its_epoch_after_the_runs_checks_are_spent(counts_itself):
    plain, stream = Sampled(counts_itself), CachedIterableDataset(Sampled(counts_itself))
    with cache_warnings():
        for number in range(24):
            if not counts_itself:
                plain.sampler.epoch = stream.sampler.epoch = number
            assert list(stream) == list(plain), number


@pytest.mark.parametrize("shuffle", [False, True])
def test_damage_in_a_replay_loses_and_repeats_nothing(backend, shuffle):
    stream = CachedIterableDataset(Stream(60), backend=backend, shuffle=shuffle)
    list(stream)
    damage_sample(stream.path, 41)
    with pytest.warns(StaleCacheWarning, match="damaged"):
        assert sorted(epoch(DataLoader(stream))) == list(range(60))
    misses = stream.stats().misses
    assert sorted(epoch(DataLoader(stream))) == list(range(60)) and stream.stats().misses == misses


def test_a_stream_that_grows_is_recorded_again(tmp_path):
    (tmp_path / "list").write_text("")
    stream = CachedIterableDataset(Stream(10), source_files=tmp_path / "list")
    list(stream)
    stream.length = 20
    with pytest.warns(StaleCacheWarning, match="reads length"):
        assert epoch(DataLoader(stream)) == ALL
    (tmp_path / "list").write_text("more")
    with pytest.warns(StaleCacheWarning, match="source file"):
        list(stream)
    assert epoch(DataLoader(stream)) == ALL and stream.stats().hits == 20


def test_ranks_that_are_dealt_other_samples_each_epoch_lose_none(cache_dir, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    streams = [CachedIterableDataset(Stream(), cache_dir) for _ in range(2)]
    with cache_warnings():
        for number in range(8):
            served = []
            for rank, stream in enumerate(streams):
                monkeypatch.setenv("RANK", str(rank))
                stream.epoch = number
                served += epoch(DataLoader(stream))
            assert sorted(served) == ALL


def test_clear_and_two_live_passes():
    stream = CachedIterableDataset(Stream())
    assert [(a[1], b[1]) for a, b in zip(stream, stream, strict=True)] == [(index, index) for index in ALL]
    assert stream.stats().complete
    stream.clear()
    assert stream.stats().entries == 0 and epoch(DataLoader(stream)) == ALL


def test_wrong_arguments():
    with pytest.raises(TypeError, match="only once"):
        CachedIterableDataset(iter([1]))
    with pytest.raises(TypeError, match="CachedDataset"):
        CachedIterableDataset(torch.utils.data.Dataset())


class ResetsItself(torch.utils.data.IterableDataset):
    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        if self.position == 6:
            raise StopIteration
        self.position += 1
        return self.position


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_resets_itself_is_recorded_and_found_again(cache_dir, workers):
    for misses in (6, 0):
        stream = CachedIterableDataset(ResetsItself(), cache_dir)
        for _ in range(3):
            assert torch.cat(list(DataLoader(stream, 4, num_workers=workers))).tolist() == [1, 2, 3, 4, 5, 6]
        assert (stream.stats().misses, stream.stats().hits) == (misses, 18 - misses)
