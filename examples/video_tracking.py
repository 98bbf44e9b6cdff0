"""Multi-object tracking: clips of attrs frames that hold hundreds of small tensors and point back at each other.

`only=` caches the method that decodes a clip's pictures. The rest, with its random jitter, runs on every read.
torch's own loader sends each tensor with a file descriptor, so one clip is more than a limit of 256 allows.

    python -m examples.video_tracking
"""

from __future__ import annotations

import resource
import tempfile
from pathlib import Path

import attrs
import av
import numpy as np
import torch
from torch.utils.data import Dataset

from examples.comparison import compare
from worker_cache import CachedDataset, DataLoader

CLIPS, CLIP_LENGTH, ANIMALS = 12, 16, 8
HEIGHT, WIDTH, SIDE = 480, 640, 24
OPEN_FILES = 256


@attrs.define(eq=False)
class Instance:
    frame: Frame = attrs.field(repr=False)
    track: torch.Tensor
    box: torch.Tensor
    centroid: torch.Tensor
    crop: torch.Tensor


@attrs.define(eq=False)
class Frame:
    number: torch.Tensor
    instances: list[Instance] = attrs.Factory(list)


def corner(number: int, track: int) -> tuple[int, int]:
    return 20 + 55 * track, (70 * track + 3 * number) % (WIDTH - SIDE)


def write_video(path: Path) -> None:
    floor = np.random.default_rng(0).integers(0, 60, (HEIGHT, WIDTH, 3), dtype=np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=WIDTH, height=HEIGHT, pix_fmt="yuv420p")
        for number in range(CLIPS * CLIP_LENGTH):
            picture = floor.copy()
            for track in range(ANIMALS):
                top, left = corner(number, track)
                picture[top : top + SIDE, left : left + SIDE] = (255, 30 * track, number % 256)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())


class Clips(Dataset[list[Frame]]):
    def __init__(self, path: Path) -> None:
        self.path = path

    def __len__(self) -> int:
        return CLIPS

    def read_pictures(self, first: int) -> np.ndarray:
        with av.open(str(self.path)) as container:
            container.seek(first * av.time_base // 25)
            # A seek lands on the key frame before.
            frames = (each for each in container.decode(video=0) if round(each.time * 25) >= first)
            return np.stack([next(frames).to_ndarray(format="rgb24", threads=1) for _ in range(CLIP_LENGTH)])

    def __getitem__(self, index: int) -> list[Frame]:
        first, clip = index * CLIP_LENGTH, []
        for number, picture in enumerate(self.read_pictures(first), first):
            frame = Frame(torch.tensor(number))
            for track in range(ANIMALS):
                top, left = np.add(corner(number, track), np.random.randint(4, size=2))
                box = torch.tensor([top, left, top + SIDE, left + SIDE])
                crop = torch.tensor(picture[top : top + SIDE, left : left + SIDE])
                frame.instances.append(Instance(frame, torch.tensor(track), box, box[:2] + SIDE // 2, crop))
            clip.append(frame)
        return clip


def tensors_of(clips: list[list[Frame]]) -> list[list[torch.Tensor]]:
    instances = [instance for clip in clips for frame in clip for instance in frame.instances]
    return [[each.frame.number, each.track, each.box, each.centroid, each.crop] for each in instances]


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    with tempfile.TemporaryDirectory() as folder:
        write_video(video := Path(folder, "arena.mp4"))
        clips = CachedDataset(Clips(video), only="read_pictures")
        options = {"collate_fn": list, "num_workers": 2}
        compare(DataLoader(Clips(video), **options), DataLoader(clips, **options), tensors_of)


if __name__ == "__main__":
    main()
