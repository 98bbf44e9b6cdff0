"""timm's `RandAugment` and `AutoAugment`, and the `AugmentOp`s that they pick from."""

from __future__ import annotations

import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from worker_cache._batching.fused.engine import machine, structs
from worker_cache._batching.fused.engine.drawing import add_action, happens, normal, uniform
from worker_cache._batching.fused.engine.kernels import draws
from worker_cache._batching.fused.ops import (
    autocontrast,
    box_blur,
    brightness,
    contrast,
    equalize,
    invert,
    posterize,
    rotation,
    saturation,
    sharpness,
    shear,
    solarize,
    translation,
)
from worker_cache._batching.fused.ops.operation import PILLOW, Operation, require
from worker_cache._batching.fused.ops.random_apply import in_order, sometimes
from worker_cache._batching.fused.ops.random_choice import some_of
from worker_cache._batching.fused.ops.settings import filters_of, one_fill
from worker_cache._batching.fused.ops.warps import Sampling


class Strengths(NamedTuple):
    """How an amount is drawn. First comes a *level*, of which 1 is timm's full strength."""

    #: The amount is `offset + level * slope`, with a random sign or without the fraction in the second term.
    slope: float
    offset: float = 0.0
    is_signed: bool = False
    is_whole: bool = False
    least: float = -math.inf
    most: float = math.inf
    #: If this is set, the amount is only the upper end of a uniform draw that begins here.
    lower_end: float = 0.0
    #: An infinite deviation stands for a level that is uniform from 0 to the mean.
    mean: float = 0.0
    deviation: float = 0.0
    highest: float = 0.0

    def then(self, factor: float, offset: float = 0.0) -> Strengths:
        """The same with each amount scaled and shifted."""
        least, most = sorted(offset + factor * bound for bound in (self.least, self.most))
        return self._replace(slope=factor * self.slope, offset=offset + factor * self.offset, least=least, most=most)


def _minmax(hparams: Any, min_val: float = 0.0, max_val: float = 1.0) -> Strengths:
    return Strengths(max_val - min_val, min_val, least=min_val, most=max_val)


#: By the name of timm's function from a level to an argument, what that does with the given `hparams`.
_STRENGTHS: dict[str, Callable[..., Strengths]] = {
    "_rotate_level_to_arg": lambda _: Strengths(30, is_signed=True),
    "_enhance_level_to_arg": lambda _: Strengths(1.8, 0.1),
    "_enhance_increasing_level_to_arg": lambda _: Strengths(0.9, 1, is_signed=True, least=0.1),
    "_minmax_level_to_arg": _minmax,
    "_shear_level_to_arg": lambda _: Strengths(0.3, is_signed=True),
    "_translate_abs_level_to_arg": lambda hparams: Strengths(float(hparams["translate_const"]), is_signed=True),
    "_translate_rel_level_to_arg": lambda hparams: Strengths(float(hparams.get("translate_pct", 0.45)), is_signed=True),
    "_posterize_level_to_arg": lambda _: Strengths(4, is_whole=True),
    "_posterize_increasing_level_to_arg": lambda _: Strengths(-4, 4, is_whole=True),
    "_posterize_original_level_to_arg": lambda _: Strengths(4, 4, is_whole=True),
    "_solarize_level_to_arg": lambda _: Strengths(256, is_whole=True, most=256),
    "_solarize_increasing_level_to_arg": lambda _: Strengths(-256, 256, is_whole=True, least=0),
    "_solarize_add_level_to_arg": lambda _: Strengths(110, is_whole=True, most=128),
}
#: These three tables are by the name of timm's function that changes the image.
_WITHOUT_AMOUNT = {"auto_contrast": autocontrast.EFFECT, "equalize": equalize.EFFECT, "invert": invert.EFFECT}
_IN_PLACE = {
    "solarize": solarize.EFFECT,
    "solarize_add": solarize.ADDITION,
    "posterize": posterize.EFFECT,
    "contrast": contrast.EFFECT,
    "color": saturation.EFFECT,
    "desaturate": saturation.EFFECT,
    "brightness": brightness.EFFECT,
    "sharpness": sharpness.EFFECT,
    "gaussian_blur": box_blur.EFFECT,
    "gaussian_blur_rand": box_blur.EFFECT,
}
_shift = functools.partial(translation.effect, is_whole=False)
_WARPS: dict[str, Callable[[Sampling], Operation]] = {
    "rotate": rotation.effect,
    "shear_x": functools.partial(shear.effect, is_vertical=False),
    "shear_y": functools.partial(shear.effect, is_vertical=True),
    "translate_x_rel": functools.partial(_shift, is_vertical=False, is_relative=True),
    "translate_y_rel": functools.partial(_shift, is_vertical=True, is_relative=True),
    "translate_x_abs": functools.partial(_shift, is_vertical=False, is_relative=False),
    "translate_y_abs": functools.partial(_shift, is_vertical=True, is_relative=False),
}


def _strengths(step: Any) -> Strengths:
    function, keywords = getattr(step.level_fn, "func", step.level_fn), getattr(step.level_fn, "keywords", {})
    require(inspect.isfunction(function) and function.__name__ in _STRENGTHS, step, "level_fn")
    strengths, name = _STRENGTHS[function.__name__](step.hparams, **keywords), step.aug_fn.__name__
    if name == "desaturate":
        strengths = strengths.then(-1, 1)
        strengths = strengths._replace(least=max(strengths.least, 0), most=min(strengths.most, 1))
    elif name == "gaussian_blur_rand":
        strengths = strengths.then(2)._replace(lower_end=0.1)
    elif name.startswith("translate"):  # timm's argument is where a pixel comes from
        strengths = strengths.then(-1)
    require(name != "solarize_add" or function.__name__ == "_solarize_add_level_to_arg", step, "name")
    full = sys.modules[type(step).__module__]._LEVEL_DENOM
    mean, deviation, highest = step.magnitude, max(step.magnitude_std, 0), step.magnitude_max or full
    return strengths._replace(mean=mean / full, deviation=deviation / full, highest=highest / full)


def _warps(step: Any) -> list[Operation]:
    """One for each of its filters."""
    fill, filters = step.kwargs["fillcolor"], filters_of(step, step.kwargs["resample"], "kwargs")
    levels = fill if type(fill) is tuple else (fill,)
    are_levels = all(type(level) is int for level in levels)
    require(len(step.kwargs) == 2 and are_levels and structs.NEAREST_EXACT not in filters, step, "kwargs")
    warps = [_WARPS[step.aug_fn.__name__](Sampling(filter, one_fill(levels))) for filter in filters]
    # In a colour image, Pillow takes a single number for red alone.
    return [warp._replace(fills_only_grey=len(levels) == 1) for warp in warps]


def read_op(step: Any) -> Operation:
    require(inspect.isfunction(step.aug_fn), step, "aug_fn")
    name = step.aug_fn.__name__
    if name in _WITHOUT_AMOUNT:
        operation = _WITHOUT_AMOUNT[name]
    else:
        require(name in _IN_PLACE or name in _WARPS, step, "name")
        effects = [_IN_PLACE[name]] if name in _IN_PLACE else _warps(step)
        operation = some_of([effect._replace(draw=draw, distribution=_strengths(step)) for effect in effects])
    return sometimes(step.prob, operation)._replace(takes=(PILLOW,))


def read_rand_augment(step: Any, read_part: Callable[[Any], Operation]) -> Operation:
    weights, times = step.choice_weights, operator.index(step.num_layers)
    return some_of(list(map(read_part, step.ops)), weights, times=times, are_distinct=weights is not None)


def read_auto_augment(step: Any, read_part: Callable[[Any], Operation]) -> Operation:
    return some_of([in_order(*map(read_part, policy)) for policy in step.policy])


@draws
def draw(step: Any, seed: Any, plan: Any) -> bool:
    strengths = machine.read(Strengths, step.distribution)
    if strengths.deviation == math.inf:
        level = uniform(seed, 0, 0.0, strengths.mean)
    else:
        level = strengths.mean + strengths.deviation * normal(seed, 0)
    term = max(0.0, min(level, strengths.highest)) * strengths.slope
    if strengths.is_whole:
        term = np.trunc(term)
    if strengths.is_signed and happens(seed, 1, 0.5):
        term = -term
    amount = max(strengths.least, min(strengths.offset + term, strengths.most))
    if strengths.lower_end:
        amount = uniform(seed, 2, strengths.lower_end, amount)
    add_action(plan, step, (amount,))
    return True
