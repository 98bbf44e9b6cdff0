"""Speech: lhotse's own dataset, in batches that its bucketing sampler makes anew for each epoch.

The dataset's index is a whole batch of cuts and never repeats, so `only=` keeps the features of each cut instead.

    python -m examples.speech
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import soundfile
from lhotse import CutSet, Fbank, Recording
from lhotse.cut import Cut
from lhotse.dataset import DynamicBucketingSampler, DynamicUnsupervisedDataset

from examples.comparison import compare
from worker_cache import CachedDataset, DataLoader, prefetch

CUTS, RATE = 96, 16_000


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


def bucketing(cuts: CutSet) -> DynamicBucketingSampler:
    return DynamicBucketingSampler(cuts, max_duration=60, num_buckets=4, shuffle=True)


def main() -> None:
    utterances = DynamicUnsupervisedDataset(Fbank())
    features = CachedDataset(utterances, only=Cut.compute_features)
    with tempfile.TemporaryDirectory() as folder:
        cuts = write_cuts(Path(folder))
        plain = DataLoader(utterances, sampler=bucketing(cuts), batch_size=None, num_workers=2)
        # The sampler is slow too, so `prefetch` runs it ahead on a thread.
        compare(plain, DataLoader(features, sampler=prefetch(bucketing(cuts)), batch_size=None, num_workers=2))


if __name__ == "__main__":
    main()
