"""Who takes part. A contestant's module is imported only in its own process, and says how the peer is tuned."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Literal

from .base import Contestant


@dataclass(frozen=True)
class Entry:
    name: str
    label: str
    role: Literal["ours", "peer", "reference"]
    location: str
    slow: bool = False  # Reads the workload's `slow_count` samples.
    uses_workers: bool = True
    augments: bool = True

    def load(self) -> type[Contestant]:
        module, name = self.location.split(".")
        return getattr(import_module(f"{__name__}.{module}"), name)


ENTRIES = {
    entry.name: entry
    for entry in (
        Entry("mmap", "worker_cache, mmap", "ours", "ours.Mmap"),
        Entry("lmdb", "worker_cache, LMDB", "ours", "ours.Lmdb"),
        Entry("mmap-torch", "worker_cache, torch's loader", "ours", "ours.MmapUnderTorch"),
        Entry("pfio", "pfio", "peer", "pfio_cache.Pfio"),
        Entry("monai-cache", "MONAI CacheDataset", "peer", "monai_datasets.InMemory"),
        Entry("monai-persistent", "MONAI PersistentDataset", "peer", "monai_datasets.Persistent", slow=True),
        Entry("monai-lmdb", "MONAI LMDBDataset", "peer", "monai_datasets.Lmdb", slow=True),
        Entry("datasets", "Hugging Face datasets", "peer", "hugging_face.HuggingFace"),
        Entry("tensordict", "tensordict", "peer", "tensordict_memmap.Indexed"),
        # A per-sample transform leaves nothing to gather, so augmented it would repeat the row above.
        Entry("tensordict-select", "tensordict + index_select", "peer", "tensordict_memmap.Selected", augments=False),
        Entry("diskcache", "diskcache", "peer", "disk_cache.DiskCache"),
        Entry("litdata", "litdata", "peer", "lit_data.LitData"),
        Entry("uncached", "No cache", "reference", "references.Uncached", slow=True),
        Entry("numpy", "NumPy in RAM, one thread", "reference", "references.Limit", uses_workers=False, augments=False),
    )
}
