"""A large batch stays in its worker's slot, and must still behave as ordinary memory."""

import functools
import multiprocessing
from pathlib import Path

import pytest
import torch
from support import Child, Made, isolated
from torch.utils.data import default_collate

from worker_cache import CachedDataset, DataLoader
from worker_cache._system import limits


def large(index):
    return torch.full((300, 1000), float(index)), index


def loader_of(length, **options):
    return DataLoader(Made(large, length), num_workers=1, **options)


def is_right(batch):
    images, labels = batch
    return bool((images == labels.item()).all())


def slot_mappings():
    return [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "worker-cache-batch" in line]


def is_in_a_slot(tensor):
    bounds = ([int(edge, 16) for edge in mapping[0].split("-")] for mapping in slot_mappings())
    return any(first <= tensor.data_ptr() < last for first, last in bounds)


def test_batches_are_not_copied_while_the_loop_drops_them_or_keeps_only_labels():
    def run():
        return [(is_in_a_slot(batch[0]), is_right(batch), batch[1]) for batch in loader_of(30)]

    assert isolated(lambda: [(*seen, int(label)) for *seen, label in run()]) == [(True, True, n) for n in range(30)]


@pytest.mark.parametrize(
    "keep", [lambda images: images, lambda images: images.numpy()[0, 1:], lambda images: images[0]]
)
def test_kept_batches_are_never_overwritten_and_cost_few_descriptors_and_mappings(keep):
    def run():
        before, kept, most = limits.open_files(), [], 0
        for _ in range(3):
            for images, _ in loader_of(20):
                kept.append(keep(images))
                most = max(most, limits.open_files() - before)
        are_right = all((images == number % 20).all() for number, images in enumerate(kept))
        return are_right, most <= 16, limits.open_files() - before <= 1, len(slot_mappings())

    assert isolated(run) == (True, True, True, 4)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_forked_child_has_a_batch_of_its_own(persistent):
    def run():
        batches = iter(loader_of(60, persistent_workers=persistent))
        for _ in range(12):
            batch, (ours, theirs) = next(batches), multiprocessing.Pipe()
            assert is_in_a_slot(batch[0])

            def in_child(batch=batch, theirs=theirs):
                theirs.send(batch[0][0, 0].zero_().sum().item())
                theirs.recv()
                return bool((batch[0][0, 1:] == batch[1].item()).all())

            child = Child(in_child)
            ours.recv()
            assert is_right(batch)
            batch[0].fill_(-1)
            del batch, in_child
            assert all(is_right(next(batches)) for _ in range(4))
            ours.send(None)
            assert child.result(30)
        return len(slot_mappings())

    assert isolated(run) <= 8


@functools.cache
def video(number):
    return default_collate([torch.full((8192,), 32.0 * number + 31 - frame) for frame in range(32)])


def frame_of_video(index):
    return video(index // 32)[31 - index % 32].clone()


@pytest.mark.parametrize("where", ["dataset", "transform"])
def test_what_the_users_code_stacks_and_keeps_is_not_in_a_slot(where):
    if where == "dataset":
        dataset = CachedDataset(Made(frame_of_video, 64))
    else:
        dataset = CachedDataset(range(64), transform=frame_of_video)
    frames = torch.cat(list(DataLoader(dataset, 4, num_workers=1)))
    assert torch.equal(frames, torch.arange(64.0)[:, None].expand(64, 8192))
