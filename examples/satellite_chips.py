"""Satellite chips: overlapping windows of a compressed GeoTIFF, where the index is a box, as in torchgeo.

One batch is larger than the 64 MB of /dev/shm that Docker gives a container by default.

    python -m examples.satellite_chips
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import rasterio
import torch
from rasterio.transform import from_origin
from rasterio.windows import Window
from torch.utils.data import Dataset, SubsetRandomSampler

from examples.comparison import compare
from worker_cache import CachedDataset, DataLoader

BANDS, SCENE, CHIP, STRIDE = 4, 1664, 256, 128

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

    def __getitem__(self, box: tuple[slice, slice]) -> Chips:
        window = Window.from_slices(*box)
        with rasterio.open(self.path) as scene:
            return {
                "image": torch.from_numpy(scene.read(window=window, out_dtype="float32") / 10_000),
                "bounds": torch.tensor(scene.window_bounds(window), dtype=torch.float64),
            }


def main() -> None:
    spans = [slice(start, start + CHIP) for start in range(0, SCENE - CHIP + 1, STRIDE)]
    grid = SubsetRandomSampler([(rows, columns) for rows in spans for columns in spans])
    with tempfile.TemporaryDirectory() as folder:
        write_scene(path := Path(folder, "scene.tif"))
        options = {"batch_size": 72, "sampler": grid, "num_workers": 2}
        compare(DataLoader(Scene(path), **options), DataLoader(CachedDataset(Scene(path)), **options))


if __name__ == "__main__":
    main()
