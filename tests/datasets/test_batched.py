"""`decode_batch`: a frozen encoder, whose slow step wants batches."""

import os

import pytest
import torch
from support import LOADERS, QUICK_START_METHODS, Tally, assert_as_uncached, cache_warnings, filled, image, python
from torch import nn
from torchvision.transforms import v2

from worker_cache import CachedDataset, DataLoader, StaleCacheWarning


def encoder(dtype=torch.float32):
    torch.manual_seed(0)
    layers = [each for _ in range(6) for each in (nn.Linear(192, 192), nn.GELU(), nn.LayerNorm(192))]
    return nn.Sequential(*layers).to(dtype).eval()


class Latents:
    def __init__(self, tally, length=50, dtype=torch.float32):
        self.tally, self.length, self.dtype, self.model = tally, length, dtype, encoder(dtype)

    def __len__(self):
        return self.length

    def __getitems__(self, indices):
        self.tally.add(len(indices))
        with torch.no_grad():
            latents = self.model((torch.stack([image(index) for index in indices]).flatten(1) / 255).to(self.dtype))
        return list(zip(latents, indices, strict=True))

    def __getitem__(self, index):
        return self.__getitems__([index])[0]


def batch_sizes(tally):
    """Without the few single decodes of the checks."""
    sizes = tally.take()
    assert sizes.count(1) <= 16
    return sorted(size for size in sizes if size > 1)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_first_epoch_decodes_in_batches_and_any_later_order_hits(loader, workers, tally, backend):
    source = Latents(tally)
    dataset = CachedDataset(source, backend=backend, decode_batch=8)
    first = list(loader(dataset, 20, num_workers=workers))
    assert batch_sizes(tally) == [2, 4, 4, 8, 8, 8, 8, 8]
    for latents, indices in loader(dataset, 7, shuffle=True, num_workers=workers):
        assert torch.equal(latents, torch.cat([each for each, _ in first])[indices])
    assert not tally.take() and (dataset.stats().hits, dataset.stats().misses) == (50, 50)
    torch.testing.assert_close(dataset[33], source[33])


def test_warm_decodes_only_what_is_missing_in_batches_of_its_own_size(tally):
    dataset = CachedDataset(Latents(tally), decode_batch=8)
    dataset.warm(0, indices=range(0, 50, 5), progress=False)
    assert batch_sizes(tally) == [2, 8]
    assert dataset.warm(2, progress=False, batch_size=20).complete
    assert batch_sizes(tally) == [20, 20]


@pytest.mark.parametrize("method", QUICK_START_METHODS)
@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.soak), {"transform": tuple}])
def test_after_warming_in_this_process_no_worker_calls_the_model(method, options, tally, cache_dir):
    for _ in range(2):
        dataset = filled(Latents(tally), cache_dir, decode_batch=16, **options)
        for init in (None, str):
            dataset.dataset.unused = vars(dataset.dataset).get("unused", 0) + 1
            list(DataLoader(dataset, 10, num_workers=1, multiprocessing_context=method, worker_init_fn=init))
        assert tally.pids() == {os.getpid()}


class Rounding(Latents):
    """As kernels for other batch sizes do, it rounds a little differently in each."""

    def __getitems__(self, indices):
        with torch.autocast("cpu", self.precision, cache_enabled=False), torch.no_grad():
            pixels = torch.stack([image(index) for index in indices]).flatten(1) / 255
            nudged = pixels * (1 + torch.finfo(self.precision).eps / 2 * (len(indices) % 3))
            return list(self.model(nudged).to(self.dtype))


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_widened", [False, True])
def test_checks_tolerate_another_batchs_rounding_and_notice_other_weights(precision, is_widened, tally, cache_dir):
    def source():
        made = Rounding(tally)
        made.precision, made.dtype = precision, torch.float32 if is_widened else precision
        return made

    options = {"decode_batch": 8, "fingerprint": "v1"}
    path = filled(source(), cache_dir, **options).path
    assert not torch.allclose(source()[0], source().__getitems__([0] * 8)[0], rtol=8e-3)
    assert filled(source(), cache_dir, **options).path == path
    tuned = source()
    tuned.model[3].weight.data += 0.004 * torch.randn(192, 192)
    with pytest.warns(StaleCacheWarning, match="decodes differently"):
        assert filled(tuned, cache_dir, **options).path != path


class Padded(list):
    def __getitems__(self, indices):
        return list(nn.utils.rnn.pad_sequence([self[index] for index in indices], batch_first=True))


@pytest.mark.parametrize("sizes", [list(range(1, 9)), [9] * 13 + [2] + [9] * 18])
def test_samples_that_depend_on_their_batch_are_not_stored_from_one(sizes):
    with cache_warnings() as warned:
        dataset = filled(Padded(map(torch.ones, sizes)), decode_batch=32)
    assert [len(dataset[index]) for index in range(len(sizes))] == sizes
    assert "decode_batch is not used" in str(warned)


class Augmented:
    def __init__(self, tally):
        self.tally, self.transform = tally, v2.Compose([v2.Resize(10), v2.RandomCrop(6)])

    def __len__(self):
        return 12

    def __getitems__(self, indices):
        self.tally.add(len(indices))
        return [(self.transform(image(index)), index) for index in indices]

    def __getitem__(self, index):
        return self.__getitems__([index])[0]


def test_a_split_dataset_is_decoded_in_batches_too(tally):
    dataset = filled(Augmented(tally), decode_batch=6)
    assert batch_sizes(tally) == [6, 6]
    assert_as_uncached(dataset)


class Flawed(Latents):
    def __getitems__(self, indices):
        if 13 in indices or len(indices) > 16:
            raise OSError("out of memory" if len(indices) > 16 else "a bad file")
        return super().__getitems__(indices)


def test_a_failing_batch_is_told_from_a_bad_sample(tally):
    stats = CachedDataset(Flawed(tally), decode_batch=8).warm(0, progress=False, errors="skip")
    assert (stats.entries, stats.failed) == (49, {13: "OSError: a bad file"})
    with pytest.raises(OSError, match="while decoding sample 13"):
        filled(Flawed(tally), decode_batch=8)
    with pytest.raises(OSError, match="a batch of 20"):
        CachedDataset(Flawed(tally), decode_batch=20).warm(0, indices=range(20, 50), progress=False, errors="skip")


def test_other_code_in_getitems_is_another_identity_and_the_batch_size_is_not(tmp_path):
    source = """
        from worker_cache import CachedDataset
        class Doubled:
            def __len__(self): return 4
            def __getitem__(self, index): return self.__getitems__([index])[0]
            def __getitems__(self, indices): return [index * {} for index in indices]
        print({{CachedDataset(Doubled(), "cache", decode_batch=size).path.name for size in (None, 2, 4)}})
    """
    first, second = (python(tmp_path, source.format(factor)).stdout for factor in (2, 3))
    assert first != second and "," not in first


def test_bad_arguments(tmp_path):
    class Stacked(Latents):
        def __getitems__(self, indices):
            return {"latents": indices}

    with pytest.raises(TypeError, match=r"needs a method __getitems__.* list has none"):
        CachedDataset([1], decode_batch=4)
    with pytest.raises(ValueError, match="decode_batch=0"):
        CachedDataset(Padded(), decode_batch=0)
    with pytest.raises(TypeError, match="must return a list with a sample for each index"):
        CachedDataset(Stacked(Tally(tmp_path / "tally")), decode_batch=4).__getitems__([0, 1])


class Reordering:
    """Its batches come back in an order of its own, as those of HDF5 and SQL readers do."""

    def __init__(self, order, value):
        self.order, self.value = order, value

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.tensor(self.value(index))

    def __getitems__(self, indices):
        return [self[index] for index in self.order(indices)]


ORDERS = {
    "sorted": sorted,
    "falling": lambda indices: sorted(indices, reverse=True),
    "reversed": lambda indices: indices[::-1],
    "by shard": lambda indices: sorted(indices, key=lambda index: index // 16),
}
VALUES = {
    "distinct": lambda index: index,
    "alike at first": lambda index: max(index, 23),
    "close": lambda index: 1000.0 + index,
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("first", [[], [0], [0, 1], list(range(8)), list(range(7, -1, -1))], ids=str)
def test_a_batch_in_another_order_is_never_stored_under_other_indices(order, value, first):
    source = Reordering(ORDERS[order], VALUES[value])
    dataset = CachedDataset(source, decode_batch=8)
    torch.manual_seed(0)
    with cache_warnings():
        dataset.__getitems__(first)
        list(DataLoader(dataset, 8, shuffle=True))
    assert [dataset[index].item() for index in range(64)] == [source[index].item() for index in range(64)]


def test_batches_whose_order_no_check_could_show_are_given_up():
    dataset = CachedDataset(Reordering(sorted, lambda index: max(index, 47)), decode_batch=8)
    with cache_warnings() as warned:
        list(DataLoader(dataset, 8))
    assert "too much alike" in str(warned) and dataset.stats().complete
