"""The types of other libraries come back whole, without pickle."""

import imageio.core
import numpy as np
import pandas
import pyproj
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Flip
from support import Made, assert_same, filled
from tokenizers import Tokenizer, models, pre_tokenizers
from torch_geometric.data import Data, HeteroData
from torchvision import tv_tensors
from transformers import BatchFeature, PreTrainedTokenizerFast

from worker_cache._codec.compare import difference


def encoded(number):
    core = Tokenizer(models.WordLevel({"a": 0, "b": 1, "?": 2}, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core)("a " + "b " * number, return_tensors="pt")


def mixed_graph(number):
    graph = HeteroData(name="cites")
    graph["paper"].x = torch.full((2, 3), number)
    graph["paper", "cites", "paper"].edge_index = torch.tensor([[0], [1]])
    return graph


def sparse_parts(tensor):
    return str(tensor.layout), tensor.to_dense(), tensor.layout is torch.sparse_coo and tensor.is_coalesced()


def scan(number):
    return Flip(0)(MetaTensor(torch.arange(8.0).view(1, 2, 4), torch.eye(4) * number, {"patient": "a"}))


def scan_parts(value):
    history = [(step["class"], step["orig_size"]) for step in value.applied_operations]
    return value.as_tensor(), value.affine, value.meta["patient"], repr(history)


#: How to make a value from a number, and what must be the same in it.
TYPES = {
    "image": (lambda number: tv_tensors.Image(torch.full((3, 2, 2), number)), lambda value: value.data),
    "mask": (lambda number: tv_tensors.Mask(torch.full((2, 2), number)), lambda value: value.data),
    "boxes": (
        lambda number: tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYWH", canvas_size=(4, 4 + number)),
        lambda value: (value.data, vars(value)),
    ),
    "scan": (scan, scan_parts),
    "encoding": (encoded, lambda value: (dict(value), value.word_ids(), value.tokens())),
    "features": (lambda number: BatchFeature({"pixel_values": torch.full((2,), number)}), dict),
    "graph": (lambda number: Data(x=torch.full((2, 1), number), name="ring", num_nodes=2), Data.to_dict),
    "mixed graph": (mixed_graph, HeteroData.to_dict),
    "coo": (lambda number: (torch.eye(3) * number).to_sparse(), sparse_parts),
    "uncoalesced": (lambda number: torch.sparse_coo_tensor([[1, 1]], [1.0, number], (3,)), sparse_parts),
    "csr": (lambda number: (torch.eye(3) * number).to_sparse_csr(), sparse_parts),
    "csc": (lambda number: (torch.eye(3) * number).to_sparse_csc(), sparse_parts),
    "coordinates": (lambda number: pyproj.CRS(32630 + number), lambda value: (value.srs, value.to_epsg())),
    "timestamp": (lambda number: pandas.Timestamp(2020, 1, number, nanosecond=7), lambda value: (value, value.unit)),
    "in a zone": (lambda number: pandas.Timestamp(f"2020-10-25 0{number}:30Z").tz_convert("Europe/Rome"), repr),
    "with an offset": (lambda number: pandas.Timestamp(f"2020-01-0{number}T00:00+05:30"), repr),
    "duration": (lambda number: pandas.Timedelta(number, "s"), lambda value: (value, value.unit)),
    "no time": (lambda number: pandas.NaT if number == 1 else pandas.Timestamp(0), repr),
}


@pytest.mark.parametrize("name", TYPES)
def test_a_value_comes_back_whole_and_differs_from_another(name):
    make, parts_of = TYPES[name]
    dataset = filled(Made(lambda index: [make(1)], 1))
    (got,) = dataset[0]
    assert type(got) is type(make(1)) and dataset.stats().hits == 1
    assert_same(parts_of(got), parts_of(make(1)))
    assert difference(got, make(1)) is None and difference(got, make(2)) is not None


class Spaced(np.ndarray):
    def __array_finalize__(self, source):
        self.spacing = getattr(source, "spacing", None)


@pytest.mark.parametrize("cls", [Spaced, np.matrix])
def test_a_plain_subclass_of_an_array_keeps_its_class_and_attributes(cls):
    def make(spacing):
        array = np.arange(6.0).reshape(2, 3).T.view(cls)
        array.spacing = spacing
        return array

    dataset = filled(Made(lambda _: make((0.5, 2)), 1))
    assert_same(dataset[0], make((0.5, 2)))
    assert dataset[0].spacing == (0.5, 2) and dataset.stats().hits == 2
    assert difference(dataset[0], make((0.5, 2))) is None and difference(dataset[0], make((1, 2))) is not None


def test_a_frame_of_imageio_keeps_its_metadata():
    frame = imageio.core.Array(torch.ones(2, 3).numpy(), {"fps": 25, "nested": {"size": (2, 3)}})
    got = filled(Made(lambda _: frame, 1))[0]
    assert_same(got, frame)
    assert got.meta == frame.meta and type(got.meta["nested"]) is type(frame.meta["nested"])
    assert difference(*(imageio.core.Array(frame, {"new": each}) for each in (True, False))) is None
