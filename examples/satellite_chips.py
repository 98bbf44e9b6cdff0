"""Satellite chips: overlapping windows of a compressed GeoTIFF, which each worker opens for itself.

One batch is larger than the 64 MB of /dev/shm that Docker gives a container by default.

    python examples/satellite_chips.py
"""

from __future__ import annotations

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
import torch
from rasterio.transform import from_origin
from rasterio.windows import Window
from torch.utils.data import Dataset

from worker_cache import CachedDataset, DataLoader

BANDS, SCENE, CHIP, STRIDE = 4, 1664, 256, 128
BATCH_SIZE, WORKERS = 72, 2

Chips = dict[str, torch.Tensor]


def write_scene(path: Path) -> None:
    rows, columns = np.mgrid[:SCENE, :SCENE]
    terrain = 3000 + 1500 * np.sin(rows / 90) * np.cos(columns / 140)
    bands = terrain.astype(np.uint16) + np.random.default_rng(0).integers(0, 64, (BANDS, SCENE, SCENE), np.uint16)
    place = {"crs": "EPSG:32633", "transform": from_origin(500_000, 4_600_000, 10, 10)}
    layout = {"width": SCENE, "height": SCENE, "count": BANDS, "dtype": "uint16", "tiled": True}
    with rasterio.open(path, "w", driver="GTiff", compress="lzw", predictor=2, **place, **layout) as scene:
        scene.write(bands)


class Scene(Dataset[Chips]):
    def __init__(self, path: Path) -> None:
        self.path = path
        starts = range(0, SCENE - CHIP + 1, STRIDE)
        self.corners = [(column, row) for row in starts for column in starts]
        self.handle: rasterio.DatasetReader | None = None

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, index: int) -> Chips:
        if self.handle is None:  # a GDAL handle must not cross a fork
            self.handle = rasterio.open(self.path)
        window = Window(*self.corners[index], CHIP, CHIP)
        return {
            "image": torch.from_numpy(self.handle.read(window=window, out_dtype="float32") / 10_000),
            "bounds": torch.tensor(self.handle.window_bounds(window), dtype=torch.float64),
        }


def mirror(chip: Chips) -> Chips:
    return {**chip, "image": chip["image"].flip(-1)}


def epoch(name: str, dataset: Dataset[Chips]) -> list[Chips]:
    order = torch.Generator().manual_seed(0)
    loader = DataLoader(dataset, batch_size=BATCH_SIZE, shuffle=True, num_workers=WORKERS, generator=order)
    start = time.perf_counter()
    batches = list(loader)
    print(f"{name:<34} {time.perf_counter() - start:.2f} s")
    return batches


def equal(batches: list[Chips], expected: list[Chips]) -> bool:
    return all(torch.equal(a[field], b[field]) for a, b in zip(batches, expected, strict=True) for field in b)


def check(passed: bool, claim: str) -> None:
    if not passed:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, cache_dir = Path(folder, "scene.tif"), Path(folder, "cache")
        write_scene(path)
        expected = epoch("uncached", Scene(path))

        with CachedDataset(Scene(path), cache_dir) as chips:
            warmed = chips.warm(WORKERS)
            check(equal(epoch("cached", chips), expected), "cached chips equal uncached ones")
            check(warmed.complete and chips.stats().misses == 0, "after warm(), epoch 1 had no miss")
            check(chips.handle is None, "only workers opened the GeoTIFF")

        # What a later run does. A transform is not part of the cache, so adding one keeps the entries.
        with CachedDataset(Scene(path), cache_dir, transform=mirror) as chips:
            batches = epoch("cached, reopened with a transform", chips)
            stats = chips.stats()
    print(stats)
    check(equal(batches, [mirror(batch) for batch in expected]), "transformed chips equal uncached ones")
    check(stats.misses == 0 and stats.hits == len(chips), "the reopened cache started warm")
    batch_mib, shm_mib = batches[0]["image"].nbytes >> 20, shutil.disk_usage("/dev/shm").total >> 20
    print(f"loaded batches of {batch_mib} MiB with a /dev/shm of {shm_mib} MiB")


if __name__ == "__main__":
    main()
