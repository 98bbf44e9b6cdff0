"""The machine operations that Numba lacks: memory and code by address, and vectors of floats."""

from __future__ import annotations

import typing
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

_BYTE, _INT32, _INT64, _FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic


def _pointer_maker(item: Any) -> Any:
    pointer = types.CPointer(item)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return _intrinsic(lambda typing_context, address: (pointer(types.int64), generate))


#: Each gives what lies at an address, to be indexed with no check.
bytes_at, integers_at, longs_at = map(_pointer_maker, (types.uint8, types.int32, types.int64))
floats_at, doubles_at = map(_pointer_maker, (types.float32, types.float64))


@_intrinsic
def record_at(typing_context: Any, address: Any, dtype: Any, index: Any) -> Any:
    record = dtype.dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = builder.add(arguments[0], builder.mul(arguments[2], _INT64(record.size)))
        return builder.inttoptr(place, context.get_value_type(record))

    return record(types.int64, dtype, types.int64), generate


@extending.intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def on_the_stack(typing_context: Any, size: Any) -> Any:
    """The address of a constant number of bytes, which last only until the function that asks for them returns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(_BYTE, size.literal_value))
        memory.align = 64
        return builder.ptrtoint(memory, _INT64)

    return types.int64(size), generate


def _double_at(builder: Any, address: Any, index: int) -> Any:
    return builder.gep(builder.inttoptr(address, ir.DoubleType().as_pointer()), [_INT64(index)])


@_intrinsic
def read(typing_context: Any, cls: Any, address: Any) -> Any:
    """A named tuple from the doubles at an address. Each field gets the type that its class gives it."""
    hints = typing.get_type_hints(cls.instance_class).values()
    fields = [{int: types.int64, float: types.float64, bool: types.boolean}[hint] for hint in hints]
    result = types.BaseTuple.from_types(fields, cls.instance_class)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        doubles = [builder.load(_double_at(builder, arguments[1], index)) for index in range(len(fields))]
        values = [context.cast(builder, each, types.float64, kind) for each, kind in zip(doubles, fields, strict=True)]
        return context.make_tuple(builder, result, values)

    return result(cls, types.int64), generate


@_intrinsic
def write(typing_context: Any, address: Any, numbers: Any) -> Any:
    """Store a tuple as doubles."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for index, (value, kind) in enumerate(zip(cgutils.unpack_tuple(builder, arguments[1]), numbers, strict=True)):
            builder.store(context.cast(builder, value, kind, types.float64), _double_at(builder, arguments[0], index))

    return types.void(types.int64, numbers), generate


@_intrinsic
def call(typing_context: Any, address: Any, parameters: Any) -> Any:
    """Call the kernel at an address with a tuple of records and 64-bit integers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = cgutils.unpack_tuple(builder, arguments[1])
        pointer = ir.FunctionType(_INT64, [value.type for value in values]).as_pointer()
        return cgutils.is_not_null(builder, builder.call(builder.inttoptr(arguments[0], pointer), values))

    return types.boolean(types.int64, parameters), generate


@_intrinsic
def copy(typing_context: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy bytes between two ranges that do not overlap."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        places = [builder.inttoptr(address, _BYTE.as_pointer()) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *places, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@_intrinsic
def fill(typing_context: Any, target: Any, level: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(arguments[0], _BYTE.as_pointer()), arguments[2], arguments[1])

    return types.void(types.int64, types.uint8, types.int64), generate


@_intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Have the processor begin to fetch what lies at an address. That is harmless even where nothing does."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], _BYTE.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # It is to be read, into the second cache, and is data.
        builder.call(function, [pointer, _INT32(0), _INT32(2), _INT32(1)])

    return types.void(types.int64), generate


malloc = types.ExternalFunction("malloc", types.int64(types.int64))
free = types.ExternalFunction("free", types.void(types.int64))


@_intrinsic
def multiply_add(typing_context: Any, first: Any, second: Any, addend: Any) -> Any:
    """`first * second + addend` in single precision, with one rounding if the processor can do that."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 3)
        return builder.call(builder.module.declare_intrinsic("llvm.fmuladd", [ir.FloatType()], kind), arguments)

    return types.float32(types.float32, types.float32, types.float32), generate


# The rest is for several floats at once, in loops that Numba's own vectoriser does badly or not at all.
class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"worker_cache.Vector{lanes}")

    def of(self, item: Any) -> Any:
        return ir.VectorType(item, self.lanes)


@extending.register_model(_Vector)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.of(_FLOAT))


def _zeros_maker(lanes: int) -> Any:
    vector = _Vector(lanes)
    return _intrinsic(lambda typing_context: (vector(), lambda *_: ir.Constant(vector.of(_FLOAT), [0.0] * lanes)))


zeros4, zeros8, zeros16, zeros32 = map(_zeros_maker, (4, 8, 16, 32))


def _lanes_at(builder: Any, vector: _Vector, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), vector.of(pointer.type.pointee).as_pointer())


def _adder(*flags: str) -> Any:
    def add(typing_context: Any, total: Any, values: Any, index: Any, weight: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            lanes = builder.load(_lanes_at(builder, total, *arguments[1:3]), align=1)
            if values.dtype == types.uint8:
                lanes = builder.sitofp(builder.zext(lanes, total.of(_INT32)), total.of(_FLOAT))
            first = builder.insert_element(ir.Constant(total.of(_FLOAT), ir.Undefined), arguments[3], _INT32(0))
            weights = builder.shuffle_vector(first, first, ir.Constant(total.of(_INT32), [0] * total.lanes))
            return builder.fadd(arguments[0], builder.fmul(lanes, weights, flags=flags), flags=flags)

        return total(total, values, types.int64, types.float32), generate

    return _intrinsic(add)


#: `total + values[index : index + lanes] * weight`, for bytes or floats. The second may round only once.
add_weighted, add_weighted_at_once = _adder(), _adder("contract")


@_intrinsic
def store(typing_context: Any, floats: Any, index: Any, vector: Any) -> Any:
    """`floats[index : index + lanes] = vector`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _lanes_at(builder, vector, *arguments[:2]), align=1)

    return types.void(floats, types.int64, vector), generate
