"""Multi-object tracking: clips of attrs frames that hold hundreds of small tensors and point back at each other.

torch's own loader sends each tensor with a file descriptor, so one clip is more than a limit of 256 allows.

    python examples/video_tracking.py
"""

from __future__ import annotations

import resource
import sys
import tempfile
import time
from pathlib import Path

import attrs
import av
import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from worker_cache import CachedDataset, DataLoader

CLIPS, CLIP_LENGTH, ANIMALS = 12, 16, 8
HEIGHT, WIDTH, SIDE = 480, 640, 24
WORKERS, OPEN_FILES = 2, 256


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
    # What the augmentation did, and who did it.
    shift: int = 0
    worker: int | None = None
    seed: int | None = None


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

    def __getitem__(self, index: int) -> list[Frame]:
        first, clip = index * CLIP_LENGTH, []
        with av.open(str(self.path)) as container:
            container.seek(first * av.time_base // 25)
            for decoded in container.decode(video=0):
                number = round(decoded.time * 25)
                if number < first:  # a seek lands on the key frame before
                    continue
                picture, frame = decoded.to_ndarray(format="rgb24"), Frame(torch.tensor(number))
                for track in range(ANIMALS):
                    top, left = corner(number, track)
                    box = torch.tensor([top, left, top + SIDE, left + SIDE])
                    crop = torch.tensor(picture[top : top + SIDE, left : left + SIDE])
                    frame.instances.append(Instance(frame, torch.tensor(track), box, box[:2] + SIDE // 2, crop))
                clip.append(frame)
                if len(clip) == CLIP_LENGTH:
                    break
        return clip


def jitter(clip: list[Frame]) -> list[Frame]:
    worker = get_worker_info()
    for frame in clip:
        frame.shift, frame.worker, frame.seed = np.random.randint(-8, 9), worker.id, worker.seed
        for instance in frame.instances:
            instance.centroid += frame.shift  # in place is safe: every read is a private copy
    return clip


def identity(batch: list[list[Frame]]) -> list[list[Frame]]:
    return batch


def epoch(name: str, dataset: Dataset[list[Frame]]) -> list[list[Frame]]:
    loader = DataLoader(
        dataset, batch_size=1, collate_fn=identity, num_workers=WORKERS, multiprocessing_context="spawn"
    )
    start, clips, arrivals = time.perf_counter(), [], []
    for (clip,) in loader:
        clips.append(clip)
        arrivals.append(time.perf_counter())
    # A spawned worker imports torch afresh, which takes far longer than so short an epoch.
    started = arrivals[WORKERS - 1]
    each = (arrivals[-1] - started) / (len(clips) - WORKERS)
    print(f"{name:<9} {each * 1000:6.1f} ms a clip, after {started - start:.1f} s to start the workers")
    return clips


def tensors(clip: list[Frame]) -> list[torch.Tensor]:
    """Everything in the clip, as it was before the jitter."""
    found = [frame.number for frame in clip]
    for frame in clip:
        for instance in frame.instances:
            found += [instance.track, instance.box, instance.centroid - frame.shift, instance.crop]
    return found


def check(passed: bool, claim: str) -> None:
    if not passed:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}")


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    with tempfile.TemporaryDirectory() as folder:
        video = Path(folder, "arena.mp4")
        write_video(video)
        expected = epoch("uncached", Clips(video))
        # attrs objects with back-references are stored with pickle, which has to be asked for.
        with CachedDataset(Clips(video), transform=jitter, allow_pickle=True) as dataset:
            epochs = [epoch("filling", dataset), epoch("cached", dataset)]
            stats = dataset.stats()
    print(stats)

    clips = epochs[0] + epochs[1]
    pairs = [
        pair
        for clip, original in zip(clips, expected * 2, strict=True)
        for pair in zip(tensors(clip), tensors(original), strict=True)
    ]
    check(all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs), "cached clips equal uncached ones")
    check(stats.misses == CLIPS and stats.hits == CLIPS, "the second epoch came from the cache")
    frames = [frame for clip in clips for frame in clip]
    check(all(each.frame is frame for frame in frames for each in frame.instances), "back-references are intact")
    check(
        resource.getrlimit(resource.RLIMIT_NOFILE)[1] < len(tensors(clips[0])),
        f"kept {len(clips)} clips of {len(tensors(clips[0]))} tensors under spawn, at a limit of {OPEN_FILES} files",
    )
    seeds = {(number, clip[0].worker, clip[0].seed) for number, seen in enumerate(epochs) for clip in seen}
    shifts = {tuple(frame.shift for frame in clip) for clip in clips}
    check(
        len(seeds) == len({seed for _, _, seed in seeds}) == 2 * WORKERS and len(shifts) == len(clips),
        "seeds and jitter differ by worker and epoch",
    )


if __name__ == "__main__":
    main()
