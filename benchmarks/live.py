"""Datasets that draw inside `__getitem__`, and so run live: warm epochs against no cache, with 2 workers."""

from __future__ import annotations

import functools
import random
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import av
import nibabel
import numpy as np
import scipy.ndimage
import skimage.data
import soundfile
import torch
from PIL import Image
from torchvision.transforms import functional

from benchmarks.timing import consume, race, report
from worker_cache import CachedDataset, DataLoader

RATE, FRAMES = 16_000, 120


class Files(torch.utils.data.Dataset[Any]):
    def __init__(self, paths: list[Path], length: int, read: Callable[[Path], Any]) -> None:
        self.paths, self.length, self.read = paths, length, read

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.read(self.paths[index % len(self.paths)]), index


def write_photograph(size: tuple[int, int], path: Path, noise: np.random.Generator) -> None:
    """An enlarged photograph with grain, so that it compresses as a camera's does."""
    pixels = np.asarray(Image.fromarray(skimage.data.astronaut()).resize(size, Image.Resampling.BICUBIC))
    Image.fromarray((pixels + noise.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8)).save(path, quality=90)


def write_volume(path: Path, noise: np.random.Generator) -> None:
    tissue = scipy.ndimage.zoom(noise.normal(0, 300, (16, 16, 10)), 16, order=1)
    nibabel.save(nibabel.Nifti1Image((tissue + noise.normal(0, 20, tissue.shape)).astype(np.int16), np.eye(4)), path)


def write_sound(path: Path, noise: np.random.Generator) -> None:
    soundfile.write(path, scipy.ndimage.gaussian_filter1d(noise.normal(0, 0.2, 15 * RATE), 2), RATE)


def write_video(path: Path, noise: np.random.Generator) -> None:
    """A pan across a photograph."""
    scene = np.asarray(Image.fromarray(skimage.data.astronaut()).resize((1024, 1024), Image.Resampling.BICUBIC))
    top = noise.integers(1024 - 360)
    with av.open(path, "w") as video:
        track = video.add_stream("h264", rate=30, width=640, height=360)
        for left in range(0, 3 * FRAMES, 3):
            frame = np.ascontiguousarray(scene[top : top + 360, left : left + 640])
            video.mux(track.encode(av.VideoFrame.from_ndarray(frame)))
        video.mux(track.encode())


def crop(path: Path) -> torch.Tensor:
    image = Image.open(path).convert("RGB")
    x, y = random.randrange(image.width - 192), random.randrange(image.height - 192)
    return functional.to_tensor(image.crop((x, y, x + 192, y + 192)))


def patch(path: Path) -> torch.Tensor:
    voxels = np.asanyarray(nibabel.load(path).dataobj)
    x, y, z = (random.randrange(size - 96) for size in voxels.shape)
    return torch.from_numpy(voxels[x : x + 96, y : y + 96, z : z + 96].astype(np.float32))


def cut(path: Path) -> torch.Tensor:
    start = random.randrange(11 * RATE)
    return torch.from_numpy(soundfile.read(path, frames=4 * RATE, start=start, dtype="float32")[0])


def load_video(path: Path) -> np.ndarray:
    with av.open(path) as video:
        frames = video.decode(video=0)
        return np.stack([frame.to_ndarray(format="rgb24", width=224, height=126, threads=1) for frame in frames])


def clip(path: Path) -> torch.Tensor:
    start = random.randrange(FRAMES - 16)
    return torch.from_numpy(load_video(path)[start : start + 16].copy())


def resized(path: Path) -> torch.Tensor:
    """As in the recipes for detection: a random scale and a flip, then padding to one size."""
    image, side = Image.open(path).convert("RGB"), random.randrange(480, 801, 32)
    image = functional.resize(image, side - 1, max_size=800)
    pixels = functional.to_tensor(functional.hflip(image) if random.random() < 0.5 else image)
    return torch.nn.functional.pad(pixels, (0, 800 - pixels.shape[2], 0, 800 - pixels.shape[1]))


def thumbnail(path: Path) -> torch.Tensor:
    image = Image.open(path)
    return functional.pil_to_tensor(functional.hflip(image) if random.random() < 0.5 else image)


class Workload(NamedTuple):
    ending: str
    files: int
    samples: int
    batch_size: int
    write: Callable[[Path, np.random.Generator], None]
    read: Callable[[Path], torch.Tensor]
    only: Callable[[Path], Any] | None = None


def photographs(width: int, height: int) -> Callable[[Path, np.random.Generator], None]:
    return functools.partial(write_photograph, (width, height))


WORKLOADS = {
    "192 px crops of 2K PNGs": Workload(".png", 16, 96, 8, photographs(2040, 1356), crop),
    "96^3 patches of 256x256x160 volumes": Workload(".nii.gz", 4, 48, 4, write_volume, patch),
    "4 s cuts of 15 s of FLAC": Workload(".flac", 128, 4096, 32, write_sound, cut),
    "16 frames of 4 s of H.264": Workload(".mp4", 4, 48, 4, write_video, clip, only=load_video),
    "detection: JPEGs with live resizing": Workload(".jpg", 128, 384, 8, photographs(640, 480), resized),
    "nothing to cache: cuts of WAV": Workload(".wav", 128, 8192, 32, write_sound, cut),
    "nothing to gain: 16 px PNGs": Workload(".png", 512, 16384, 128, photographs(16, 16), thumbnail),
}


def measure(title: str, folder: Path) -> None:
    ending, count, length, batch_size, write, read, only = WORKLOADS[title]
    paths = [folder / f"{number}{ending}" for number in range(count)]
    for number, path in enumerate(paths):
        write(path, np.random.default_rng(number))
    plain = Files(paths, length, read)
    cached = CachedDataset(Files(paths, length, read), folder / "cache", only=only)
    for index in range(count):
        samples = [(random.seed(index), each[index][0])[1] for each in (plain, cached)]
        if not torch.equal(*samples):
            raise SystemExit("the datasets gave different samples")
    options = {"batch_size": batch_size, "shuffle": True, "num_workers": 2, "persistent_workers": True}
    loaders = {
        "no cache": DataLoader(plain, **options),
        "warm": DataLoader(cached, **options),
    }
    report(title, race({label: functools.partial(consume, each) for label, each in loaders.items()}, 5), length)
    print(f"  the cache is {cached.stats().size / sum(path.stat().st_size for path in paths):.1f} times the files")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*Nothing is cached")
    for name in WORKLOADS:
        if all(word in name for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as temporary:
                measure(name, Path(temporary))
