"""Cuts a pipeline of albumentations that has boxes or keypoints.

Such a pipeline converts them to a form of its own before its first step, and back after its last. Doing that at the cut
too would round them. So the first part stops before it converts back. The second is given the original boxes, from
which it learns their format and labels, and its first step puts what the first part made in their place.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

import numpy as np

from worker_cache._reflection.copies import shallow_copy

#: The keys of what is stored. No field of the user's can have such a name.
_PAUSED, _ANNOTATIONS, _SHAPES, _CONVERTED = "paused fields", "given annotations", "given shapes", "converted boxes"


class _Pause(BaseException):
    """Carries the fields out of a pipeline."""


def is_paused(inputs: dict[str, Any]) -> bool:
    return _PAUSED in inputs


def run_head(head: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    names = {name for each in head.processors.values() for name in (*each.data_fields, *_label_fields(each))}
    shapes = {name: shape for name in inputs if name not in names and (shape := _shape_of(inputs[name])) is not None}
    annotations = copy.deepcopy({name: value for name, value in inputs.items() if name not in shapes})
    stored = {_ANNOTATIONS: annotations, _SHAPES: shapes}
    first, *others = head.transforms

    def begin(**fields: Any) -> Any:
        stored[_CONVERTED] = {name: fields[name].copy() for name, _ in _labelled(head, fields)}
        return first(**fields)

    steps: list[Any] = [begin, *others]

    def pause(**fields: Any) -> Any:
        raise _Pause(steps[-1](**fields))

    try:
        shallow_copy(head, transforms=[*steps[:-1], pause])(**inputs)
    except _Pause as paused:
        stored[_PAUSED] = paused.args[0]
    return stored


def run_tail(tail: functools.partial[Any], stored: dict[str, Any]) -> Any:
    pipeline: Any = tail.func

    def resume(**given: Any) -> Any:
        fields = dict(stored[_PAUSED])
        for name, labels in _labelled(pipeline, given):
            fields[name] = _relabelled(fields[name], stored[_CONVERTED][name], given[name], labels)
        return fields

    blanks = {name: _blank(shape) for name, shape in stored[_SHAPES].items()}
    resumed = shallow_copy(pipeline, transforms=[resume, *pipeline.transforms])
    return resumed(**tail.keywords, **blanks, **stored[_ANNOTATIONS])


def ended_at_the_cut(tail: functools.partial[Any], stored: dict[str, Any]) -> Any:
    """What the first part would have given as a pipeline of its own."""
    no_steps = functools.partial(shallow_copy(tail.func, transforms=[]), **tail.keywords)
    try:
        return run_tail(no_steps, stored)
    except ValueError:  # a box that only the later steps make valid
        return stored[_ANNOTATIONS]


def _label_fields(processor: Any) -> list[str]:
    return list(processor.params.label_fields or ())


def _labelled(pipeline: Any, fields: dict[str, Any]) -> list[tuple[str, int]]:
    """The fields whose last columns are codes for labels, with the number of those columns."""
    counts = ((name, len(_label_fields(each))) for each in pipeline.processors.values() for name in each.data_fields)
    return [(name, count) for name, count in counts if count and name in fields and fields[name].size]


def _relabelled(boxes: Any, then: Any, now: Any, labels: int) -> Any:
    """The code of a label depends on the labels that the pipeline has seen before."""
    boxes = boxes.copy()
    for column in range(-labels, 0) if boxes.size else ():
        codes = dict(zip(then[:, column].tolist(), now[:, column].tolist(), strict=True))
        boxes[:, column] = [codes.get(code, code) for code in boxes[:, column].tolist()]
    return boxes


def _shape_of(value: Any) -> tuple[int, ...] | list[tuple[int, ...]] | None:
    """That of an array, or those of a list of arrays."""
    if isinstance(value, (list, tuple)) and value and all(isinstance(each, np.ndarray) for each in value):
        return [each.shape for each in value]
    return value.shape if isinstance(value, np.ndarray) else None


def _blank(shape: Any) -> Any:
    return list(map(_blank, shape)) if type(shape) is list else np.broadcast_to(np.uint8(0), shape)
