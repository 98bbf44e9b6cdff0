"""macOS and Windows, as far as a stand-in can show them: another `sys.platform`, and none of Linux's calls."""

import pytest
from support import python

SCRIPT = """
    import os, sys, warnings
    import lmdb, torch, tqdm.auto, zoneinfo
    from torchvision.transforms import v2

    sys.platform, sys.modules["numba"] = os.environ["SYSTEM"], None
    del os.sched_getaffinity, os.register_at_fork, os.posix_fadvise, os.preadv
    if sys.platform == "win32":
        sys.modules["fcntl"] = sys.modules["resource"] = None
    from worker_cache import *
    from worker_cache._cli.main import main

    warned = []
    warnings.showwarning = lambda message, category, *_: warned.append(message) if category is CacheWarning else None
    warnings.simplefilter("always")

    class Numbers:
        name = "numbers"
        def __len__(self): return 8
        def __getitem__(self, index): return torch.full((1, 4, 4), self.double(index)), index
        @cached("cache")
        def double(self, index): return 2 * index

    class Shifted(CachedDataset):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image + 1, label

    if __name__ == "__main__":
        with Shifted(Numbers(), "cache", transform=v2.CenterCrop(2), fuse=True) as data:
            assert isinstance(data, CachedDataset) and data.name == "numbers" and len(data) == 8
            print(data.warm(errors="skip"), data.estimate(), data.stats(), data.path, data, data.dataset.double.stats())
            import pickle
            assert pickle.loads(pickle.dumps(data))[3][0].tolist() == [[[7, 7], [7, 7]]]
            loader = DataLoader(data, 2, sampler=NodeLocalSampler(data), num_workers=1, multiprocessing_context="fork")
            seen = next(iter(loader))[1].tolist()
            loader.load_state_dict(loader.state_dict())
            for images, labels in prefetch(loader):
                assert torch.equal(images[:, 0, 0, 0], 2 * labels + 1)
                seen += labels.tolist()
            assert sorted(seen) == list(range(8))
            print(loader.stats(), fd_budget(loader))
            data.clear()
        stream = CachedIterableDataset(range(4), "cache", transform=lambda number: -number, shuffle=True)
        assert [int(batch) for batch in DataLoader(stream)] == [0, -1, -2, -3]
        assert not os.path.exists("cache") and main(["doctor"]) == 1
        print(len(warned), warned[0])
"""


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_a_script_runs_uncached_with_one_warning(system, tmp_path):
    # torch's own workers take Windows's calls when they see its name.
    script = SCRIPT.replace('num_workers=1, multiprocessing_context="fork"', "") if system == "win32" else SCRIPT
    done = python(tmp_path, script, SYSTEM=system)
    assert done.stdout.splitlines()[-1].startswith(f"1 worker_cache caches on Linux only. On {system}")
    assert "Linux only" in done.stderr
