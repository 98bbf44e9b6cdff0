"""Runs each example as a user would, and reads what it prints."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
PHOTOS = (sys.executable, "-m", "examples.photos")
SMALL_SHM = ("unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh")


@pytest.fixture
def run(tmp_path):
    def run(*command, status=0):
        cache_dir = tmp_path / "temporary caches"
        cache_dir.mkdir(exist_ok=True)
        env = {**os.environ, "WORKER_CACHE_DIR": str(cache_dir), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, **pipes) as process:
            try:
                out, err = process.communicate(timeout=150)
            finally:
                if process.poll() is None:
                    process.terminate()  # torchrun's ranks are in sessions of their own, and it must end them
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(10)
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == status, out + err
        assert not re.search(r"(Cache|CacheFull|FrozenRandomness)Warning|Traceback", err), err
        assert not [path for path in cache_dir.rglob("*") if path.is_file()], "a temporary cache was left behind"
        return out, err

    return run


def claims(out):
    return re.findall(r"^ok: (.*)$", out, re.MULTILINE)


def hits_and_misses(out):
    assert claims(out) == ["the batches equal the uncached ones"]
    return tuple(map(int, re.search(r"(\d+) hits, (\d+) misses", out).groups()))


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("segmentation", 96),
        ("formula_ocr", 240),
        ("speech", 96),
        pytest.param("video_tracking", 12, marks=pytest.mark.soak),
    ],
)
def test_the_second_epoch_comes_from_the_cache(run, name, calls):
    out, _ = run(sys.executable, "-m", f"examples.{name}")
    assert hits_and_misses(out) == (calls, calls)


def test_satellite_chips_in_a_small_dev_shm(run):
    if not shutil.which("unshare") or subprocess.run([*SMALL_SHM, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("a private mount namespace is not permitted")
    out, _ = run(*SMALL_SHM, sys.executable, "-m", "examples.satellite_chips")
    assert hits_and_misses(out) == (144, 144)


def rows(out):
    return re.findall(r"^(\w.*?) +[\d.]+ +[\d,]+ +[\d.]+x  (.*)$", out, re.MULTILINE)


ROUTES = {
    "no cache": "torch's loader",
    "filling": "workers",
    "all stored, checking": "fused",
    "all stored": "fused",
    "half stored": "workers",
    "all stored, not fused": "workers",
}


@pytest.mark.soak
def test_photos(run):
    pytest.importorskip("skimage")
    out, _ = run(*PHOTOS)
    assert dict(rows(out)) == ROUTES
    assert "4,096 hits, 2,048 misses" in out and re.search(r"half cache: .*\((4[5-9]|5[0-4])% hits", out)
    assert claims(out) == ["warm batches equal uncached ones"]


def test_photos_from_a_folder_of_mixed_images(run, tmp_path):
    image = pytest.importorskip("PIL.Image")
    folder = tmp_path / "my photos"
    (folder / "cats").mkdir(parents=True)
    (folder / "notes.txt").write_text("not an image")
    for name, shape in (("cats/wide.JPG", (30, 90, 3)), ("cats/grey.png", (50, 20)), ("cats/clear.png", (40, 40, 4))):
        image.fromarray(np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)).save(folder / name)
    (folder / "cats/junk.jpg").write_text("not an image")
    (folder / "cats/cut.png").write_bytes((folder / "cats/clear.png").read_bytes()[:900])
    out, _ = run(*PHOTOS, folder)
    first, second, third, *_ = out.splitlines()
    assert "cut.png" in first + second and "junk.jpg" in first + second and third.startswith("3 images")
    assert [name for name, _ in rows(out)] == list(ROUTES)
    assert claims(out) == ["warm batches equal uncached ones"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "{} does not exist"), ("empty", "no images under {}. Put them in one sub-folder for each class.")],
)
def test_photos_refuses_a_bad_folder_in_one_line(run, tmp_path, name, message):
    pytest.importorskip("PIL")
    (tmp_path / "empty").mkdir()
    assert run(*PHOTOS, tmp_path / name, status=1) == ("", f"error: {message.format(tmp_path / name)}\n")


def test_ddp_training(run):
    pytest.importorskip("PIL")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}")
    out, _ = run(*torchrun, "--nproc-per-node=2", "examples/ddp_training.py")
    for rank in range(2):
        assert f"rank {rank}: its node has cached 512 samples, for a share of 512" in out
        assert re.search(rf"rank {rank}: 512 entries.* 768 hits, 0 misses", out), out
    first, _, last = map(float, re.findall(r"loss (\S+)", out))
    assert last < first / 2


def test_slurm_recipe_is_valid_shell(run):
    assert run("bash", "-n", "examples/train.slurm") == ("", "")


@pytest.mark.soak
def test_frozen_encoder(run):
    out, _ = run(sys.executable, "-m", "examples.frozen_encoder")
    assert int(re.search(r"accuracy: (\d+)%", out)[1]) > 80
    assert "Route: gather." in out and "100% of reads were hits" in out
