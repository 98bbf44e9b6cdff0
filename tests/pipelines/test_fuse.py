"""`fuse=True` on real datasets and loaders: its routes, its seeds, and what it leaves to torchvision."""

import pickle

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image, ImageOps
from support import (
    LOADERS,
    START_METHODS,
    Images,
    Made,
    TorchLoader,
    assert_same,
    cache_warnings,
    damage_sample,
    filled,
    image,
    python,
    seeded_epochs,
)
from torch.utils.data import Subset, default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from worker_cache import CachedDataset, DataLoader
from worker_cache._batching.fused import whole_batches
from worker_cache._transport.workers import Workers

NORMALIZE = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
TWO_LEVELS = 2 / 255 / 0.224


def training(*more):
    first = [v1.RandomResizedCrop(16), v1.RandomHorizontalFlip()]
    return v1.Compose([*first, *more, v1.ToTensor(), v1.Normalize(*NORMALIZE)])


def validation():
    return v1.Compose([v1.Resize(24), v1.CenterCrop(20), v1.ToTensor(), v1.Normalize(*NORMALIZE)])


def modern():
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(*NORMALIZE)]
    return v2.Compose([v2.ToImage(), v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), *floats])


def photo(index):
    picture = Image.fromarray(image(index, 40)[:, : 30 + index].permute(1, 2, 0).numpy())
    picture.info = {"dpi": (72, 72)} if index % 3 else {}
    return picture


def simclr():
    jitter = v1.RandomApply([v1.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8)
    return training(jitter, v1.RandomGrayscale(0.2), v1.RandomApply([v1.GaussianBlur(5)]), v1.RandomSolarize(128))


def timms():
    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.5, "re_mode": "pixel"}
    return timm.data.create_transform(16, is_training=True, interpolation="bicubic", **policy)


class TwoViews(Made):
    def __init__(self):
        super().__init__(photo, 12)
        self.transform = simclr()

    def __getitem__(self, index):
        picture = self.make(index)
        return {"name": f"n{index}", "views": [self.transform(picture), self.transform(picture)], "label": index}


def labelled_photo(index):
    return photo(index), index


def named_array(index):
    return {"id": str(index), "pixels": np.array(photo(index))}


#: A dataset, and the wrapper's own transform.
RECIPES = {
    "v1": lambda root: (ImageFolder(root, training()), None),
    "v2": lambda root: (ImageFolder(root, modern()), None),
    "timm": lambda root: (ImageFolder(root, timms()), None),
    "policy": lambda root: (
        ImageFolder(root, v1.Compose([training(v1.TrivialAugmentWide()), v1.RandomErasing()])),
        None,
    ),
    "grey": lambda root: (ImageFolder(root, v1.Compose([v1.RandomCrop(16), v1.Grayscale(), v1.ToTensor()])), None),
    "subset": lambda root: (Subset(ImageFolder(root, training()), [9, 1, 5, 3, 0, 7, 2, 4]), None),
    "two views": lambda root: (TwoViews(), None),
    "by hand, v1": lambda root: (Made(labelled_photo, 12), training()),
    "by hand, v2": lambda root: (Made(named_array, 12), modern()),
    "by hand, tensors": lambda root: (Images(12), v2.RandomCrop(8, padding=2)),
    "two passes": lambda root: (ImageFolder(root), v1.Compose([v1.Resize(20), training()])),
}


@pytest.fixture
def started(monkeypatch):
    """Has an item for each time that a loader has started its workers."""
    times, real = [], Workers._start

    def start(workers):
        times.extend([1] * (workers._loader.batch_sampler is not None))
        real(workers)

    monkeypatch.setattr(Workers, "_start", start)
    return times


def collate_by_hand(samples):
    return default_collate(samples)


@pytest.mark.parametrize("name", RECIPES)
def test_a_seed_gives_the_same_batches_on_every_route_and_a_warm_cache_needs_no_worker(name, photos, backend, started):
    source, transform = RECIPES[name](photos)
    dataset = CachedDataset(source, transform=transform, backend=backend, fuse=True)
    filling = seeded_epochs(dataset, DataLoader, num_workers=2)
    assert len(started) == 1
    assert_same(seeded_epochs(dataset, DataLoader, num_workers=2), filling)
    assert_same(seeded_epochs(dataset, DataLoader), filling)
    assert len(started) == 1
    assert_same(seeded_epochs(dataset, DataLoader, num_workers=1, collate_fn=collate_by_hand), filling)
    with cache_warnings():
        small = CachedDataset(source, transform=transform, backend=backend, fuse=True, max_size=20_000)
        assert_same(seeded_epochs(small, DataLoader, num_workers=2), filling)


@pytest.mark.parametrize("method", START_METHODS)
def test_the_start_method_changes_nothing(method, photos, cache_dir, started):
    want = seeded_epochs(CachedDataset(ImageFolder(photos, training()), fuse=True), DataLoader)
    for _ in range(2):
        dataset = CachedDataset(ImageFolder(photos, training()), cache_dir, fuse=True, compression="lz4")
        assert_same(seeded_epochs(dataset, DataLoader, num_workers=1, multiprocessing_context=method), want)
    assert len(started) == 1


def test_records_of_one_layout_are_read_a_field_at_a_time(photos, backend, monkeypatch, started):
    dataset = filled(ImageFolder(photos, training()), backend=backend, fuse=True)
    monkeypatch.setattr(whole_batches.FusedSamples, "of", lambda *_: None)
    assert len(list(DataLoader(dataset, 4, num_workers=2))) == 3
    assert not started


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_draws_differ_by_sample_epoch_and_rank_and_repeat_for_a_seed(loader, workers, monkeypatch):
    dataset = filled(Made(lambda index: image(0, 200), 8), transform=v2.RandomResizedCrop(8), fuse=True)

    def crops(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        torch.manual_seed(0)
        batches = loader(dataset, 4, **workers)
        return [crop.numpy().tobytes() for _ in range(3) for batch in batches for crop in batch]

    first = crops(0)
    assert first == crops(0)
    assert len({*first, *crops(1)}) == 48


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("make", [validation, lambda: timm.data.create_transform(20)])
def test_a_validation_recipe_stores_bytes_and_normalises_on_the_way_out(loader, make, photos, started):
    source = ImageFolder(photos, make())
    dataset, floats = filled(source, fuse=True), filled(source)
    assert "cached: Resize, CenterCrop; live: " in repr(dataset)
    assert (dataset.path / "data").stat().st_size < 0.33 * (floats.path / "data").stat().st_size
    for got, want in zip(loader(dataset, 4, num_workers=2), TorchLoader(source, 4), strict=True):
        torch.testing.assert_close(got, want)
    assert not started


def rgba(path):
    return Image.open(path).convert("RGBA")


def test_a_steady_recipe_that_cannot_be_fused_is_cached_whole(photos, started):
    source = ImageFolder(photos, v1.Compose([v1.Resize((8, 8)), v1.ToTensor()]), loader=rgba)
    dataset = filled(source, fuse=True)
    assert_same(list(DataLoader(dataset, 4, num_workers=2)), list(TorchLoader(source, 4)))
    assert "fused: nothing" in repr(dataset) and not started


@pytest.mark.parametrize("loader", LOADERS)
def test_an_unknown_step_runs_as_it_is_between_fused_ones(loader, photos, monkeypatch):
    def recipe():
        head = [v1.RandomHorizontalFlip(1), v1.Resize((20, 24)), v1.Lambda(ImageOps.invert), v1.CenterCrop(16)]
        return v1.Compose([*head, v1.ToTensor(), v1.Normalize(*NORMALIZE), v1.RandomErasing(0)])

    want = list(TorchLoader(ImageFolder(photos, recipe()), 4))
    dataset = filled(ImageFolder(photos, recipe()), fuse=True)
    for step in (v1.Resize, v1.CenterCrop):
        monkeypatch.setattr(step, "forward", None)
    torch.testing.assert_close(list(loader(dataset, 4, num_workers=2)), want, rtol=0, atol=TWO_LEVELS)


def test_unknown_random_steps_repeat_for_a_seed_with_any_number_of_workers(photos):
    dataset = CachedDataset(ImageFolder(photos, training(v1.RandomPerspective())), fuse=True)
    first, second = seeded_epochs(dataset, DataLoader, num_workers=2)
    assert_same(seeded_epochs(dataset, DataLoader, num_workers=1), [first, second])


def test_images_and_masks_stay_together():
    def sample(index):
        return tv_tensors.Image(image(index, 20)), tv_tensors.Mask(image(index, 20))

    transform = v2.Compose([v2.RandomCrop(8), v2.RandomHorizontalFlip()])
    for pictures, masks in DataLoader(filled(Made(sample), transform=transform, fuse=True), 4):
        assert torch.equal(pictures, masks)


def test_a_step_that_is_edited_or_replaced_is_followed(photos, started):
    source = ImageFolder(photos, training())
    dataset = filled(source, fuse=True)
    loader = DataLoader(dataset, 4, num_workers=2)
    assert next(iter(loader))[0].shape == (4, 3, 16, 16)
    source.transform.transforms[0].size = (10, 12)
    source.transform.transforms[-1].mean = [100, 100, 100]
    pictures = next(iter(loader))[0]
    assert pictures.shape == (4, 3, 10, 12) and pictures.max() < -400
    dataset.transform = v1.Compose([v1.RandomCrop(5), v1.PILToTensor()])
    assert next(iter(loader))[0].shape == (4, 3, 5, 5)
    assert not started


def shrink_crops(worker):
    torch.utils.data.get_worker_info().dataset.dataset.transform.transforms[0].size = (6, 6)


def test_a_step_that_worker_init_fn_edits_is_followed(photos, started):
    dataset = filled(ImageFolder(photos, training()), fuse=True)
    assert next(iter(DataLoader(dataset, 4, num_workers=1, worker_init_fn=str)))[0].shape[-1] == 16
    assert not started
    assert next(iter(DataLoader(dataset, 4, num_workers=1, worker_init_fn=shrink_crops)))[0].shape[-1] == 6


def test_results_of_different_sizes_fail_to_collate_as_they_do_without_fuse(photos):
    dataset = filled(ImageFolder(photos, v1.Compose([v1.RandomHorizontalFlip(), v1.ToTensor()])), fuse=True)
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        next(iter(DataLoader(dataset, 4)))


def test_what_the_loop_keeps_of_a_batch_is_never_overwritten():
    dataset = filled(Images(64, side=64), transform=v2.Compose([v2.Resize(256), v2.ToDtype(torch.float32)]), fuse=True)
    loader = DataLoader(dataset, 4, num_workers=2)
    keepers = [lambda batch: batch[1:2], lambda batch: batch.numpy()[0], lambda batch: batch.detach().view(-1)]
    kept, addresses = [], []
    for number, (batch, _) in enumerate(each for _ in range(3) for each in loader):
        addresses.append(batch.data_ptr())
        if number % 4 == 0:
            part = keepers[number % 3](batch)
            kept.append((part, pickle.loads(pickle.dumps(part))))
    assert len(set(addresses)) < len(addresses)
    assert all((part == copy).all() for part, copy in kept)


def test_a_damaged_record_is_decoded_again(backend):
    dataset = filled(Images(8), transform=v2.RandomCrop(8, padding=1), backend=backend, fuse=True)
    want = seeded_epochs(dataset, DataLoader)
    damage_sample(dataset.path, 3)
    with cache_warnings() as warned:
        assert_same(seeded_epochs(dataset, DataLoader), want)
    assert "checksum" in str(warned)


def test_fuse_shares_the_cache_of_an_unfused_run_and_survives_a_pickle(photos, cache_dir):
    plain = filled(ImageFolder(photos, training()), cache_dir)
    dataset = pickle.loads(pickle.dumps(CachedDataset(ImageFolder(photos, training()), cache_dir, fuse=True)))
    assert dataset.path == plain.path and dataset[0][0].shape == (3, 16, 16) and dataset.stats().misses == 0
    assert repr(dataset).endswith("fused: RandomResizedCrop, RandomHorizontalFlip, ToTensor, Normalize)")


def test_without_numba_wrapping_names_the_extra(tmp_path):
    source = """
        import sys
        sys.modules["numba"] = None
        from worker_cache import CachedDataset
        assert CachedDataset([1, 2])[1] == 2
        CachedDataset([1, 2], fuse=True)
    """
    assert 'pip install "worker-cache[fuse]"' in python(tmp_path, source, check=False).stderr.splitlines()[-1]


def test_new_loaders_over_an_unshuffled_distributed_sampler_draw_anew():
    dataset = filled(Images(8), transform=v2.RandomCrop(8, padding=3), fuse=True)
    sampler = torch.utils.data.DistributedSampler(dataset, 1, 0, shuffle=False)
    first, second = (next(iter(DataLoader(dataset, 8, sampler=sampler)))[0] for _ in range(2))
    assert not torch.equal(first, second)
