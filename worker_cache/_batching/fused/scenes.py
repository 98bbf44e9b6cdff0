"""Finds in a pipeline's input what v2's steps would transform."""

from __future__ import annotations

import collections
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from worker_cache._codec import pixels
from worker_cache._codec.pixels import Form
from worker_cache._source.image_transforms import ANNOTATIONS
from worker_cache._source.placeholders import Path

_LABELS = (type(None), numbers.Number, str, bytes, np.generic)
_DEEPEST = 4


class Scene(NamedTuple):
    """Where the one image is, and where its *annotations* are: the masks, boxes and key points that move with it."""

    image: Path
    form: Form
    annotations: tuple[Path, ...] = ()


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """All but the plain labels. v2 looks into these containers, and into no subclass but a named tuple."""
    cls = type(value)
    if cls in (dict, collections.OrderedDict):
        fields = value.items()
    elif cls in (list, tuple) or (isinstance(value, tuple) and hasattr(cls, "_fields")):
        fields = enumerate(value)
    else:
        fields = None
    if fields is None or len(path) == _DEEPEST:
        yield path, value
        return
    for key, field in fields:
        if not isinstance(field, _LABELS):
            yield from _leaves(field, (*path, key))


def scene_of(value: Any) -> Scene | None:
    """None unless the value is an image, or has one beside annotations of its size and labels that v2 leaves alone."""
    if (form := pixels.form_of(value)) is not None:
        return Scene((), form)
    annotation_classes = tuple(map(pixels.tv_class, ANNOTATIONS))
    scene, annotations, sizes = None, [], set()
    for path, leaf in _leaves(value, ()):
        if type(leaf) in annotation_classes:
            annotations.append(path)
            sizes.add(size_of_annotation(leaf))
        elif scene is None and (form := pixels.form_of(leaf)) is not None:
            scene = Scene(path, form)
            sizes.add(pixels.size_of(leaf, form))
        # Where there is no other image, v2 takes the first plain tensor for one.
        elif scene is None or scene.form.kind == pixels.ARRAY or type(leaf) is not torch.Tensor or leaf.ndim > 1:
            return None
    return scene._replace(annotations=tuple(annotations)) if scene is not None and len(sizes) == 1 else None


def size_of_annotation(annotation: Any) -> tuple[int, ...]:
    return tuple(vars(annotation).get("canvas_size") or torch.Tensor.size(annotation)[-2:])
