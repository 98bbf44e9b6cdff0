"""The uncached datasets: each function writes seeded files into a folder and returns a dataset that decodes them."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

from benchmarks.photos import JpegFolder, cut_jpegs

_RATE = 16_000
_TOKENS = 128


def photographs(folder: Path, count: int, *, size: int) -> JpegFolder:
    cut_jpegs(folder, count, size)
    return JpegFolder(folder, size)


class Clips:
    """FLAC files as (float32 waveform, label)."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        wave, _ = soundfile.read(self.paths[index], dtype="float32")
        return torch.from_numpy(wave), index % 10


def clips(folder: Path, count: int) -> Clips:
    """Noisy tones of 0.5 to 3 seconds."""
    rng = np.random.default_rng(0)
    paths = [folder / f"{number:07d}.flac" for number in range(count)]
    for path in paths:
        seconds = np.arange(rng.integers(_RATE // 2, 3 * _RATE), dtype=np.float32) / _RATE
        tone = np.sin(2 * np.pi * rng.uniform(100, 2000) * seconds)
        soundfile.write(path, 0.4 * tone + 0.05 * rng.random(len(tone), dtype=np.float32), _RATE)
    return Clips(paths)


class Documents:
    """JSON files as dicts of two strings, a tensor of hashed words and a label."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        record = json.loads(self.paths[index].read_bytes())
        words = record["text"].encode().split()
        tokens = np.zeros(_TOKENS, dtype=np.int64)
        tokens[: len(words)] = [zlib.crc32(word) % 50_000 for word in words]
        return {
            "id": record["id"],
            "text": record["text"],
            "tokens": torch.from_numpy(tokens),
            "label": record["label"],
        }


def documents(folder: Path, count: int) -> Documents:
    """Texts of made-up words."""
    rng = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyzé")
    vocabulary = np.array(["".join(rng.choice(letters, rng.integers(2, 10))) for _ in range(2000)])
    paths = [folder / f"{number:07d}.json" for number in range(count)]
    for number, path in enumerate(paths):
        text = " ".join(rng.choice(vocabulary, rng.integers(16, _TOKENS)))
        path.write_text(json.dumps({"id": f"document-{number}", "text": text, "label": number % 10}))
    return Documents(paths)
