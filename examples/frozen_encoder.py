"""Cache the features of a frozen image encoder, and train a small head on them.

    python -m examples.frozen_encoder [--pretrained]

The encoder is torchvision's ResNet-18. Its weights are random unless --pretrained lets torchvision download them.
"""

from __future__ import annotations

import argparse
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import Dataset
from torchvision.models import resnet18

from benchmarks.photos import JpegFolder, cut_jpegs
from worker_cache import CachedDataset, DataLoader

PHOTOS, SIZE, BATCH_SIZE = 1024, 64, 64


class Features(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, photos: JpegFolder, pretrained: bool) -> None:
        self.photos = photos
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.manual_seed(0)
        self.encoder = resnet18(weights="DEFAULT" if pretrained else None)
        self.encoder.fc = nn.Identity()
        self.encoder.to(self.device).eval()

    def __len__(self) -> int:
        return len(self.photos)

    @torch.no_grad()
    def __getitems__(self, indices: list[int]) -> list[tuple[torch.Tensor, int]]:
        images, labels = zip(*(self.photos[index] for index in indices), strict=True)
        pixels = torch.stack(images).to(self.device) / 255
        return list(zip(self.encoder((pixels - 0.45) / 0.225).cpu(), labels, strict=True))

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.__getitems__([index])[0]


def train_head(features: CachedDataset) -> None:
    head = nn.Sequential(nn.BatchNorm1d(512), nn.Linear(512, len(features.photos.classes)))
    optimizer = torch.optim.Adam(head.parameters(), 1e-2)
    loader = DataLoader(features, batch_size=BATCH_SIZE, shuffle=True, num_workers=2)
    for _ in range(5):
        right = 0
        for batch, labels in loader:
            scores = head(batch)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            right += int((scores.argmax(1) == labels).sum())
    print(f"training accuracy: {right / len(features):.0%}\n{loader.stats()}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.frozen_encoder", description=__doc__.splitlines()[0])
    parser.add_argument("--pretrained", action="store_true", help="use ImageNet weights")
    pretrained = parser.parse_args().pretrained
    with tempfile.TemporaryDirectory() as folder:
        cut_jpegs(folder, PHOTOS, SIZE)
        source = Features(JpegFolder(folder, SIZE), pretrained)
        source.__getitems__(list(range(BATCH_SIZE)))  # the first call also sets up the kernels
        start = time.perf_counter()
        list(torch.utils.data.DataLoader(source, batch_size=BATCH_SIZE))
        plain = time.perf_counter() - start
        with CachedDataset(source, decode_batch=BATCH_SIZE) as features:
            # With no workers, the encoder runs in this process, where it can use the GPU.
            start = time.perf_counter()
            features.warm(0, progress=False)
            print(f"a plain pass took {plain:.2f} s, and filling {(time.perf_counter() - start) / plain:.2f}x that")
            train_head(features)


if __name__ == "__main__":
    main()
