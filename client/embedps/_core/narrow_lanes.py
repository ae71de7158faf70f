"""Lanes to and from 16-bit floats in memory, in integer arithmetic that every processor has.

Each takes the address of the first of them, how many there are from there on, and whether they are float16
or else bfloat16. None is infinite or NaN.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from embedps._core.lanes import LANES, LANES_TYPE, call_llvm, repeated

_WORD = ir.IntType(32)
_WORDS, _HALVES, _FLOATS = (ir.VectorType(each, LANES) for each in (_WORD, ir.IntType(16), ir.FloatType()))
# As `noise`.
TO_NEAREST = -1
# The bits of float32 numbers: the largest of each type; float16's least normal one; one whose last bit is
# float16's least.
_LARGEST_FLOAT16, _LARGEST_BFLOAT16, _LEAST_NORMAL, _ONE_HALF = 0x477FE000, 0x7F7F0000, 113 << 23, 126 << 23
_EXPONENT_GAP = 112 << 23


def _all(number: int) -> Any:
    return _WORDS([number] * LANES)


def _float_sum(builder: Any, bits: Any, other: int) -> Any:
    both = (builder.bitcast(each, _FLOATS) for each in (bits, _all(other)))
    return builder.bitcast(builder.fadd(*both), _WORDS)


def _locate(builder: Any, address: Any, left: Any) -> tuple[Any, Any, Any]:
    """A pointer to the lanes, whether all of them are there, and which are."""
    within = builder.icmp_signed("<", _WORDS([*range(LANES)]), repeated(builder, builder.trunc(left, _WORD)))
    return (
        builder.inttoptr(address, _HALVES.as_pointer()),
        builder.icmp_signed(">=", left, left.type(LANES)),
        within,
    )


def _either(builder: Any, condition: Any, kind: Any, *ways: Any) -> Any:
    result = cgutils.alloca_once(builder, kind)
    with builder.if_else(condition) as branches:
        for branch, way in zip(branches, ways, strict=True):
            with branch:
                builder.store(way(), result)
    return builder.load(result)


def _from_float16(builder: Any, halves: Any) -> Any:
    size = builder.add(builder.shl(builder.and_(halves, _all(0x7FFF)), _all(13)), _all(_EXPONENT_GAP))
    subnormal = _float_sum(builder, builder.add(size, _all(1 << 23)), _LEAST_NORMAL | 1 << 31)
    size = builder.select(builder.icmp_signed("<", size, _all(_LEAST_NORMAL)), subnormal, size)
    return builder.or_(size, builder.shl(builder.and_(halves, _all(0x8000)), _all(16)))


@intrinsic
def load_narrow(_context: Any, address: Any, left: Any, is_float16: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer, whole, within = _locate(builder, *arguments[:2])
        masked = "llvm.masked.load.v8i16.p0", _HALVES, pointer, _WORD(2), within, _HALVES(None)
        ways = lambda: builder.load(pointer, align=2), lambda: call_llvm(builder, *masked)
        halves = builder.zext(_either(builder, whole, _HALVES, *ways), _WORDS)
        ways = lambda: _from_float16(builder, halves), lambda: builder.shl(halves, _all(16))
        return builder.bitcast(_either(builder, arguments[2], _WORDS, *ways), _FLOATS)

    return LANES_TYPE(types.int64, types.int64, types.boolean), generate


def _size_and_limit(builder: Any, values: Any, is_float16: Any) -> tuple[Any, Any]:
    size = builder.and_(builder.bitcast(values, _WORDS), _all(0x7FFFFFFF))
    return size, builder.select(is_float16, _all(_LARGEST_FLOAT16), _all(_LARGEST_BFLOAT16))


def _shortened(builder: Any, size: Any, dropped: int, noise: Any) -> Any:
    """Without its last bits. Each lane's noise is as even as `noise` is, which is all that a mean needs."""

    def to_even() -> Any:
        return builder.add(
            builder.and_(builder.lshr(size, _all(dropped)), _all(1)), _all((1 << dropped - 1) - 1)
        )

    def at_random() -> Any:
        apart = _WORDS([lane * 0x9E3779B9 % 2**32 for lane in range(LANES)])
        return builder.lshr(
            builder.add(repeated(builder, builder.trunc(noise, _WORD)), apart), _all(32 - dropped)
        )

    extra = _either(builder, builder.icmp_signed("<", noise, noise.type(0)), _WORDS, to_even, at_random)
    return builder.lshr(builder.add(size, extra), _all(dropped))


def _to_float16(builder: Any, size: Any, noise: Any) -> Any:
    is_subnormal = builder.icmp_signed("<", size, _all(_LEAST_NORMAL))
    raised = builder.sub(_float_sum(builder, size, _LEAST_NORMAL), _all(1 << 23))
    rebiased = builder.sub(builder.select(is_subnormal, raised, size), _all(_EXPONENT_GAP))
    # Raising has rounded once already, which would spoil a tie.
    nearest = builder.sub(_float_sum(builder, size, _ONE_HALF), _all(_ONE_HALF))
    rounds_once = builder.and_(
        is_subnormal, repeated(builder, builder.icmp_signed("<", noise, noise.type(0)))
    )
    return builder.select(rounds_once, nearest, _shortened(builder, rebiased, 13, noise))


@intrinsic
def store_narrow(_context: Any, address: Any, left: Any, is_float16: Any, values: Any, noise: Any) -> Any:
    """Rounds up as often as a value lies near there, if the low 32 bits of `noise` are random.

    A value beyond the type's largest becomes that.
    """

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, whole, within = _locate(builder, *arguments[:2])
        is_float16, values, noise = arguments[2:]
        size, limit = _size_and_limit(builder, values, is_float16)
        size = builder.select(builder.icmp_signed("<", size, limit), size, limit)
        ways = lambda: _to_float16(builder, size, noise), lambda: _shortened(builder, size, 16, noise)
        sign = builder.and_(builder.lshr(builder.bitcast(values, _WORDS), _all(16)), _all(0x8000))
        halves = builder.trunc(builder.or_(_either(builder, is_float16, _WORDS, *ways), sign), _HALVES)
        with builder.if_else(whole) as (plain, masked):
            with plain:
                builder.store(halves, pointer, align=2)
            with masked:
                call_llvm(
                    builder, "llvm.masked.store.v8i16.p0", ir.VoidType(), halves, pointer, _WORD(2), within
                )

    return types.void(types.int64, types.int64, types.boolean, LANES_TYPE, types.int64), generate


@intrinsic
def any_too_large(_context: Any, is_float16: Any, values: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        beyond = builder.icmp_signed(">", *_size_and_limit(builder, arguments[1], arguments[0]))
        return builder.icmp_unsigned("!=", builder.bitcast(beyond, ir.IntType(LANES)), ir.IntType(LANES)(0))

    return types.boolean(types.boolean, LANES_TYPE), generate
