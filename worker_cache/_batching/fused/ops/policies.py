"""torchvision's `RandAugment`, `TrivialAugmentWide` and `AutoAugment`. Their magnitudes come from their own tables."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from worker_cache._batching.fused.ops import (
    autocontrast,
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
from worker_cache._batching.fused.ops.amounts import any_of
from worker_cache._batching.fused.ops.operation import Operation, UnknownOption
from worker_cache._batching.fused.ops.random_apply import in_order, sometimes
from worker_cache._batching.fused.ops.random_choice import some_of
from worker_cache._batching.fused.ops.settings import is_v2, on_floats_only_in_v2
from worker_cache._batching.fused.ops.warps import Sampling

_WITHOUT_AMOUNT = {
    "Identity": in_order(),
    "AutoContrast": autocontrast.EFFECT,
    "Equalize": equalize.EFFECT,
    "Invert": invert.EFFECT,
}
_BY_A_FACTOR = {
    "Brightness": brightness.EFFECT,
    "Color": saturation.EFFECT,
    "Contrast": contrast.EFFECT,
    "Sharpness": sharpness.EFFECT,
}
#: A table is asked for these heights and widths, which shows what depends on which. They scale without rounding.
_SIZE, _LARGER_SIZE = (256, 1024), (512, 4096)
_BINS_OF_AUTO_AUGMENT = 10

#: By the name of an operation, its magnitudes and whether they take a random sign.
_Table = dict[str, tuple[list[float], bool]]


def _table(step: Any, bins: int, size: tuple[int, int]) -> _Table:
    if is_v2(step):
        space = {name: (of(bins, *size), is_signed) for name, (of, is_signed) in step._AUGMENTATION_SPACE.items()}
    else:
        is_for_any_size = type(step).__name__ == "TrivialAugmentWide"
        space = step._augmentation_space(bins) if is_for_any_size else step._augmentation_space(bins, size)
    return {
        name: ([0.0] * bins if magnitudes is None or not magnitudes.ndim else magnitudes.tolist(), bool(is_signed))
        for name, (magnitudes, is_signed) in space.items()
    }


class _Space:
    """The operations that a policy picks from."""

    def __init__(self, step: Any, bins: int) -> None:
        self._step, self._sampling = step, Sampling.of(step)
        self.table, self._larger_table = _table(step, bins, _SIZE), _table(step, bins, _LARGER_SIZE)

    def operation(self, name: str, bin: int | None) -> Operation:
        """With no bin, any of them is drawn."""
        if name in _WITHOUT_AMOUNT:
            return _WITHOUT_AMOUNT[name]
        (magnitudes, is_signed), (effect, amount_of) = self.table[name], self._effect(name)
        magnitudes = magnitudes if bin is None else [magnitudes[bin]]
        signed = [*magnitudes, *map(operator.neg, magnitudes)] if is_signed else magnitudes
        return any_of(effect, list(map(amount_of, signed)))

    def _effect(self, name: str) -> tuple[Operation, Callable[[float], float]]:
        """With the function that makes its amount of a magnitude."""
        is_vertical, magnitudes, larger = name.endswith("Y"), self.table[name][0], self._larger_table[name][0]
        length, larger_length = (size[0 if is_vertical else 1] for size in (_SIZE, _LARGER_SIZE))
        is_relative = larger != magnitudes
        if name in ("TranslateX", "TranslateY") and (
            not is_relative or larger == [each * larger_length / length for each in magnitudes]
        ):
            effect = translation.effect(self._sampling, is_vertical=is_vertical, is_relative=is_relative, is_whole=True)
            return effect, lambda pixels: pixels / length if is_relative else pixels
        white = 255 if is_v2(self._step) else 1
        effects: dict[str, tuple[Operation, Callable[[float], float]]] = {
            **{each: (effect, lambda magnitude: 1 + magnitude) for each, effect in _BY_A_FACTOR.items()},
            "ShearX": (shear.effect(self._sampling, is_vertical=False), float),
            "ShearY": (shear.effect(self._sampling, is_vertical=True), float),
            "Rotate": (rotation.effect(self._sampling), float),
            "Posterize": (posterize.EFFECT, int),
            "Solarize": (solarize.EFFECT, lambda magnitude: white * magnitude),
        }
        if is_relative or name not in effects:
            raise UnknownOption(f"its own {name}")
        return effects[name]


def _as_a_policy(step: Any, operation: Operation) -> Operation:
    """torchvision's policies raise if a sample has a mask or boxes."""
    return on_floats_only_in_v2(step, operation._replace(takes_annotations=False))


def read_rand_augment(step: Any) -> Operation:
    space = _Space(step, step.num_magnitude_bins)
    parts = [space.operation(name, operator.index(step.magnitude)) for name in space.table]
    return _as_a_policy(step, some_of(parts, times=operator.index(step.num_ops)))


def read_trivial_augment(step: Any) -> Operation:
    space = _Space(step, step.num_magnitude_bins)
    return _as_a_policy(step, some_of([space.operation(name, None) for name in space.table]))


def read_auto_augment(step: Any) -> Operation:
    space = _Space(step, _BINS_OF_AUTO_AUGMENT)

    def part(name: str, probability: float, bin: int | None) -> Operation:
        if bin is None and name not in _WITHOUT_AMOUNT:
            raise UnknownOption(f"{name} with no magnitude")
        return sometimes(probability, space.operation(name, bin))

    policies = step._policies if is_v2(step) else step.policies
    return _as_a_policy(step, some_of([in_order(*(part(*each) for each in policy)) for policy in policies]))
