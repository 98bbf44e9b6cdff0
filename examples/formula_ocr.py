"""Formula OCR: an iterable dataset that groups PNGs by size, tokenises, and augments as it goes.

The stream draws its order and its augmentation, so it cannot be recorded, and `only=` caches its slow call.

    python -m examples.formula_ocr
"""

from __future__ import annotations

import random
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, get_worker_info

from examples.comparison import compare
from worker_cache import CachedIterableDataset, DataLoader

FORMULAS, BATCH_SIZE = 240, 8
TOKENS = ["<pad>", r"\alpha", r"\pi", r"\sum", r"\sqrt", *"xyn0123+-=^_"]

Batch = dict[str, torch.Tensor]


def write_formulas(folder: Path) -> dict[Path, str]:
    rng, font, formulas = random.Random(0), ImageFont.load_default(96), {}
    for number in range(FORMULAS):
        latex = " ".join(rng.choices(TOKENS[1:], k=rng.randint(3, 9)))
        page = Image.new("L", (512 * (int(font.getlength(latex)) // 512 + 1), 256), "white")
        ImageDraw.Draw(page).text((0, 64), latex, font=font)
        path = folder / f"{number:04d}.png"
        page.save(path, compress_level=1)
        formulas[path] = latex
    return formulas


def read_ink(path: Path) -> np.ndarray:
    with Image.open(path) as page:
        small = page.convert("L").resize((page.width // 8, page.height // 8), Image.Resampling.LANCZOS)
    return 1 - np.asarray(small, dtype=np.float32) / 255


def tokenise(latex: str) -> torch.Tensor:
    return torch.tensor([TOKENS.index(token) for token in re.findall(r"\\[a-z]+|\S", latex)])


class Formulas(IterableDataset[Batch]):
    def __init__(self, formulas: dict[Path, str]) -> None:
        self.formulas, self.epoch = formulas, 0
        self.by_size: dict[tuple[int, int], list[Path]] = defaultdict(list)
        for path in formulas:
            with Image.open(path) as page:
                self.by_size[page.size].append(path)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Batch]:
        # Every worker makes the same plan for the epoch, then takes its own share of it.
        rng, plan = random.Random(self.epoch), []
        for group in self.by_size.values():
            paths = rng.sample(group, len(group))
            plan += [paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE)]
        rng.shuffle(plan)
        worker = get_worker_info()
        for paths in plan[worker.id :: worker.num_workers] if worker else plan:
            images = torch.from_numpy(np.stack([read_ink(path) for path in paths]))
            yield {
                "images": images * torch.empty(len(paths), 1, 1).uniform_(0.6, 1) + 0.05 * torch.randn_like(images),
                "tokens": pad_sequence([tokenise(self.formulas[path]) for path in paths], batch_first=True),
            }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        formulas = write_formulas(Path(folder))
        cached = CachedIterableDataset(Formulas(formulas), only=read_ink)
        options = {"batch_size": None, "num_workers": 2}
        compare(DataLoader(Formulas(formulas), **options), DataLoader(cached, **options))


if __name__ == "__main__":
    main()
