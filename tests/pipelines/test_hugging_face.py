"""Hugging Face's datasets, and the trainers and loaders of other libraries."""

import datasets
import pytest
import torch
import torch_geometric
import transformers
from support import Made, assert_as_uncached, assert_same, filled, seeded_epochs
from torchvision.transforms import v2

from worker_cache import CachedDataset


def pictures(root):
    paths = sorted(map(str, root.rglob("*.png")))
    table = datasets.Dataset.from_dict({"image": paths, "labels": [index % 2 for index in range(len(paths))]})
    return table.cast_column("image", datasets.Image())


def augmented(root, size=16):
    pipeline = v2.Compose([v2.Resize(24), v2.RandomCrop(size), v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)])

    def prepare(batch):
        batch["pixel_values"] = [pipeline(picture.convert("RGB")) for picture in batch["image"]]
        del batch["image"]
        return batch

    return pictures(root).with_transform(prepare)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pipeline_under_with_transform_is_split(photos, workers):
    dataset = CachedDataset(augmented(photos))
    assert_as_uncached(dataset, num_workers=workers)
    assert "cached: Resize; live: RandomCrop" in repr(dataset)


def test_the_next_run_finds_the_cache_with_other_live_steps(photos, cache_dir):
    assert filled(augmented(photos), cache_dir).path == CachedDataset(augmented(photos, 8), cache_dir).path


def test_the_trainer_learns_the_same_weights(photos, tmp_path):
    def weights(dataset):
        transformers.set_seed(0)
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
        model = transformers.ResNetForImageClassification(config)
        options = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "use_cpu": True, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(str(tmp_path), remove_unused_columns=False, **options)
        transformers.Trainer(model, arguments, train_dataset=dataset).train()
        return dict(model.state_dict())

    dataset = CachedDataset(augmented(photos))
    assert_same(weights(dataset), weights(augmented(photos)))
    assert dataset.stats().hits == 12


def graph(index):
    edges = torch.tensor([range(index + 1), range(1, index + 2)])
    return torch_geometric.data.Data(x=torch.full((index + 2, 3), index), edge_index=edges, y=index)


@pytest.mark.parametrize("workers", [0, 2])
def test_torch_geometrics_loader(workers):
    def epochs(dataset):
        batches = seeded_epochs(dataset, torch_geometric.loader.DataLoader, num_workers=workers)
        return [batch.to_dict() for epoch in batches for batch in epoch]

    dataset = CachedDataset(Made(graph))
    assert_same(epochs(dataset), epochs(Made(graph)))
    assert dataset.stats().hits == 8
