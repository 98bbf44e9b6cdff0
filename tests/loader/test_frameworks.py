"""Real training runs under Lightning and accelerate, which rebuild the loader that they are given.

Each test runs this file as a script, at a hard limit of open files, and reads the reports that it writes.
"""

import collections
import importlib.util
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import Dataset, get_worker_info

from worker_cache import CachedDataset, DataLoader

# One epoch holds 16 batches of 40 tensors, so a descriptor for each would pass the limit several times over.
SAMPLES, FIELDS, BATCH_SIZE, EPOCHS, WORKERS, OPEN_FILES = 64, 40, 4, 3, 2, 256
CHECKS = 16
# Without a transform a filled cache can be read with no workers. With one, every epoch crosses from the workers.
MODES = ("plain", "transformed")


def fields_of(index):
    return [torch.arange(8.0) + 100 * index + field for field in range(FIELDS)]


class Counted(Dataset):
    def __init__(self, log):
        self.log = str(log)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        with open(self.log, "a") as log:
            log.write(f"{index}\n")
        return {"index": index, "fields": fields_of(index)}


def note_worker(sample):
    return {**sample, "in_worker": get_worker_info() is not None}


def make_loader(folder, mode):
    dataset = CachedDataset(Counted(folder / f"{mode}.log"), transform=note_worker if mode == "transformed" else None)
    return DataLoader(dataset, batch_size=BATCH_SIZE, shuffle=True, num_workers=WORKERS)


def loss_of(model, batch):
    return (model(batch["fields"][0] / (100 * SAMPLES)) - 1).square().mean()


def write_report(path, epochs, losses, given, used):
    batches = [batch for epoch in epochs for batch in epoch]
    report = {
        "orders": [[index for batch in epoch for index in batch["index"].tolist()] for epoch in epochs],
        "wrong": sum(
            not torch.equal(field[row], expected)
            for batch in batches
            for row, index in enumerate(batch["index"].tolist())
            for field, expected in zip(batch["fields"], fields_of(index), strict=True)
        ),
        "shared": sum(field.is_shared() for batch in batches for field in batch["fields"]),
        "in_workers": all("in_worker" in batch and batch["in_worker"].all() for batch in batches),
        "open_files": len(os.listdir("/proc/self/fd")),
        "limit": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "losses": losses,
        "rebuilt": used is not given,
        "sampler": type(used.sampler).__name__,
        "cache": str(given.dataset.path),
    }
    path.write_text(json.dumps(report))


def train_with_lightning(folder, ranks):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.kept, self.losses = torch.nn.Linear(8, 1), collections.defaultdict(list), []

        def training_step(self, batch):
            loss = loss_of(self.layer, batch)
            self.kept[self.current_epoch].append(batch)
            self.losses.append(loss.item())
            return loss

        def predict_step(self, batch):
            return batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.02)

    # Made before fit(), so rank 0 has its caches before Lightning has launched rank 1 or set any variable.
    loaders = {mode: make_loader(folder, mode) for mode in MODES}
    for mode, loader in loaders.items():
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=ranks,
            strategy="ddp" if ranks > 1 else "auto",
            max_epochs=EPOCHS,
            barebones=True,
        )
        model = Model()
        trainer.fit(model, loader)
        epochs, used = list(model.kept.values()), trainer.train_dataloader
        if ranks == 1:  # on one device, only predict() rebuilds the loader
            epochs.append(trainer.predict(model, loader))
            used = trainer.predict_dataloaders
        write_report(folder / f"{mode}-{trainer.global_rank}.json", epochs, model.losses, loader, used)
        trainer.strategy.barrier()


def train_with_accelerate(folder, ranks):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == ranks
    for mode in MODES:
        loader, model = make_loader(folder, mode), torch.nn.Linear(8, 1)
        model, optimizer, prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.02), loader)
        epochs, losses = [[] for _ in range(EPOCHS)], []
        for kept in epochs:
            for batch in prepared:
                loss = loss_of(model, batch)
                optimizer.zero_grad()
                accelerator.backward(loss)
                optimizer.step()
                kept.append(batch)
                losses.append(loss.item())
        write_report(folder / f"{mode}-0.json", epochs, losses, loader, prepared)


def train(framework, folder, ranks):
    """Run the script, check what holds for every run, and return each mode's reports, by rank."""
    if importlib.util.find_spec(framework) is None:
        pytest.importorskip(framework)  # only to skip: importing it here would add seconds
    caches = folder / "caches"
    caches.mkdir()
    env = {**os.environ, "WORKER_CACHE_DIR": str(caches), "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, __file__, framework, str(folder), str(ranks)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=150)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, output
    for trouble in ("CacheWarning", "CacheFullWarning", "FrozenRandomnessWarning", "Traceback"):
        assert trouble not in output, output
    assert not [path for path in caches.rglob("*") if path.is_file()], "a temporary cache was left behind"

    reports = {
        mode: [json.loads((folder / f"{mode}-{rank}.json").read_text()) for rank in range(ranks)] for mode in MODES
    }
    for mode, by_rank in reports.items():
        decodes = [int(line) for line in (folder / f"{mode}.log").read_text().split()]
        assert set(decodes) == set(range(SAMPLES))
        assert len(decodes) <= SAMPLES + CHECKS * ranks
        for epoch in zip(*(report["orders"] for report in by_rank), strict=True):
            assert sorted(index for order in epoch for index in order) == list(range(SAMPLES))
        for report in by_rank:
            assert report["rebuilt"]
            assert len({tuple(order) for order in report["orders"][:EPOCHS]}) == EPOCHS
            assert report["wrong"] == 0
            assert report["shared"] == 0
            assert report["in_workers"] == (mode == "transformed")
            assert report["limit"] == OPEN_FILES
            assert report["open_files"] < OPEN_FILES // 4
            assert sum(report["losses"][-4:]) < sum(report["losses"][:4])
            assert Path(report["cache"]).is_relative_to(caches)
    return reports


def test_lightning(tmp_path):
    for (report,) in train("lightning", tmp_path, ranks=1).values():
        assert len(report["orders"]) == EPOCHS + 1


def test_accelerate(tmp_path):
    for (report,) in train("accelerate", tmp_path, ranks=1).values():
        assert len(report["orders"]) == EPOCHS


def test_ranks_launched_by_lightning_share_a_temporary_cache(tmp_path):
    for first, second in train("lightning", tmp_path, ranks=2).values():
        assert first["cache"] == second["cache"]
        assert first["sampler"] == second["sampler"] == "DistributedSampler"
        # Samples moved between the ranks, so a cache for each rank would have decoded more than was allowed.
        decoded_apart = sum(len({index for order in rank["orders"] for index in order}) for rank in (first, second))
        assert decoded_apart > SAMPLES + 2 * CHECKS


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    torch.manual_seed(0)
    trainers = {"lightning": train_with_lightning, "accelerate": train_with_accelerate}
    trainers[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
