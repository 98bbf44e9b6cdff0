import multiprocessing
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import PRELOAD, Tally

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Importing albumentations would otherwise ask the network for a newer release.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
# Tests fork, which OpenMP's threads do not survive.
torch.set_num_threads(1)
multiprocessing.set_forkserver_preload(PRELOAD)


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
