"""MONAI."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from worker_cache._codec.classes import module_name
from worker_cache._codec.libraries import monai
from worker_cache._reflection.copies import shallow_copy
from worker_cache._source.libraries.library import Library


class Monai(Library):
    packages = ("monai",)
    pipelines = (("monai.transforms.compose", "Compose"),)

    def is_step(self, value: object) -> bool:
        return callable(value) and any(
            module_name(base).startswith("monai.transforms.") for base in type(value).__mro__
        )

    def draws(self, step: Any) -> bool | None:
        # MONAI marks its random steps, as its own caches rely on that too.
        return any(base.__name__ in ("RandomizableTrait", "Randomizable") for base in type(step).__mro__)

    def defers(self, pipelines: Sequence[Any], step: Any) -> bool:
        can_wait = any(base.__name__ == "LazyTrait" for base in type(step).__mro__)
        settings = [getattr(each, "lazy", False) for each in pipelines]
        return can_wait and (any(settings) or (None in settings and bool(step.lazy)))

    def with_steps(self, pipeline: Any, steps: list[Any]) -> Any:
        return shallow_copy(pipeline, transforms=tuple(steps))

    def note_in_use(self, pipeline: Any, parts: Iterable[Any]) -> None:
        monai.note_steps(pipeline, parts)

    def settings_of(self, pipeline: Any) -> Any:
        return [getattr(pipeline, name, None) for name in ("map_items", "unpack_items", "lazy", "overrides")]
