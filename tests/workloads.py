"""Loops that exhaust torch's loader. Tests run them in this process, and in scripts of their own."""

import gc
import multiprocessing
import os
import time

import psutil
import torch
from support import PRELOAD, Images, epoch, identity, limit_files

from worker_cache import CachedDataset, DataLoader


class Fields(torch.utils.data.Dataset):
    def __init__(self, length, fields, pause=0.0):
        self.length, self.fields, self.pause = length, fields, pause

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.pause if index == 0 else 0)
        return [torch.full((600,), index * 100 + field) for field in range(self.fields)]


RECIPES = {
    "keep every batch": (Fields(600, 3), {"batch_size": 2, "num_workers": 2}),
    "one slow sample": (Fields(48, 40, pause=2.0), {"batch_size": 2, "num_workers": 4}),
    "identity collate": (Fields(256, 5), {"batch_size": 128, "num_workers": 2, "collate_fn": identity}),
}


def run_recipe(name, loader_class, wrap=identity, **options):
    limit_files(256)
    dataset, arguments = RECIPES[name]
    batches = loader_class(wrap(dataset), **arguments, **options)
    served = 0
    for batch in list(batches) if name == "keep every batch" else batches:
        for sample in batch if name == "identity collate" else zip(*batch, strict=True):
            assert [int(field[-1]) for field in sample] == [served * 100 + field for field in range(dataset.fields)]
            served += 1
    assert served == len(dataset)
    return torch.multiprocessing.get_sharing_strategy()


def usage():
    gc.collect()
    time.sleep(0.2)  # a queue's thread closes its pipe after the queue is gone
    process = psutil.Process()
    shared = [line for line in process.memory_maps(grouped=False) if line.perms.endswith("s")]
    return process.num_fds(), len(shared), len(process.children(recursive=True)), len(os.listdir("/dev/shm"))


def stays_flat(method, persistent, epochs):
    multiprocessing.set_forkserver_preload(PRELOAD)
    dataset = CachedDataset(Images(24, side=64), transform=identity)
    train, other = (
        DataLoader(dataset, 4, num_workers=1, multiprocessing_context=method, persistent_workers=persistent)
        for _ in "to"
    )
    kept, first = [], None
    for number in range(epochs):
        for step, pair in enumerate(zip(train, other, strict=True)):
            kept += pair
            if number % 2 and step == 1:
                break
        first = first or usage()
    (files, mappings, *rest), (files_before, mappings_before, *rest_before) = usage(), first
    assert (files, rest) == (files_before, rest_before)
    # A live worker's slots stay mapped, and each of the two needs its second only once the trainer lags.
    assert mappings <= mappings_before + (2 if persistent else 0)
    return len(epoch(kept, 64))
