"""Formula OCR: an iterable dataset that groups PNGs by size, tokenises, and augments as it goes.

The stream draws its order and its augmentation, so it cannot be recorded, and `cached` wraps only the read.

    python examples/formula_ocr.py
"""

from __future__ import annotations

import random
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, get_worker_info

from worker_cache import DataLoader, cached

FORMULAS, BATCH_SIZE, WORKERS = 240, 8, 2
TOKENS = ["<pad>", r"\alpha", r"\pi", r"\sum", r"\sqrt", *"xyn0123+-=^_"]

Batch = dict[str, Any]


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
    def __init__(self, formulas: dict[Path, str], read: Callable[[Path], np.ndarray]) -> None:
        self.formulas, self.read, self.epoch = formulas, read, 0
        self.by_size: dict[tuple[int, int], list[Path]] = defaultdict(list)
        for path in formulas:
            with Image.open(path) as page:
                self.by_size[page.size].append(path)

    def __iter__(self) -> Iterator[Batch]:
        # Every worker makes the same plan for the epoch, then takes its own share of it.
        rng, plan = random.Random(self.epoch), []
        for group in self.by_size.values():
            paths = rng.sample(group, len(group))
            plan += [paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE)]
        rng.shuffle(plan)
        worker = get_worker_info()
        for paths in plan[worker.id :: worker.num_workers] if worker else plan:
            images = torch.from_numpy(np.stack([self.read(path) for path in paths]))
            yield {
                "images": images * torch.empty(len(paths), 1, 1).uniform_(0.6, 1) + 0.05 * torch.randn_like(images),
                "tokens": pad_sequence([tokenise(self.formulas[path]) for path in paths], batch_first=True),
                "names": [path.name for path in paths],
                "worker": worker.id if worker else 0,
            }


def epoch(name: str, dataset: Formulas, number: int) -> list[Batch]:
    dataset.epoch = number
    torch.manual_seed(number)
    start = time.perf_counter()
    batches = list(DataLoader(dataset, batch_size=None, num_workers=WORKERS))
    print(f"{name:<9} epoch {number}  {time.perf_counter() - start:.2f} s")
    return batches


def check(passed: bool, claim: str) -> None:
    if not passed:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}")


def main() -> None:
    cached_read = cached(read_ink)  # or write @cached() above the function
    with tempfile.TemporaryDirectory() as folder:
        formulas = write_formulas(Path(folder))
        plain, fast = Formulas(formulas, read_ink), Formulas(formulas, cached_read)
        expected = epoch("uncached", plain, 0) + epoch("uncached", plain, 1)
        first, second = epoch("filling", fast, 0), epoch("cached", fast, 1)
    stats = cached_read.stats()
    print(stats)

    check(
        all(
            a["names"] == b["names"] and torch.equal(a["images"], b["images"]) and torch.equal(a["tokens"], b["tokens"])
            for a, b in zip(first + second, expected, strict=True)
        ),
        "cached batches equal uncached ones",
    )
    check(stats.misses == FORMULAS and stats.hits == FORMULAS, "the second epoch came from the cache")
    shares = [[name for batch in second if batch["worker"] == i for name in batch["names"]] for i in range(WORKERS)]
    check(
        all(shares) and sorted(name for share in shares for name in share) == [path.name for path in formulas],
        f"the workers split the formulas, {' + '.join(str(len(share)) for share in shares)}, with none repeated",
    )
    before, after = (
        {name: image for batch in batches for name, image in zip(batch["names"], batch["images"], strict=True)}
        for batches in (first, second)
    )
    check(not any(torch.equal(before[name], after[name]) for name in before), "augmentation varies between epochs")


if __name__ == "__main__":
    main()
