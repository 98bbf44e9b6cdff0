"""What splitting needs to know about a library's pipelines."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from worker_cache._codec.classes import package_name
from worker_cache._reflection.copies import shallow_copy


class Library:
    """A *pipeline* runs all of its steps in order. Anything else that transforms a sample is a *step*."""

    #: The top-level packages whose classes are this library's.
    packages: tuple[str, ...]
    #: The modules and names of its pipeline classes.
    pipelines: tuple[tuple[str, str], ...]
    #: Whether a pipeline takes and returns its fields by name.
    uses_keywords = False

    def owns(self, value: object) -> bool:
        return any(package_name(base) in self.packages for base in type(value).__mro__)

    def is_pipeline(self, value: object) -> bool:
        """A subclass counts only if it is called as its base is."""
        for base in type(value).__mro__:
            if (base.__module__, base.__name__) in self.pipelines:
                return True
            if "__call__" in vars(base) or "forward" in vars(base):
                return False
        return False

    def is_step(self, value: object) -> bool:
        """Whether this is one of the library's own transforms."""
        return self.owns(value) and callable(value)

    def draws(self, step: Any) -> bool | None:
        """Whether a step of this library is random by itself. None if its code has to tell."""
        return None

    def defers(self, pipelines: Sequence[Any], step: Any) -> bool:
        """Whether the pipelines around a step put its work off, to do it together with that of later steps."""
        return False

    def run_head(self, head: Any, inputs: Any) -> Any:
        """Run the cached steps on the arguments of a call, and return what the live steps need."""
        result = head(*inputs)
        return tuple(result) if len(inputs) > 1 else (result,)

    def run_tail(self, tail: Any, inputs: Any) -> Any:
        return tail(*inputs)

    def comparable(self, tail: Any, inputs: Any) -> Any:
        """What `run_head` gave, without whatever differs between two calls that have the same result."""
        return inputs

    def steps_of(self, pipeline: Any) -> Sequence[Any]:
        steps: Sequence[Any] = pipeline.transforms
        return steps

    def with_steps(self, pipeline: Any, steps: list[Any]) -> Any:
        """A pipeline with the same settings that runs these very steps."""
        return shallow_copy(pipeline, transforms=steps)

    def continuing(self, pipeline: Any) -> Any:
        """The pipeline as the second part of one whose first part has run."""
        return pipeline

    def note_in_use(self, pipeline: Any, parts: Iterable[Any]) -> None:
        """Hear of the objects inside a pipeline that a wrapped dataset holds."""

    def settings_of(self, pipeline: Any) -> Any:
        """What affects a pipeline's result apart from its steps."""
        return None
