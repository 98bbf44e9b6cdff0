import gc
import multiprocessing
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image
from support import PRELOAD, Tally, image

from worker_cache._records.disk import record
from worker_cache._system import limits

settings.register_profile(
    "soak", max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", settings.get_profile("soak"), max_examples=25)
settings.load_profile("quick")

# Importing albumentations or lightly would otherwise ask the network for a newer release.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"
# Tests fork, which OpenMP's threads do not survive.
torch.set_num_threads(1)
multiprocessing.set_forkserver_preload(PRELOAD)


def pytest_collection_finish():
    """Otherwise every collection, also in each forked child, would visit all that the tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_temporary_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKER_CACHE_DIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("WORKER_CACHE_RESERVE", "0")


@pytest.fixture(params=["mmap", "lmdb"])
def backend(request):
    return request.param


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def tally(tmp_path):
    return Tally(tmp_path / "tally")


@pytest.fixture
def checksummed(monkeypatch, tmp_path):
    """The keys of the records that any process has checksummed. No read seems to reach the disk."""
    tally, real = Tally(tmp_path / "checksummed"), record.parse

    def parse(raw, key, seed):
        if seed is not None:
            tally.add(key)
        return real(raw, key, seed)

    monkeypatch.setattr(record, "parse", parse)
    monkeypatch.setattr(limits, "blocks_read", lambda: 0)
    return tally


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Twelve pictures of noise in two classes, laid out for `ImageFolder`."""
    root = tmp_path_factory.mktemp("photos")
    for index in range(12):
        (root / str(index % 2)).mkdir(exist_ok=True)
        pixels = image(index, 40)[:, : 30 + index].permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(root / str(index % 2) / f"{index:02}.png")
    return root
