"""Eight float32 at a time, for loops over a row inside kernels.

    for j in range(0, len(row), LANES):
        store(row, j, load(row, j) - rate * load(gradient, j))

The compiler's own vector loops spend more on getting started than a row of 8 to 64 values takes. These start
at once, at any width. Each lane gets the bits that the same operation on one number gives.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
Lanes = Any

_WORD = ir.IntType(32)
_VECTOR, _INDICES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_WORD, LANES)


class _LanesType(types.Type):
    pass


LANES_TYPE = _LanesType("embedps.Lanes")


@register_model(_LanesType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def repeated(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    empty = ir.VectorType(value.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, value, _WORD(0)), empty, _INDICES(None))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _define(operations: tuple[Any, ...], instruction: str) -> None:
    operands = [(LANES_TYPE, LANES_TYPE), (LANES_TYPE, types.float32), (types.float32, LANES_TYPE)]

    def typer(_context: Any) -> Callable[[Any, Any], Any]:
        return lambda left, right: LANES_TYPE if (left, right) in operands else None

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*[repeated(builder, each) for each in arguments])

    for operation in operations:
        type_callable(operation)(typer)
        for pair in operands:
            lower_builtin(operation, *pair)(generate)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub,), "fsub")
_define((operator.mul,), "fmul")
_define((operator.truediv,), "fdiv")


def _is_row(kind: Any) -> bool:
    return isinstance(kind, types.Array) and (kind.dtype, kind.ndim, kind.layout) == (types.float32, 1, "C")


def _locate(context: Any, builder: Any, kind: Any, row: Any, start: Any) -> tuple[Any, Any, Any]:
    """A pointer to the lanes, whether all of them lie within the row, and which do."""
    array = context.make_array(kind)(context, builder, row)
    left = builder.sub(builder.extract_value(array.shape, 0), start)
    whole = builder.icmp_signed(">=", left, left.type(LANES))
    within = builder.icmp_signed(
        "<", _INDICES([*range(LANES)]), repeated(builder, builder.trunc(left, _WORD))
    )
    return builder.bitcast(builder.gep(array.data, [start]), _VECTOR.as_pointer()), whole, within


@intrinsic
def row_at(_context: Any, address: Any, width: Any) -> Any:
    """The memory at `address` as a row. Numba's `carray` needs the reference counts that kernels lack."""
    kind = types.Array(types.float32, 1, "C")

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        row, item = context.make_array(kind)(context, builder), context.get_constant(types.intp, 4)
        data = builder.inttoptr(arguments[0], row.data.type)
        context.populate_array(
            row, data=data, shape=[arguments[1]], strides=[item], itemsize=item, meminfo=None
        )
        return row._getvalue()

    return kind(types.int64, types.int64), generate


@intrinsic
def load(_context: Any, row: Any, start: Any) -> Any:
    """The values of `row` from `start` on, with zeros past its end."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer, whole, within = _locate(context, builder, row, *arguments)
        result = cgutils.alloca_once(builder, _VECTOR)
        with builder.if_else(whole) as (plain, masked):
            with plain:
                builder.store(builder.load(pointer, align=4), result)
            with masked:
                operands = pointer, _WORD(4), within, _VECTOR(None)
                builder.store(call_llvm(builder, "llvm.masked.load.v8f32.p0", _VECTOR, *operands), result)
        return builder.load(result)

    return (LANES_TYPE(row, types.int64), generate) if _is_row(row) else None


@intrinsic
def store(_context: Any, row: Any, start: Any, values: Any) -> Any:
    """Write lanes, or one number in each, to `row` from `start` on, but not past its end."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, whole, within = _locate(context, builder, row, *arguments[:2])
        vector = repeated(builder, arguments[2])
        with builder.if_else(whole) as (plain, masked):
            with plain:
                builder.store(vector, pointer, align=4)
            with masked:
                call_llvm(
                    builder, "llvm.masked.store.v8f32.p0", ir.VoidType(), vector, pointer, _WORD(4), within
                )

    fits = _is_row(row) and row.mutable and values in (LANES_TYPE, types.float32)
    return (types.void(row, types.int64, values), generate) if fits else None


@intrinsic
def zeros(_context: Any) -> Any:
    return LANES_TYPE(), lambda *_: _VECTOR(None)


@intrinsic
def sqrt(_context: Any, values: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return call_llvm(builder, "llvm.sqrt.v8f32", _VECTOR, *arguments)

    return LANES_TYPE(LANES_TYPE), generate


@intrinsic
def any_nan(_context: Any, values: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered("uno", arguments[0], arguments[0]), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(LANES_TYPE), generate
