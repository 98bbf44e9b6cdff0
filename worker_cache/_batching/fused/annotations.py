"""Does to masks, boxes and key points what was drawn for their image. The results are exactly torchvision's."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from worker_cache._batching.fused import stored_images
from worker_cache._batching.fused.levels import Levels
from worker_cache._batching.fused.programs import DrawnBatch, Placed, Program
from worker_cache._batching.fused.results import Results
from worker_cache._codec import pixels
from worker_cache._codec.arrays import NUMPY_TWINS, Allocate, allocated
from worker_cache._codec.pixels import Form
from worker_cache._system.lazy import lazy
from worker_cache._torch import tensors

_ONE_PLANE = Form(pixels.TENSOR, 1)


class Mover:
    """The kernels crop, resize and flip a mask that is one plane of bytes. torchvision's functions do all else."""

    def __init__(self, placed: Sequence[Placed], conversions: dict[int, Any]) -> None:
        """`conversions` has, by their positions, the steps that may change the type of an annotation."""
        self._placed = placed
        # Recipes with equal settings share this, so an edit to one's steps must not reach it.
        self._conversions = copy.deepcopy(conversions)

    def _converted(self, annotation: Any, start: int, stop: float) -> Any:
        for position, step in self._conversions.items():
            if start <= position < stop:
                annotation = step(annotation)
        return annotation

    def moved(
        self, annotations: Sequence[Any], program: Program, drawn: DrawnBatch, allocate: Allocate
    ) -> Results | list[Any]:
        """There is one annotation for each of the images that `program` has drawn for."""
        rendered = self._rendered(annotations, drawn, allocate) if self._are_planes(annotations) else None
        return rendered or self._one_by_one(annotations, program, drawn)

    def _one_by_one(self, annotations: Sequence[Any], program: Program, drawn: DrawnBatch) -> list[Any]:
        results = []
        for annotation, actions in zip(annotations, program.actions_by_image(drawn), strict=True):
            done = 0
            for (operation, position, _), numbers in actions:
                if operation.move is not None:
                    annotation, done = self._converted(annotation, done, position), position
                    annotation = operation.move(annotation, operation, numbers)
            results.append(self._converted(annotation, done, float("inf")))
        return results

    @lazy
    def _for_masks(self) -> tuple[Program, Any] | None:
        """The program, and a mask that has been through the conversions. None if the kernels would not be exact."""
        levels, example = Levels.of_a_mask(), pixels.tv_class("Mask")(torch.zeros(1, 1, dtype=torch.uint8))
        moves = [part for each in self._placed for part in each.operation.with_all_parts() if part.move is not None]
        if not all(part.is_exact_on_masks and levels.can_be_filled_by(part) for part in moves):
            return None
        program = Program([each._replace(levels=levels) for each in self._placed], levels)
        return program, self._converted(example, 0, float("inf"))

    @staticmethod
    def _are_planes(annotations: Sequence[Any]) -> bool:
        if any(type(each) is not pixels.tv_class("Mask") or vars(each) for each in annotations):
            return False
        with tensors.ignoring_subclasses():
            kinds = {(each.dtype, each.shape[:-2], each.is_cpu) for each in annotations}
        return kinds in ({(torch.uint8, (), True)}, {(torch.uint8, (1,), True)})

    def _rendered(self, masks: Sequence[Any], drawn: DrawnBatch, allocate: Allocate) -> Results | None:
        if self._for_masks is None:
            return None
        program, example = self._for_masks
        with tensors.ignoring_subclasses():
            planes = [pixels.pixels_of(mask.view(1, *mask.shape[-2:]), _ONE_PLANE) for mask in masks]
            has_channels = masks[0].ndim == 3
        table = stored_images.table_of(planes)
        for name in ("first_action", "action_count"):
            table[name] = drawn.images[name]
        twin = NUMPY_TWINS.get(example.dtype, np.dtype(np.uint8))
        batches = program.render(drawn._replace(images=table), allocate if twin == np.uint8 else None)
        if batches is None:
            return None
        (values,) = batches
        if twin != np.uint8:
            # torch would convert into fresh memory, and on all the cores.
            levels, values = values, np.ndarray(values.shape, twin, allocated(values.size * twin.itemsize, allocate))
            values[...] = levels
        return Results(values if has_channels else values[:, 0], example.dtype, type(example))
