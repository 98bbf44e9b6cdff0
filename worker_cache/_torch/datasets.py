"""The length of any dataset, and torch's datasets that only pass an index on: `Subset` and `ConcatDataset`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def unwrap_subsets(dataset: Any) -> tuple[list[Subset[Any]], Any]:
    """The plain subsets around a dataset, outermost first, and the dataset."""
    subsets = []
    while isinstance(dataset, Subset) and _only_selects(type(dataset)):
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset


def _only_selects(cls: type) -> bool:
    return all(getattr(cls, name) is getattr(Subset, name) for name in ("__getitem__", "__getitems__"))


def through(subsets: Sequence[Subset[Any]], indices: Iterable[Any]) -> list[Any]:
    """The indices that the innermost subset passes on."""
    for subset in subsets:
        indices = [subset.indices[operator.index(index)] for index in indices]
    return list(indices)


def is_concatenation(dataset: Any) -> bool:
    is_plain = getattr(type(dataset), "__getitem__", None) is ConcatDataset.__getitem__
    return is_plain and not hasattr(dataset, "__getitems__")


def members_of(concatenation: Any, start: int = 0) -> Iterator[tuple[int, Any]]:
    """The members that are not empty, each with its first index. Nested concatenations are flattened."""
    starts = [0, *concatenation.cumulative_sizes]
    for member, first, end in zip(concatenation.datasets, starts, starts[1:], strict=False):
        if is_concatenation(member):
            yield from members_of(member, start + first)
        elif end > first:
            yield start + first, member
