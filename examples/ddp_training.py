"""Distributed training in which each node decodes only its share of the data, once, for all of its ranks.

It uses NCCL where there is a GPU for every rank, and gloo on the CPU otherwise.

    torchrun --nproc-per-node 2 examples/ddp_training.py [--cache-dir FOLDER]
"""

from __future__ import annotations

import argparse
import io
import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

from worker_cache import CachedDataset, DataLoader, NodeLocalSampler

Sample = tuple[torch.Tensor, int]


class Tints(Dataset[Sample]):
    """Noisy JPEGs, labelled by their strongest colour. They are made on demand, so no node needs any files."""

    def __len__(self) -> int:
        return 512

    def __getitem__(self, index: int) -> Sample:
        label, jpeg = index % 3, io.BytesIO()
        pixels = np.random.default_rng(index).integers(0, 200, (128, 128, 3), dtype=np.uint8)
        pixels[..., label] += 50
        Image.fromarray(pixels).save(jpeg, "JPEG")
        with Image.open(jpeg) as image:
            return torch.from_numpy(np.array(image.resize((16, 16)))).permute(2, 0, 1), label


def augment(sample: Sample) -> Sample:
    image, label = sample
    return (image.flip(-1) if torch.rand(()) < 0.5 else image) / 255 - 0.5, label


def say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # one write, so that the ranks' lines do not run together


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cache-dir", help="a folder on the node's own disk; without it the cache is temporary")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1, help="for each rank")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"error: start this with torchrun, as in: torchrun --nproc-per-node 2 {sys.argv[0]}")

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)  # each rank augments differently; DDP copies rank 0's weights to the others

    with CachedDataset(Tints(), args.cache_dir, transform=augment) as dataset:
        sampler = NodeLocalSampler(dataset)
        # Every rank calls it: those of one node share the work, with no barrier.
        warmed = dataset.warm(args.workers, indices=sampler.indices, progress=rank == 0)
        say(f"rank {rank}: its node has cached {warmed.entries} samples, for a share of {len(sampler.indices)}")
        loader = DataLoader(dataset, batch_size=32, sampler=sampler, num_workers=args.workers, pin_memory=on_gpu)

        layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 3))
        model = DistributedDataParallel(layers.to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(args.epochs):
            sampler.set_epoch(epoch)
            start, total = time.perf_counter(), torch.zeros((), device=device)
            for images, labels in loader:
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                mean = total.item() / len(loader) / dist.get_world_size()
                say(f"epoch {epoch}  loss {mean:.4f}  {time.perf_counter() - start:.2f} s")
        say(f"rank {rank}: {dataset.stats()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
