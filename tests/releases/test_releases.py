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

RELEASES = {"0.1.0": "031767b"}
#: The most decodes that the checks may add to a run.
CHECKS = 16


def install(commit, folder):
    archive, source, site = folder / "release.tar", folder / "source", folder / "site"
    subprocess.run(["git", "archive", "--output", archive, commit], cwd=ROOT, check=True, timeout=60)
    with tarfile.open(archive) as files:
        files.extractall(source, filter="data")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True, timeout=120)
    return site


def run_program(folder, site):
    """What each cache cost, and the folders that exist afterwards."""
    program = Path(__file__).with_name("program.py").read_text()
    report = json.loads(python(folder, program, PYTHONPATH=str(site), WORKER_CACHE_RESERVE="0").stdout)
    assert Path(report["package"]).is_relative_to(site)
    return report["caches"], sorted(folder.glob("caches/*/*"))


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    if not hasattr(os, "memfd_create"):
        pytest.skip("release 0.1.0 does not run on this Python, which is conda-forge's")
    folder = tmp_path_factory.mktemp("work")
    site = install(RELEASES[request.param], tmp_path_factory.mktemp("release"))
    caches, folders = run_program(folder, site)
    assert all(cost["misses"] >= 40 for cost in caches.values())
    return folder, caches, folders


def assert_opens_whole(released, site):
    folder, filled, folders = released
    read, folders_now = run_program(folder, site)
    assert folders_now == folders
    for name, cost in read.items():
        assert (name, cost["misses"], cost["samples"]) == (name, 0, filled[name]["samples"])
        assert cost["decodes"] <= CHECKS, name


def test_todays_code_reads_what_a_release_stored(released):
    assert_opens_whole(released, ROOT)


def test_moving_our_modules_and_raising_our_version_moves_no_identity(released, tmp_path):
    package = shutil.copytree(ROOT / "worker_cache", tmp_path / "worker_cache")
    # Pickles name the other modules, so only these are free to move.
    for old, new in (("_datasets/function", "_datasets/decorator"), ("_datasets/wrapper", "_datasets/base")):
        (package / f"{old}.py").rename(package / f"{new}.py")
        for path in package.rglob("*.py"):
            if path.name != "released.py":
                path.write_text(path.read_text().replace(old.replace("/", "."), new.replace("/", ".")))
    with open(package / "__init__.py", "a") as file:
        file.write('__version__ = "99.0"\n')
    assert_opens_whole(released, tmp_path)
