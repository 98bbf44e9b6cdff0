"""Numba's decorators with our settings, and the few machine operations that it lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

Function = Callable[..., Any]


def helper(function: Function) -> Function:
    """Compiled as a part of the entry point that calls it."""
    compiled: Function = numba.njit(error_model="numpy", no_cpython_wrapper=True)(function)
    return compiled


def inlined(function: Function) -> Function:
    """A helper that is called so often that the call itself would count."""
    compiled: Function = numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True)(function)
    return compiled


def entry_point(*parameters: Any, releases_the_gil: bool) -> Callable[[Function], Function]:
    """Compiled on import, or loaded from Numba's cache on disk."""

    def decorate(function: Function) -> Function:
        options = {"nogil": releases_the_gil, "error_model": "numpy"}
        try:
            compiled: Function = numba.njit(parameters, cache=True, **options)(function)
        except (RuntimeError, OSError):  # there is no folder that this user can write the cache to
            compiled = numba.njit(parameters, **options)(function)
        return compiled

    return decorate


def table_of(dtype: Any, dimensions: int = 1) -> Any:
    return types.Array(numba.from_dtype(dtype), dimensions, "C")


@intrinsic  # type: ignore[untyped-decorator]
def pointer_to(typing_context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.uint8)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64), generate


def _item_at(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(cgutils.create_struct_proxy(array_type)(context, builder, array).data, [index])


@intrinsic  # type: ignore[untyped-decorator]
def copy_bytes(typing_context: Any, target: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    """`target[at : at + count] = source[start : start + count]`, with no test for an overlap."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        places = _item_at(context, builder, target, *arguments[:2]), _item_at(context, builder, source, *arguments[2:4])
        cgutils.raw_memcpy(builder, *places, arguments[4], 1)

    return types.void(target, types.intp, source, types.intp, types.intp), generate


# The rest is for four floats in one register. That filters the channels of a pixel at once, which Numba's own
# vectoriser does not do.
LANES = 4
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("worker_cache.Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes_type: Any) -> None:
        super().__init__(manager, lanes_type, _VECTOR)


_lanes = _LanesType()


def _lanes_at(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.bitcast(_item_at(context, builder, array_type, array, index), _VECTOR.as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def zero_lanes(typing_context: Any) -> Any:
    return _lanes(), lambda *_: ir.Constant(_VECTOR, [0.0] * LANES)


@intrinsic  # type: ignore[untyped-decorator]
def add_weighted(typing_context: Any, total: Any, floats: Any, index: Any, weight: Any) -> Any:
    """`total + floats[index : index + 4] * weight`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(_lanes_at(context, builder, floats, *arguments[1:3]), align=4)
        weights = ir.Constant(_VECTOR, ir.Undefined)
        for lane in range(LANES):
            weights = builder.insert_element(weights, arguments[3], ir.IntType(32)(lane))
        product = builder.fmul(values, weights, flags=["contract"])
        return builder.fadd(arguments[0], product, flags=["contract"])

    return _lanes(_lanes, floats, types.intp, types.float32), generate


@intrinsic  # type: ignore[untyped-decorator]
def store_lanes(typing_context: Any, floats: Any, index: Any, values: Any) -> Any:
    """`floats[index : index + 4] = values`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _lanes_at(context, builder, floats, *arguments[:2]), align=4)

    return types.void(floats, types.intp, _lanes), generate
