"""MONAI's three caches, under torch's loader and collation, which skip MONAI's handling of metadata."""

from __future__ import annotations

from pathlib import Path

from monai.data import CacheDataset, LMDBDataset, PersistentDataset, set_track_meta
from monai.transforms import Transform

from ..decoded import Decoded
from ..workloads import Sample
from .base import Contestant

set_track_meta(False)


class _Decode(Transform):
    """MONAI caches the output of the leading `Transform`s that are not random."""

    def __init__(self, decoded: Decoded) -> None:
        self.decoded = decoded

    def __call__(self, data: int) -> Sample:
        return self.decoded[data]


def _key(index: int) -> bytes:
    """Cheaper than the default, a hash of the pickled item."""
    return b"%d" % index


class InMemory(Contestant):
    """Hands out the cached tensors themselves, with no copy."""

    def fill(self, decoded: Decoded, folder: Path) -> None:
        dataset = CacheDataset(range(len(decoded)), _Decode(decoded), progress=False, copy_cache=False)
        self.read = dataset.__getitem__


class Persistent(Contestant):
    """One `torch.save` file per sample, loaded with the quicker, unrestricted unpickler."""

    def fill(self, decoded: Decoded, folder: Path) -> None:
        dataset = PersistentDataset(range(len(decoded)), _Decode(decoded), folder, hash_func=_key, weights_only=False)
        for index in range(len(decoded)):
            dataset[index]
        self.read = dataset.__getitem__


class Lmdb(Contestant):
    """`torch.save` records in LMDB."""

    def fill(self, decoded: Decoded, folder: Path) -> None:
        dataset = LMDBDataset(
            range(len(decoded)), _Decode(decoded), folder, hash_func=_key, progress=False, lmdb_kwargs={"sync": False}
        )
        # The first read walks every key and opens the reader. Here it happens once, and forked workers inherit it.
        dataset[0]
        self.read = dataset.__getitem__
