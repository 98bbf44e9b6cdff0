import re
import subprocess
import sys
import zipfile

import pytest
from support import ROOT, python

import worker_cache


def test_the_public_names():
    names = "CachedDataset CachedIterableDataset cached DataLoader fd_budget prefetch"
    names += " NodeLocalSampler CacheStats Estimate FdBudget LoaderStats"
    names += " CacheError CacheWarning StaleCacheWarning FrozenRandomnessWarning CacheFullWarning"
    assert (
        sorted(worker_cache.__all__) == [name for name in dir(worker_cache) if name[0] != "_"] == sorted(names.split())
    )
    assert all(getattr(worker_cache, name).__doc__ for name in worker_cache.__all__)


def test_importing_changes_nothing_global(tmp_path):
    script = """
        import logging, multiprocessing, os, resource, signal, threading
        import torch

        def state():
            return (
                multiprocessing.get_start_method(allow_none=True),
                torch.multiprocessing.get_sharing_strategy(),
                resource.getrlimit(resource.RLIMIT_NOFILE),
                [signal.getsignal(number) for number in signal.valid_signals()],
                list(logging.root.handlers), logging.root.level, dict(os.environ), threading.active_count(),
                dict(torch.utils.data._utils.collate.default_collate_fn_map),
            )

        before = state()
        from worker_cache import *
        CachedDataset([1, 2]).warm(0)
        print(state() == before)
    """
    assert python(tmp_path, script).stdout.strip() == "True"


def test_no_library_of_pipelines_or_types_is_imported(tmp_path):
    script = """
        import sys
        from worker_cache import *
        list(DataLoader(CachedDataset([1, 2], transform=abs)))
        theirs = "torchvision timm albumentations monai datasets transformers torch_geometric pandas PIL"
        print(sorted(sys.modules.keys() & theirs.split()))
    """
    assert python(tmp_path, script).stdout.strip() == "[]"


def test_the_built_wheel_runs_the_main_job(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, timeout=120)
    with zipfile.ZipFile(next(tmp_path.glob("worker_cache-*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    script = """
        import worker_cache
        dataset = worker_cache.CachedDataset(list(range(8)), "cache")
        dataset.warm(2, multiprocessing_context="fork")
        loader = worker_cache.DataLoader(dataset, 8, num_workers=2, multiprocessing_context="fork")
        print(worker_cache.__file__, next(iter(loader)).sum().item())
    """
    output = python(tmp_path, script, PYTHONPATH=str(tmp_path / "site")).stdout.split()
    assert output == [str(tmp_path / "site/worker_cache/__init__.py"), "28"]
    assert (tmp_path / "site/worker_cache/py.typed").exists()


def modules_that_match(pattern):
    package = ROOT / "worker_cache"
    return [path.relative_to(package) for path in package.rglob("*.py") if re.search(pattern, path.read_text())]


def test_the_loader_and_the_wrappers_leave_the_parts_of_a_cache_alone():
    layers = {path.parts[0] for path in modules_that_match(r"cache\.(location|shared|guard|decoder|records|filler)\b")}
    assert "_batching" in layers and not layers & {"_loader", "_datasets"}


def test_only_one_layer_knows_of_earlier_releases():
    assert {path.parts[0] for path in modules_that_match(r"[Rr]elease \d\.\d")} == {"_compat"}


def test_no_test_module_imports_another():
    importing = re.compile(r"^\s*(from|import) test_", re.MULTILINE)
    assert [path.name for path in (ROOT / "tests").rglob("*.py") if importing.search(path.read_text())] == []
