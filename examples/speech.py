"""Speech: filter banks from lhotse cuts of FLAC files, in batches that a bucketing sampler makes anew each epoch.

The dataset's index is a whole batch of cuts and never repeats, so `cached` keeps the features of each cut instead.

    python examples/speech.py
"""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from lhotse import CutSet, Fbank, Recording
from lhotse.cut import Cut
from lhotse.dataset import DynamicBucketingSampler
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from worker_cache import DataLoader, cached, prefetch

CUTS, RATE = 96, 16_000
FBANK = Fbank()

Batch = dict[str, Any]


def write_cuts(folder: Path) -> CutSet:
    rng, cuts = np.random.default_rng(0), []
    for number in range(CUTS):
        seconds = np.arange(int(rng.uniform(2, 12) * RATE)) / RATE
        voice = 0.3 * np.sin(2 * np.pi * rng.uniform(100, 300) * seconds) + rng.normal(0, 0.02, len(seconds))
        path = folder / f"utterance-{number:03d}.flac"
        soundfile.write(path, voice, RATE)
        cuts.append(Recording.from_file(path).to_cut())
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl")
    return CutSet.from_jsonl_lazy(folder / "cuts.jsonl")


def filter_banks(cut: Cut) -> torch.Tensor:
    return torch.from_numpy(cut.compute_features(FBANK))


class Utterances(Dataset[Batch]):
    def __init__(self, features: Callable[[Cut], torch.Tensor]) -> None:
        self.features = features

    def __getitem__(self, cuts: CutSet) -> Batch:
        features = [self.features(cut) for cut in cuts]
        return {
            "ids": [cut.id for cut in cuts],
            "features": pad_sequence(features, batch_first=True),
            "lengths": torch.tensor([len(each) for each in features]),
        }


def cut_key(cut: Cut) -> tuple[str, float, float]:
    """Whatever changes the features. The whole cut would do, but holds its rank, so ranks would not share entries."""
    return cut.id, cut.start, cut.duration


def bucketing(cuts: CutSet) -> DynamicBucketingSampler:
    return DynamicBucketingSampler(cuts, max_duration=60, num_buckets=4, shuffle=True)


def epoch(name: str, loader: DataLoader, number: int) -> list[Batch]:
    loader.sampler.set_epoch(number)
    start = time.perf_counter()
    batches = list(loader)
    print(f"{name:<9} epoch {number}  {time.perf_counter() - start:.2f} s  {len(batches)} batches")
    return batches


def check(passed: bool, claim: str) -> None:
    if not passed:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}")


def main() -> None:
    features = cached(key=cut_key)(filter_banks)
    with tempfile.TemporaryDirectory() as folder:
        cuts = write_cuts(Path(folder))
        ids = sorted(cuts.ids)
        plain = DataLoader(Utterances(filter_banks), sampler=bucketing(cuts), batch_size=None, num_workers=2)
        fast = DataLoader(Utterances(features), sampler=prefetch(bucketing(cuts)), batch_size=None, num_workers=2)
        expected = epoch("uncached", plain, 0) + epoch("uncached", plain, 1)
        first, second = epoch("filling", fast, 0), epoch("cached", fast, 1)
    stats = features.stats()
    print(stats)

    check(
        [batch["ids"] for batch in first + second] == [batch["ids"] for batch in expected],
        "the sampler gives the same batches under prefetch()",
    )
    check(
        all(
            torch.equal(a["features"], b["features"]) and torch.equal(a["lengths"], b["lengths"])
            for a, b in zip(first + second, expected, strict=True)
        ),
        "cached features equal uncached ones",
    )
    check(
        [batch["ids"] for batch in first] != [batch["ids"] for batch in second]
        and stats.entries == stats.misses == stats.hits == CUTS,
        "features are cached per cut, though the batches change",
    )
    check(
        all(batch["ids"] for batch in first + second)
        and all(sorted(i for batch in seen for i in batch["ids"]) == ids for seen in (first, second)),
        "no batch is empty, and each epoch has every cut once",
    )


if __name__ == "__main__":
    main()
