"""Vector and memory primitives for kernels, in target-independent LLVM, so they also run on Arm.

Positions count elements from the start of a C-contiguous array of any shape. Nothing is bounds-checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

# Callers leave out the first parameter of an intrinsic, which a type checker cannot know.
intrinsic: Callable[..., Any] = extending.intrinsic

LANES = 16
"""The 32-bit values in the widest SIMD register."""

_I8 = ir.IntType(8)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_F32 = ir.FloatType()


class Floats(types.Type):
    """The numba type of a vector with a fixed number of float32 lanes. It supports `+`, `+=`, `-` and `*`."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Floats({lanes})")


@register_model(Floats)
class _FloatsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Floats) -> None:
        super().__init__(manager, kind, ir.VectorType(_F32, kind.lanes))


def _address(context: Any, builder: Any, signature: Any, args: Any, pointee: Any) -> Any:
    """Return a pointer to element `args[1]` of the array `args[0]`."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    position = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [position]), pointee.as_pointer())


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    """Return a vector with `scalar` in every lane."""
    blank = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    first = builder.insert_element(blank, scalar, _I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_I32, lanes), None))


def _make_load(lanes: int) -> Any:
    """Return an intrinsic `load(array, position)` that reads `lanes` consecutive floats as a vector."""

    def load(typing: Any, array: Any, position: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = ir.VectorType(_F32, lanes)
            return builder.load(_address(context, builder, signature, args, vector), align=4)

        return Floats(lanes)(array, position), emit

    return intrinsic(load)


def _make_splat(lanes: int) -> Any:
    """Return an intrinsic `splat(value)` that makes a vector of `lanes` copies of one value."""

    def splat(typing: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _broadcast(builder, context.cast(builder, args[0], value, types.float32), lanes)

        return Floats(lanes)(value), emit

    return intrinsic(splat)


WIDE = 32 if binding.get_host_cpu_features().get("avx512f") else 16
"""The number of lanes in a wide vector, chosen so that six such vectors fit in this processor's registers."""
load4, load8, load16, load_wide = map(_make_load, (4, 8, 16, WIDE))
splat4, splat8, splat16, splat_wide = map(_make_splat, (4, 8, 16, WIDE))


def _make_halves(second: bool) -> Any:
    """Return an intrinsic `halves(left, right)` that concatenates the same half of two vectors."""

    def halves(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            half = left.lanes // 2
            lanes = [side * left.lanes + second * half + lane for side in (0, 1) for lane in range(half)]
            return builder.shuffle_vector(*args, ir.VectorType(_I32, left.lanes)(lanes))

        return left(left, right), emit

    return intrinsic(halves)


first_halves = _make_halves(second=False)
"""Return the first half of one vector followed by the first half of another."""
second_halves = _make_halves(second=True)
"""Return the second half of one vector followed by the second half of another."""


@intrinsic
def store(typing: Any, array: Any, position: Any, vector: Any) -> Any:
    """Write a vector's lanes to `array`, starting at `position`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, args[2].type), align=4)

    return types.void(array, position, vector), emit


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """Return the sum of a vector's lanes. They are added half to half, in the same order on every machine."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        lanes = vector.lanes
        while lanes > 1:
            lanes //= 2
            halves = (ir.VectorType(_I32, lanes)(list(range(start, start + lanes))) for start in (0, lanes))
            value = builder.fadd(*(builder.shuffle_vector(value, value, half) for half in halves))
        return builder.extract_element(value, _I32(0))

    return types.float32(vector), emit


def _define_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    """Make a Python operator apply an LLVM instruction, lane by lane, to two `Floats` of equal width."""

    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=["contract"])

        return left(left, right), emit

    @overload(python_operator)
    def choose(left, right):  # type: ignore[no-untyped-def]  # numba compares the two signatures
        if isinstance(left, Floats) and left == right:
            return lambda left, right: apply(left, right)
        return None


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


@intrinsic
def prefetch(typing: Any, array: Any, position: Any) -> Any:
    """Hint that an element will soon be read. A position outside the array is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _address(context, builder, signature, args, _I8)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # The constants mean: for reading, into every level of cache, as data rather than instructions.
        builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])

    return types.void(array, position), emit


@intrinsic
def load_word(typing: Any, text: Any, position: Any) -> Any:
    """Return the eight bytes at `position` as a little-endian uint64. All must lie within the array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, _I64), align=1)

    return types.uint64(text, position), emit


@intrinsic
def match64(typing: Any, text: Any, position: Any, byte: Any) -> Any:
    """Return a uint64 in which bit i is set if `text[position + i] == byte`.

    The array must hold at least 64 bytes from `position` on.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        block = builder.load(_address(context, builder, signature, args, ir.VectorType(_I8, 64)), align=1)
        wanted = _broadcast(builder, context.cast(builder, args[2], byte, types.uint8), 64)
        return builder.bitcast(builder.icmp_unsigned("==", block, wanted), _I64)

    return types.uint64(text, position, byte), emit


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """Return the position of an integer's lowest set bit, or its width in bits if none is set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, builder.cttz(args[0], cgutils.false_bit), bits, types.int64)

    return types.int64(bits), emit


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    """Return the number of set bits in an integer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, builder.ctpop(args[0]), bits, types.int64)

    return types.int64(bits), emit
