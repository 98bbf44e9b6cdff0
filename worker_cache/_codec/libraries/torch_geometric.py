"""torch_geometric's graphs."""

from __future__ import annotations

from typing import Any

from worker_cache._codec.classes import package_name
from worker_cache._codec.libraries.adapter import Adapter


def _empty(cls: Any, base_name: str) -> Any:
    """Made by the library's constructor, because that of a subclass may need arguments."""
    base = next(each for each in cls.__mro__ if each.__name__ == base_name and package_name(each) == "torch_geometric")
    graph = object.__new__(cls)
    base.__init__(graph)
    return graph


def _fields(graph: Any) -> Any:
    is_mixed = HETERO_DATA.fits(type(graph))
    if vars(graph).keys() != vars(_empty(type(graph), "HeteroData" if is_mixed else "Data")).keys():
        raise ValueError("with attributes beside its stores")
    if not is_mixed:
        return graph.to_dict()
    stores = [(key, store.to_dict()) for key, store in (*graph.node_items(), *graph.edge_items())]
    return graph.stores[0].to_dict(), stores


def _build(cls: type, fields: dict[str, Any]) -> Any:
    graph = _empty(cls, "Data")
    graph.stores[0].update(fields)
    return graph


def _build_mixed(cls: type, fields: Any) -> Any:
    graph = _empty(cls, "HeteroData")
    graph.stores[0].update(fields[0])
    for key, store in fields[1]:
        graph[key].update(store)
    return graph


DATA = Adapter("torch_geometric", "Data", _fields, _build)
HETERO_DATA = Adapter("torch_geometric", "HeteroData", _fields, _build_mixed)
