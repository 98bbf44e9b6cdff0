"""albumentations."""

from __future__ import annotations

import functools
from typing import Any

from worker_cache._reflection import idle_draws
from worker_cache._source.libraries import boxes
from worker_cache._source.libraries.library import Library


class Albumentations(Library):
    packages = ("albumentations",)
    pipelines = (("albumentations.core.composition", "Compose"), ("albumentations.core.composition", "Sequential"))
    uses_keywords = True

    def is_pipeline(self, value: Any) -> bool:
        # With these settings, a pipeline decides by chance whether to run, or reports on all of its steps at once.
        return super().is_pipeline(value) and value.p >= 1 and not getattr(value, "save_applied_params", False)

    def draws(self, step: Any) -> bool | None:
        return idle_draws.is_random_by_itself(step)

    def run_head(self, head: Any, inputs: Any) -> Any:
        return boxes.run_head(head, inputs) if getattr(head, "processors", None) else head(**inputs)

    def run_tail(self, tail: Any, inputs: Any) -> Any:
        return boxes.run_tail(tail, inputs) if boxes.is_paused(inputs) else tail(**inputs)

    def comparable(self, tail: Any, inputs: Any) -> Any:
        return boxes.ended_at_the_cut(tail, inputs) if boxes.is_paused(inputs) else inputs

    def continuing(self, pipeline: Any) -> Any:
        # The first part has drawn the number that decides whether the pipeline runs.
        return functools.partial(pipeline, force_apply=True)

    def settings_of(self, pipeline: Any) -> Any:
        return {name: vars(processor.params) for name, processor in pipeline.processors.items()}
