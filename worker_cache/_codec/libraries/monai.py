"""MONAI's MetaTensor, with its affine, its other metadata and the history of its transforms."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from worker_cache._codec.libraries import tensor_subclasses
from worker_cache._codec.libraries.adapter import Adapter

#: A history names each step by its `id`, and MONAI refuses to invert it with another object unless it says this.
_ANY_STEP = "none"
_HISTORIES = ("_applied_operations", "_pending_operations")

#: For each pipeline that a wrapped dataset holds, the ids of its objects by the name of their class.
_in_use: weakref.WeakKeyDictionary[Any, dict[str, set[int]]] = weakref.WeakKeyDictionary()


def note_steps(pipeline: Any, objects: Iterable[Any]) -> None:
    ids: dict[str, set[int]] = {}
    for each in objects:
        ids.setdefault(type(each).__name__, set()).add(id(each))
    _in_use[pipeline] = ids


def _with_ids(value: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """A history with other ids. A step's entry can hold those of its inner steps."""
    if type(value) is list:
        return [_with_ids(item, change) for item in value]
    if type(value) is not dict:
        return value
    entry = {key: _with_ids(item, change) for key, item in value.items()}
    return {**entry, "id": change(entry)} if "id" in entry and "class" in entry else entry


def _id_here(entry: dict[str, Any]) -> Any:
    """A stored id is kept only if it is right for every pipeline that could be asked to invert this step."""
    candidates = [ids[entry["class"]] for ids in list(_in_use.values()) if entry["class"] in ids]
    return entry["id"] if candidates and all(entry["id"] in ids for ids in candidates) else _ANY_STEP


def _build(cls: type, stored: Any) -> Any:
    plain, attributes = stored
    histories = {name: _with_ids(attributes[name], _id_here) for name in _HISTORIES if name in attributes}
    return tensor_subclasses.build(cls, (plain, {**attributes, **histories}))


def without_ids(value: Any) -> Any:
    """For comparing: the ids differ in every run."""
    return _with_ids(value, lambda _: _ANY_STEP)


META_TENSOR = Adapter("monai", "MetaTensor", tensor_subclasses.fields, _build)
