"""A torch that renames a private name costs speed and one warning, and never a wrong batch."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, python

from worker_cache._torch import probes

PROGRAM = """
    import json
    from support import *

    def sample(index):
        return image(index, 64), index

    def batches(loader_class, dataset, **options):
        seed_all(0)
        loader = loader_class(dataset, 4, shuffle=True, **options)
        return [list(loader), list(loader)], random_state()

    def rebuilt(dataset, *arguments, **options):
        # As accelerate does it.
        return TorchLoader(dataset, *arguments, collate_fn=DataLoader(dataset).collate_fn, **options)

    in_shared_memory = False
    with cache_warnings() as found:
        for options in ({}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}):
            want = batches(TorchLoader, Made(sample, 12), **options)
            for loader_class, transform in ((DataLoader, None), (DataLoader, identity), (rebuilt, None)):
                with CachedDataset(Made(sample, 12), transform=transform) as dataset:
                    got = batches(loader_class, dataset, **options)
                assert_same(got, want)
                in_shared_memory |= any(images.is_shared() for images, _ in got[0][0])
    print(json.dumps([torch.__file__, in_shared_memory, list(map(str, found))]))
"""

LOADER_NAMES = """_BaseDataLoaderIter _MultiProcessingDataLoaderIter _SingleProcessDataLoaderIter _MapDatasetFetcher
    _get_iterator _iterator _index_sampler _sampler_iter _base_seed _reset _next_index _get_data _task_info _workers
    _shutdown_workers _index_queues _worker_result_queue _workers_done_event _worker_loop _num_yielded _dataset"""


def torch_with_renamed(names, folder):
    """A copy of torch, made of links, whose data package calls these names something else."""
    real, copy = Path(torch.__file__).parent, folder / "torch"
    for original, target, kept in (
        (real.parent, folder, "torch"),
        (real, copy, "utils"),
        (real / "utils", copy / "utils", "data"),
    ):
        target.mkdir()
        for path in original.iterdir():
            if path.name != kept:
                (target / path.name).symlink_to(path)
    data = shutil.copytree(real / "utils/data", copy / "utils/data", ignore=shutil.ignore_patterns("__pycache__"))
    for path in data.rglob("*.py"):
        path.write_text(re.sub(rf"\b({'|'.join(names.split())})\b", r"\1_renamed", path.read_text()))
    return folder


@pytest.mark.parametrize(
    ("names", "warnings"),
    [(LOADER_NAMES, 0), ("default_collate_fn_map collate_tensor_fn", 1)],
    ids=["the loader's", "the collation's"],
)
def test_renamed_private_names(tmp_path, names, warnings):
    site = torch_with_renamed(names, tmp_path / "site")
    output = python(tmp_path, PROGRAM, PYTHONPATH=f"{site}:{ROOT / 'tests'}").stdout
    used, in_shared_memory, found = json.loads(output)
    assert Path(used).is_relative_to(site) and not in_shared_memory
    assert len(found) == warnings and all("default_collate_fn_map" in message for message in found)


def test_every_probe_passes_on_this_torch():
    assert [probe.complaint for probe in probes._probes if probe.value is None] == []


def test_the_fallbacks_work_when_every_probe_fails(tmp_path):
    failing = "from worker_cache._torch import probes\n    for probe in probes._probes: probe.value = None"
    more = """
    from worker_cache._torch import loaders
    assert_same(loaders.pinned({"a": [torch.ones(2)]}), {"a": [torch.ones(2)]})
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    with cache_warnings():
        assert torch.equal(CachedDataset([quantized, torch.ones(1).as_subclass(Tagged)])[0], quantized)
    """
    _, in_shared_memory, found = json.loads(python(tmp_path, f"    {failing}{PROGRAM}{more}").stdout)
    assert not in_shared_memory and len(found) == 1


def private_names_in(path):
    """Private names that a file imports from torch, or reads from anything other than `self`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            yield from (*node.module.split("."), *(each.name for each in node.names))
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield node.attr


def test_private_names_of_torch_are_used_in_one_place():
    loader = torch.utils.data.DataLoader([0], num_workers=1)
    owners = (
        torch,
        torch.Tensor,
        torch.TypedStorage,
        torch.utils.data,
        torch.utils.data.dataloader,
        loader,
        iter(loader),
    )
    private = {name for owner in owners for name in dir(owner) if re.fullmatch("_[^_].*", name)}
    assert {"_utils", "_shutdown_workers", "_version", "_index_sampler"} <= private
    outside = (path for path in (ROOT / "worker_cache").rglob("*.py") if path.parent.name != "_torch")
    assert [(path.name, name) for path in outside for name in private_names_in(path) if name in private] == []
