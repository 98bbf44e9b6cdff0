"""Everything that runs on a dataset's samples after the cache, with its known steps fused."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from worker_cache._batching.fused import programs
from worker_cache._batching.fused.ops.operation import Operation
from worker_cache._batching.fused.recipes import Draws, Recipe, with_images_built
from worker_cache._codec import pixels
from worker_cache._codec.layout import Kind, Node
from worker_cache._source.image_transforms import OnTheImage
from worker_cache._source.split import Cut, Split, Stored

#: The number that `transform=` has among a sample's calls to pipelines.
TRANSFORM_CALL = -1


def inputs_of_calls(root: Node) -> list[list[Node]]:
    """In the layout of a split sample, the arguments of each call. One that takes keywords has none."""
    calls = Stored(*root[1]).inputs[1] if root[0] == Kind.TUPLE else ()
    return [call[1] if call[0] == Kind.TUPLE else [] for call in calls]


def _inputs_and_their_fields(root: Node) -> list[Node]:
    return [node for inputs in inputs_of_calls(root) for each in inputs for node in pixels.root_and_fields(each)]


_SPLIT_PLANS, _SAMPLE_PLANS = pixels.plans_for(_inputs_and_their_fields), pixels.plans_for(pixels.root_and_fields)


class Fusion:
    """It reads the steps' settings once, so make a new one for each read or epoch."""

    def __init__(self, split: Split | None, transform: Callable[[Any], Any] | None) -> None:
        self.split, self._transform = split, transform
        self._cuts = {} if split is None else split.cuts
        self._live_steps: dict[tuple[int, int], Recipe] = {}
        #: That of `transform=`.
        self.own_recipe = Recipe(transform.pipeline if isinstance(transform, OnTheImage) else transform)

    def recipe_at(self, place: str | None) -> Recipe:
        """The live steps of the pipeline at this place in the dataset, or with None those of `transform=`."""
        if place is None:
            return self.own_recipe
        cut = self._cuts[place]
        # One pipeline may have several places.
        key = id(cut.pipeline), cut.count
        if key not in self._live_steps:
            self._live_steps[key] = Recipe(cut.tail)
        return self._live_steps[key]

    def recipes(self) -> list[Recipe]:
        return [*dict.fromkeys(map(self.recipe_at, self._cuts)), self.own_recipe]

    @property
    def may_gain(self) -> bool:
        return any(recipe.may_gain for recipe in self.recipes())

    def known_steps(self) -> list[str]:
        return [name for recipe in self.recipes() for name in recipe.known_steps()]

    def left_out(self) -> str:
        """The known step, if any, that kept the latest batch from being fused as a whole."""
        return next(filter(None, (recipe.left_out for recipe in self.recipes())), "")

    def compile(self) -> None:
        known = (operation for recipe in self.recipes() if recipe.may_gain for operation in recipe.operations)
        programs.compile_kernels(operation for operation in known if isinstance(operation, Operation))

    def settings(self) -> list[Any]:
        """Equal for two fusions whose known steps do the same. It can be pickled."""
        return [{place: self.recipe_at(place).operations for place in self._cuts}, self.own_recipe.operations]

    @property
    def could_make_batches(self) -> bool:
        """Whether a sample may need nothing but compiled code."""
        is_one_stage = self.split is None or self._transform is None
        return is_one_stage and any(recipe.is_wholly_known for recipe in self.recipes())

    @property
    def plan_for(self) -> Callable[[bytes], pixels.PixelPlan] | None:
        """How to read a record so that the images which go into the steps stay `Pixels`."""
        if self.split is not None:
            return _SPLIT_PLANS
        return _SAMPLE_PLANS if self.own_recipe.may_gain and self.own_recipe.operations[0] else None

    def finish_call(self, draws: Draws, cut: Cut, call: int, inputs: Any) -> Any:
        """What `Cut.finish` does."""
        if type(inputs) is not tuple:
            return cut.finish(inputs)
        is_several = len(inputs) > 1
        return self.recipe_at(cut.place)(
            inputs if is_several else inputs[0], draws.for_call(call), is_several=is_several
        )

    def transform(self, draws: Draws, sample: Any) -> Any:
        if not isinstance(self._transform, OnTheImage) or not self.own_recipe.may_gain:
            return sample if self._transform is None else self._transform(sample)
        fused = functools.partial(self.own_recipe, draws=draws.for_call(TRANSFORM_CALL))
        return with_images_built(self._transform.apply(fused, sample))
