import io
import json
import os
import subprocess
import sys
import time

import pytest
import torch
from support import (
    Images,
    Made,
    Stream,
    cache_warnings,
    damage_sample,
    filled,
    flip,
    isolated,
    limit_files,
    python,
    read_all,
    snapshot,
)

from worker_cache import CachedDataset, CachedIterableDataset, cached
from worker_cache._cli.main import main


@pytest.fixture
def run(capsys):
    def call(*arguments, code=0):
        assert main(list(map(str, arguments))) == code
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return call


def build(cache_dir, side, days=0, **options):
    def fill():
        with cache_warnings(), filled(Images(side=side), cache_dir, **options) as dataset:
            return dataset.path

    path = isolated(fill)
    os.utime(path / "lock", (time.time() - days * 86400,) * 2)
    return path


def test_ls_and_info(run, cache_dir, backend):
    first, second = (build(cache_dir, side, days, backend=backend) for side, days in ((8, 3), (9, 0)))
    before = snapshot(cache_dir)
    (row,) = (line for line in run("ls", cache_dir).splitlines() if first.name in line)
    assert "24 of 24" in row and "complete" in row and "3 d ago" in row
    text = run("info", cache_dir)
    assert "(tensor uint8[3, 8, 8], int)" in text and f"from {first.name}: attribute side changed from 8 to 9" in text
    (facts,) = run("ls", second, "--json")
    assert (facts["dataset"], facts["entries"], facts["complete"], facts["backend"]) == ("Images", 24, True, backend)
    assert snapshot(cache_dir) == before


def test_info_covers_compression_streams_and_functions(run, cache_dir, backend):
    filled(Made(lambda i: torch.zeros(10_000)), cache_dir, compression="zstd", backend=backend)
    list(CachedIterableDataset(Stream(), cache_dir, backend=backend))
    cached(cache_dir, backend=backend)(abs)(1)
    by_kind = {each["kind"]: each for each in run("info", cache_dir, "--json")}
    assert by_kind["dataset"]["compression"] == "zstd" and by_kind["dataset"]["compression_ratio"] > 50
    assert (by_kind["stream"]["entries"], by_kind["stream"]["complete"], by_kind["function"]["entries"]) == (
        20,
        True,
        1,
    )
    assert sum(each["checked"] for each in run("verify", cache_dir, "--json")) == 29
    run("clear", cache_dir, "--yes")
    assert not list(cache_dir.iterdir())


@pytest.mark.parametrize("harm", ["entry", "truncation", "missing file", "manifest"])
def test_verify_finds_damage_and_repair_removes_it(run, cache_dir, backend, harm):
    path = build(cache_dir, 8, backend=backend)
    assert "24 entries checked, nothing damaged" in run("verify", cache_dir)
    if harm == "entry":
        damage_sample(path, 5)
    elif harm == "missing file":
        next(path.glob("data*")).unlink()
    elif harm == "truncation":
        os.truncate(data := next(path.glob("data*")), data.stat().st_size - 10)
    else:
        flip(path / "manifest.json", 90)
    before = snapshot(cache_dir)
    assert "--repair" in run("verify", cache_dir, code=1) and snapshot(cache_dir) == before
    assert path.name in run("ls", cache_dir)
    assert run("verify", cache_dir, "--repair", "--json")[0]["repaired"]
    run("verify", cache_dir)
    read_all(CachedDataset(Images(), cache_dir, backend=backend))


def test_prune_by_age_and_size_spares_what_is_in_use(run, cache_dir):
    used, old, middle, new = (build(cache_dir, side, days) for side, days in ((30, 90), (31, 60), (32, 9), (33, 1)))
    holder = CachedDataset(Images(side=30), cache_dir)
    os.utime(used / "lock", (0, 0))
    command = [sys.executable, "-m", "worker_cache", "prune", cache_dir, "--older-than", "30 days", "--yes"]
    assert f"Sparing {used.name}" in subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    assert [path.exists() for path in (used, old, middle, new)] == [True, False, True, True]
    run("prune", cache_dir, "--max-size", "170kB", "-y")
    assert [path.exists() for path in (used, middle, new)] == [True, False, True] and holder.stats().complete


def test_prune_spares_caches_that_a_job_has_closed_to_save_descriptors(cache_dir, backend):
    def prune():
        command = [sys.executable, "-m", "worker_cache", "prune", cache_dir, "--max-size", "1", "--yes"]
        subprocess.run(command, capture_output=True, timeout=60)
        return len(list(cache_dir.glob("Images-*")))

    def job():
        limit_files(len(os.listdir("/proc/self/fd")) + 100)
        with cache_warnings():
            shards = [filled(Images(length), cache_dir, backend=backend) for length in range(1, 61)]
        assert prune() == 60
        for shard in shards[:50]:
            shard.close()
        assert prune() == 10

    isolated(job)


@pytest.mark.parametrize(("answer", "code"), [("y\n", 0), ("n\n", 1), ("", 1)])
def test_deleting_asks_first(run, cache_dir, monkeypatch, answer, code):
    path = build(cache_dir, 8)
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    assert path.name in run("clear", cache_dir, code=code) and path.exists() == bool(code)


def test_clear_deletes_nothing_of_others_and_follows_no_link(run, cache_dir, tmp_path):
    inside, outside, newer = build(cache_dir, 8), build(tmp_path / "elsewhere", 9), build(cache_dir, 10)
    (newer / "manifest.json").write_text('{"format": 7, "tool": "worker-cache"}')
    (cache_dir / outside.name).symlink_to(outside)
    (inside / "rank0of1-worker0of1").symlink_to(outside)
    lookalike = cache_dir / "Mine-0123456789abcdef"
    lookalike.mkdir()
    foreign = [cache_dir / "data", inside / "notes.txt", lookalike / "data", lookalike / "manifest.json"]
    for path in foreign:
        path.write_text("{}")
    before = snapshot(outside), snapshot(newer)
    assert "format version 7" in run("clear", cache_dir, "--yes", code=1)
    assert all(path.exists() for path in foreign) and not (inside / "data").exists()
    assert (snapshot(outside), snapshot(newer)) == before


FACTORY = """
    import collections
    from support import *

    Sample = collections.namedtuple("Sample", "image label")

    def load(index):
        if index == int(os.environ.get("BAD", -1)):
            raise ValueError("bad header")
        return Sample(image(index), index)

    def make():
        print("noise")
        return CachedDataset(Made(load), "cache")

    def temporary():
        return CachedDataset(Images())

    if __name__ == "__main__":
        dataset = make()
        print(type(dataset[0]) is Sample, dataset.stats().misses)
"""


def test_warm(tmp_path, capfd, monkeypatch):
    assert python(tmp_path, FACTORY, name="factory.py").stdout.split()[1:] == ["True", "1"]
    monkeypatch.chdir(tmp_path)
    isolated(main, ["clear", "cache", "--yes"])

    def warm(*arguments, code=0):
        capfd.readouterr()
        assert isolated(lambda: (main(["warm", *arguments]), sys.stdout.flush())[0]) == code
        return capfd.readouterr()

    assert json.loads(warm("factory:make", "--dry-run", "--json").out)["size"] > 8 * 192
    with monkeypatch.context() as patch:
        patch.setenv("BAD", "5")
        assert "sample 5" in warm("factory.py:make", code=1).err
    assert "8 entries" in warm("factory.py:make", "--workers", "2").out
    # What the command stored serves the same file run as a script.
    assert python(tmp_path, FACTORY, name="factory.py").stdout.split()[1:] == ["True", "0"]
    mistakes = {"factory": "module:function", "nowhere:make": "no module", "nowhere.py:make": "no Python file"}
    mistakes |= {
        "factory:nothing": "has no",
        "factory:load": "no arguments",
        "factory:temporary": "no cache_dir",
        "os:getcwd": "a str",
    }
    for target, words in mistakes.items():
        output = warm(target, code=2).err
        assert words in output and "Traceback" not in output


def test_warm_under_torchrun(tmp_path):
    (tmp_path / "factory.py").write_text(
        "from support import *\ndef make(): return CachedDataset(Images(40, Tally('tally')), 'cache')"
    )
    script = "import sys\nfrom worker_cache._cli.main import main\nsys.exit(main(sys.argv[1:]))"
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    assert (
        python(tmp_path, script, "warm", "factory:make", "--workers", 1, launcher=launcher).stdout.count("40 entries")
        == 1
    )
    assert len((tmp_path / "tally").read_text().splitlines()) <= 40 + 2 * 8


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["ls", "/no/such/folder"], "does not exist"),
        (["info", __file__], "not a folder"),
        (["ls", "~no-such-user/x"], "cannot be followed"),
        (["doctor", f"{__file__}/x"], "not a folder"),
        (["verify", "."], "no cache"),
        (["prune", "."], "--older-than"),
        (["prune", ".", "--older-than", "3m"], "ambiguous"),
        (["prune", ".", "--max-size", "1,5G"], "comma"),
        ([], "examples:"),
    ],
)
def test_mistakes_get_a_message_and_code_2(run, arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert words in run(*arguments, code=2)


def test_doctor(run, cache_dir):
    isolated(lambda: (CachedDataset(Images()), os._exit(0)) if not os.fork() else os.wait())
    checks = {check["name"]: check for check in run("doctor", cache_dir, "--json")}
    assert {"open files", "/dev/shm", "start method", "file system", "free space"} < set(checks)
    assert all(check["advice"] for check in checks.values()) and not checks["leftover caches"]["ok"]
    assert "The next temporary cache deletes them" in run("doctor")


def test_doctor_fails_where_the_main_job_does(run, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import fcntl\ndel fcntl.lockf")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (line,) = (line for line in run("doctor", tmp_path, code=1).splitlines() if "trial run" in line)
    assert line.startswith("FAIL") and "lockf" in line
    assert [path.name for path in tmp_path.iterdir() if path.name.startswith("tmp")] == []


def test_a_python_without_memfd_create(run, tmp_path, monkeypatch):
    """conda-forge's builds are like this."""
    (tmp_path / "sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', None)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "filled a tiny cache" in run("doctor", tmp_path)


def test_reporting_commands_do_not_import_torch(tmp_path, cache_dir):
    build(cache_dir, 8)
    script = f"""
        import sys
        from worker_cache._cli.main import main
        for command in (["ls"], ["info"], ["verify"], ["doctor"], ["prune", "--older-than", "1d"]):
            assert main([*command, {str(cache_dir)!r}]) == 0
        assert "torch" not in sys.modules
    """
    assert "Nothing to delete" in python(tmp_path, script).stdout


@pytest.mark.parametrize("command", ["ls", "info", "warm", "verify", "prune", "clear", "doctor"])
def test_each_commands_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"examples:\n  worker-cache {command} " in capsys.readouterr().out
