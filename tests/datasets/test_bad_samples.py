"""`warm(errors="skip")`, and an estimate of samples whose sizes vary."""

import json

import numpy as np
import pytest
from PIL import Image
from support import Made, python
from torchvision import transforms
from torchvision.datasets import ImageFolder

from worker_cache import CachedDataset, CacheError, CacheWarning


class Files(Made):
    def __init__(self, bad, length, tally):
        self.bad, self.length, self.tally = bad, length, tally

    def __getitem__(self, index):
        self.tally.add(index)
        if index in self.bad:
            raise OSError("truncated")
        return index


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("bad", [{3, 217}, set(range(120)), set(range(1, 300, 2))], ids=["few", "first", "half"])
def test_all_that_decodes_is_stored_and_the_rest_is_listed(workers, bad, tally):
    dataset = CachedDataset(Files(bad, 300, tally))
    for _ in range(2):
        stats = dataset.warm(workers, errors="skip", progress=False)
        assert stats.failed == dict.fromkeys(bad, "OSError: truncated")
        assert stats.entries == 300 - len(bad) and f"{len(bad)} failed" in str(stats) and not stats.complete


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("length", [3, 5000])
def test_it_gives_up_early_when_everything_fails(workers, length, tally):
    with pytest.raises(CacheError, match=r"gave up.*OSError: truncated"):
        CachedDataset(Files(range(length), length, tally)).warm(workers, errors="skip", progress=False)
    assert len(tally.take()) < 50


def test_bad_images_are_named_even_where_the_split_would_be_proved(tmp_path):
    (tmp_path / "cats").mkdir()
    for number in range(9):
        Image.effect_noise((40, 40), 50).save(tmp_path / f"cats/{number}.png")
    for number in (0, 1, 8):
        path = tmp_path / f"cats/{number}.png"
        path.write_bytes(path.read_bytes()[:200])
    source = ImageFolder(tmp_path, transforms.Compose([transforms.RandomCrop(8), transforms.ToTensor()]))
    dataset = CachedDataset(source, source_files=lambda index: source.samples[index][0])
    stats = dataset.warm(1, errors="skip", progress=False)
    assert [text.endswith(f"/{index}.png)") for index, text in sorted(stats.failed.items())] == [True] * 3
    assert stats.entries == 6 and not dataset.__cache_view__().has_unproven_split


def test_the_command_lists_what_it_skips(tmp_path):
    source = """
        import sys
        from worker_cache import CachedDataset
        class Shares:
            def __len__(self): return 9
            def __getitem__(self, index): return 1 / (index - 4)
        def make(): return CachedDataset(Shares(), "cache")
        if __name__ == "__main__":
            from worker_cache._cli.main import main
            sys.exit(main(["warm", "shares.py:make", *sys.argv[1:]]))
    """
    assert "skipped sample 4: ZeroDivisionError" in python(tmp_path, source, "--skip-errors", name="shares.py").stdout
    report = json.loads(python(tmp_path, source, "--skip-errors", "--json", name="shares.py").stdout)
    assert (report["entries"], list(report["failed"])) == (8, ["4"])
    assert "about" in python(tmp_path, source, "--skip-errors", "--dry-run", name="shares.py").stdout


def test_an_unknown_way_to_handle_errors():
    with pytest.raises(ValueError, match="errors='ignore' is not known"):
        CachedDataset([1]).warm(errors="ignore")


@pytest.mark.parametrize("seed", range(3))
def test_a_long_tail_gives_a_range_that_holds_the_real_size(seed):
    sides = np.where(np.random.default_rng(seed).random(1000) < 0.05, 400, 40).tolist()
    dataset = CachedDataset(Made(lambda index: np.zeros((sides[index],) * 2, np.uint8), 1000))
    estimate = dataset.estimate(0)
    least, most = estimate._range
    assert "between" in str(estimate) and least < dataset.warm(0, progress=False).size < most
    assert "between" not in str(CachedDataset(list(range(1000))).estimate(0))


def test_a_sample_that_is_answered_with_none_is_listed_too():
    with pytest.warns(CacheWarning, match="returned None"):
        stats = CachedDataset(Made(lambda index: None if index == 5 else index)).warm(0, errors="skip", progress=False)
    assert (stats.entries, list(stats.failed)) == (7, [5])
