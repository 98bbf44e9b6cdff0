"""Each release is installed from the history and fills caches of every kind, which today's code must open whole."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support import ROOT, python

#: The commit of each release, and the programs that it can run beyond the first release's.
RELEASES = {"0.1.0": ("031767b", []), "0.2.0": ("cf24198", ["program_0_2"])}
#: The most decodes that the checks may add to a run.
CHECKS = 16

pytestmark = pytest.mark.timeout(400)


def install(commit, folder):
    archive, source, site = folder / "release.tar", folder / "source", folder / "site"
    subprocess.run(["git", "archive", "--output", archive, commit], cwd=ROOT, check=True, timeout=60)
    with tarfile.open(archive) as files:
        files.extractall(source, filter="data")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True, timeout=120)
    return site


def run_programs(folder, site, later_programs):
    """What each cache cost, the other results, and the folders that exist afterwards."""
    for name in later_programs:
        shutil.copy(Path(__file__).with_name(f"{name}.py"), folder)
    program = Path(__file__).with_name("program_0_1.py").read_text()
    report = json.loads(python(folder, program, *later_programs, PYTHONPATH=str(site), WORKER_CACHE_RESERVE="0").stdout)
    assert Path(report["package"]).is_relative_to(site)
    return report["caches"], report["results"], sorted(folder.glob("caches/*/*"))


def with_modules_moved(site):
    """A copy of today's code with a higher version, in which modules that identities once named have other names."""
    package = shutil.copytree(ROOT / "worker_cache", site / "worker_cache")
    for old, new in (("_datasets/function", "_datasets/decorator"), ("_datasets/wrapper", "_datasets/base")):
        (package / f"{old}.py").rename(package / f"{new}.py")
        for path in package.rglob("*.py"):
            if path.name != "released.py":
                path.write_text(path.read_text().replace(old.replace("/", "."), new.replace("/", ".")))
    with open(package / "__init__.py", "a") as file:
        file.write('__version__ = "99.0"\n')
    return site


@pytest.mark.parametrize(
    ("release", "is_moved"), [("0.1.0", True), ("0.2.0", False), pytest.param("0.1.0", False, marks=pytest.mark.soak)]
)
def test_todays_code_reads_what_a_release_stored_pickled_and_saved(release, is_moved, tmp_path_factory):
    if release == "0.1.0" and not hasattr(os, "memfd_create"):
        pytest.skip("release 0.1.0 does not run on this Python, which is conda-forge's")
    commit, programs = RELEASES[release]
    folder = tmp_path_factory.mktemp("work")
    filled, results, folders = run_programs(folder, install(commit, tmp_path_factory.mktemp("release")), programs)
    assert [name for name, cost in filled.items() if cost["misses"] < 40] == []

    today = with_modules_moved(tmp_path_factory.mktemp("moved")) if is_moved else ROOT
    read, results_now, folders_now = run_programs(folder, today, programs)
    assert folders_now == folders
    assert results_now == results
    for name, cost in read.items():
        assert (name, cost["misses"], cost["samples"]) == (name, 0, filled[name]["samples"])
        assert cost["decodes"] <= CHECKS, name


EDITED = """
    import pathlib, sys, warnings
    from worker_cache import CachedDataset, CacheError

    class Texts:
        def __len__(self):
            return 4
        def __getitem__(self, index):
            return pathlib.Path(f"{index}.txt").read_text()

    warnings.simplefilter("ignore")
    for folder, count in zip(sys.argv[1::2], sys.argv[2::2]):
        try:
            data = CachedDataset(Texts(), folder, spot_check=False)
            print("".join(data[:int(count)]), data.stats().misses)
        except CacheError as error:
            print(str(error).partition(" has ")[2][:16])
"""


def test_a_release_refuses_a_new_cache_and_goes_on_with_its_own(tmp_path_factory):
    folder, site = tmp_path_factory.mktemp("work"), install(RELEASES["0.2.0"][0], tmp_path_factory.mktemp("release"))

    def run(code, letters, *arguments):
        for index, letter in enumerate(letters):
            (folder / f"{index}.txt").write_text(letter)
        return python(folder, EDITED, *arguments, PYTHONPATH=str(code)).stdout.splitlines()

    assert run(site, "abcd", "old", 2) == ["ab 2"]
    assert run(ROOT, "abcd", "old", 4, "new", 4) == ["abcd 2", "abcd 4"]
    assert run(site, "abcd", "old", 4, "new", 4) == ["abcd 0", "format version 2"]
    # The entries of the release list no files, and so keep the checks that they had.
    assert run(ROOT, "ABCD", "old", 4, "new", 4) == ["abCD 2", "ABCD 4"]


FROZEN_UNASKED = """
    import json, random, sys, warnings, torch
    from worker_cache import CachedDataset, CachedIterableDataset, cached

    class Noise:
        def __len__(self):
            return 8
        def __getitem__(self, index):
            return random.random()

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (random.random() for _ in range(8))

    def noise(index):
        return random.random()

    warnings.simplefilter("ignore")
    results = []
    for options in json.loads(sys.argv[1]):
        function = cached("cache", read_only=bool(options))(noise)
        samples = CachedDataset(Noise(), "cache", **options)[:], CachedIterableDataset(Stream(), "cache", **options)
        results.append([*map(list, samples), list(map(function, range(8)))])
    print(json.dumps(results))
"""


def test_what_a_release_froze_unasked_is_served_only_to_those_who_ask(tmp_path_factory):
    folder, site = tmp_path_factory.mktemp("work"), install(RELEASES["0.2.0"][0], tmp_path_factory.mktemp("release"))
    (frozen,) = json.loads(python(folder, FROZEN_UNASKED, "[{}]", PYTHONPATH=str(site)).stdout)
    ways = json.dumps([{}, {"freeze_random": True}, {"read_only": True}])
    unasked, *asked = json.loads(python(folder, FROZEN_UNASKED, ways, PYTHONPATH=str(ROOT)).stdout)
    assert asked == [frozen, frozen]
    assert all(set(old).isdisjoint(new) for old, new in zip(frozen, unasked, strict=True))
