"""Each piece of advice that `loader.stats()` gives is followed, and has to help."""

import re
import threading

import pytest
import torch
from support import Images, Made, Stream, cache_warnings, filled, identity, image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, default_collate
from torchvision.transforms import v2

from worker_cache import CachedDataset, CachedIterableDataset, DataLoader
from worker_cache._system import processes

CROP, FLIP = v2.RandomCrop(8, padding=2), v2.RandomHorizontalFlip()
FLOATS, ERASE = v2.ToDtype(torch.float32, scale=True), v2.RandomErasing()


def loader(dataset, **options):
    return DataLoader(dataset, **{"batch_size": 4, "num_workers": 2, **options})


def stats_after(batches, epochs=2):
    with cache_warnings():
        for _ in range(epochs):
            list(batches)
    return batches.stats()


def advice(stats):
    return str(stats).splitlines()[-1]


def stacked(samples):
    return default_collate(samples)


def ragged():
    return filled(Made(lambda index: torch.ones(index + 1)))


def changed():
    dataset = filled(Images())
    dataset.side = 4
    return dataset


def read_only(folder, stored, **options):
    CachedDataset(Images(), folder).warm(0, indices=range(stored), progress=False)
    return CachedDataset(Images(), folder, read_only=True, **options)


def fused(*steps, source=Images):
    return filled(source(), transform=v2.Compose(steps), fuse=True)


class Doubling(CachedDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) * 2


class WithSteps(Images):
    def __init__(self, *steps):
        super().__init__()
        self.transform = v2.Compose(steps)

    def __getitem__(self, index):
        return self.transform(image(index)), index


#: By the words of the advice, a loader that gets it and one that has followed it.
FOLLOWED = {
    "Wrap it in CachedDataset": (lambda _: loader(Images()), lambda _: loader(CachedDataset(Images()))),
    "Use a map-style": (lambda _: loader(CachedIterableDataset(Stream())), lambda _: loader(CachedDataset(Images()))),
    "Leave out collate_fn": (
        lambda _: loader(filled(Images()), collate_fn=stacked),
        lambda _: loader(filled(Images())),
    ),
    "give it a batch_size": (lambda _: loader(filled(Images()), batch_size=None), lambda _: loader(filled(Images()))),
    "Pass fuse=True": (lambda _: loader(filled(Images(), transform=CROP)), lambda _: loader(fused(CROP))),
    "Apply it to whole batches": (
        lambda _: loader(fused(CROP, v2.ElasticTransform(sigma=1))),
        lambda _: loader(fused(CROP)),
    ),
    "Move its work out": (lambda _: loader(Doubling(Images())), lambda _: loader(CachedDataset(Images()))),
    "Move the step before the conversion": (
        lambda _: loader(fused(FLOATS, ERASE, FLIP)),
        lambda _: loader(fused(FLIP, FLOATS, ERASE)),
    ),
    "Make one pipeline of the two": (
        lambda _: loader(filled(WithSteps(CROP), transform=FLIP, fuse=True)),
        lambda _: loader(filled(WithSteps(CROP, FLIP), fuse=True)),
    ),
    "Give them all the same steps": (
        lambda _: loader(ConcatDataset([fused(CROP), fused(FLIP)])),
        lambda _: loader(ConcatDataset([fused(CROP), fused(CROP)])),
    ),
    "Store fields of one shape": (
        lambda _: loader(filled(Made(lambda index: range(index, index + 2)))),
        lambda _: loader(filled(Made(lambda index: torch.arange(index, index + 2)))),
    ),
    "Raise max_size": (
        lambda _: loader(CachedDataset(Images(side=64), max_size="100kB")),
        lambda _: loader(CachedDataset(Images(side=64), max_size="1MB")),
    ),
    "Wrap it again": (lambda _: loader(changed()), lambda _: loader(CachedDataset(changed().dataset))),
    "Fill it in a run without read_only": (
        lambda folder: loader(read_only(folder, 5)),
        lambda folder: loader(read_only(folder, 24)),
    ),
    "Fill a cache with fuse=True": (
        lambda folder: loader(read_only(folder, 24, transform=CROP)),
        lambda folder: loader(read_only(folder, 24, transform=CROP, fuse=True)),
    ),
}


@pytest.mark.parametrize("words", FOLLOWED)
def test_following_the_advice_leads_to_a_fast_route(words, cache_dir):
    with cache_warnings():
        slow = stats_after(FOLLOWED[words][0](cache_dir))
        fast = stats_after(FOLLOWED[words][1](cache_dir))
    assert words in advice(slow) and slow.route == "workers"
    assert fast.route in ("gather", "fused")


def test_the_next_epoch_is_faster_as_the_first_has_promised():
    batches = loader(CachedDataset(Images()))
    assert "next epoch will be faster" in advice(stats_after(batches, 1))
    assert stats_after(batches, 1).route == "gather"


def test_more_workers_are_asked_for_until_each_cpu_has_one():
    dataset, workers = fused(CROP), 0
    while found := re.search(
        r"Raise num_workers.* (\d+) CPUs", advice(stats_after(loader(dataset, num_workers=workers)))
    ):
        assert workers < int(found[1])
        workers = int(found[1])
    assert workers == processes.usable_cpus()


@pytest.mark.parametrize(
    "make",
    [
        lambda: loader(ragged(), collate_fn=pad_sequence),
        lambda: loader(ragged(), batch_size=None),
        lambda: loader(filled(Made(lambda index: (index, None))), collate_fn=identity),
        lambda: loader(fused(FLIP, source=lambda: Made(lambda index: image(index, 8 + index))), collate_fn=identity),
    ],
)
def test_samples_that_cannot_be_stacked_keep_their_collation(make):
    assert not re.search("Leave out|give it a batch_size", advice(stats_after(make())))


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize(("sample", "words"), [(threading.Lock(), "cannot be stored"), (None, "warning says why")])
def test_samples_that_are_not_stored_get_no_false_hope(sample, words, epochs):
    batches = loader(CachedDataset(Made(lambda _: sample)), collate_fn=len)
    assert words in advice(stats_after(batches, epochs))


def resize_in_place(dataset, size):
    dataset.dataset.transform.transforms[0].size = (size, size)


def resize_by_a_new_pipeline(dataset, size):
    dataset.transform = v2.Compose([v2.RandomResizedCrop(size)])


class Large(WithSteps):
    def __getitem__(self, index):
        return self.transform(image(index, 64)), index


@pytest.mark.parametrize("resize", [resize_in_place, resize_by_a_new_pipeline])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.filterwarnings("ignore:.*is full")
def test_a_size_that_changes_between_epochs_is_one_size_in_each(resize, persistent):
    dataset = CachedDataset(Large(v2.RandomResizedCrop(8)), fuse=True, max_size=14 * 3 * 64 * 64)
    batches = loader(dataset, num_workers=1, persistent_workers=persistent)
    for size in (8, 12, 16):
        resize(dataset, size)
        # torch's persistent workers keep the first size too.
        assert {images.shape[-1] for images, _ in batches} == {8 if persistent else size}
    assert ("persistent workers keep" in batches.stats().reason) == persistent
    assert {images.shape[-1] for images, _ in loader(dataset, persistent_workers=persistent)} == {16}


@pytest.mark.filterwarnings("ignore:.*is full")
def test_a_size_that_changes_within_an_epoch_is_reported():
    dataset = CachedDataset(Large(v2.RandomResizedCrop(8)), fuse=True, max_size=14 * 3 * 64 * 64)
    dataset.warm(0, progress=False)
    batches = iter(loader(dataset, num_workers=1))
    resize_in_place(dataset, 12)
    with cache_warnings() as warned:
        list(batches)
    assert "changed after this epoch began" in str(warned)
