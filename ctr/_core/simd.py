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

_I8, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()


class Floats(types.Type):
    """A fixed number of float32 lanes, with `+`, `+=`, `-` and `*`."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Floats({lanes})")


@register_model(Floats)
class _FloatsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Floats) -> None:
        super().__init__(manager, kind, ir.VectorType(_F32, kind.lanes))


def _address(context: Any, builder: Any, signature: Any, args: Any, pointee: Any) -> Any:
    """A pointer to element `args[1]` of the array `args[0]`."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    position = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [position]), pointee.as_pointer())


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    first = builder.insert_element(blank, scalar, _I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_I32, lanes), None))


def _loader(lanes: int) -> Any:
    def load(typing: Any, array: Any, position: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = ir.VectorType(_F32, lanes)
            return builder.load(_address(context, builder, signature, args, vector), align=4)

        return Floats(lanes)(array, position), emit

    return intrinsic(load)


def _splatter(lanes: int) -> Any:
    def splat(typing: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _broadcast(builder, context.cast(builder, args[0], value, types.float32), lanes)

        return Floats(lanes)(value), emit

    return intrinsic(splat)


WIDE = 32 if binding.get_host_cpu_features().get("avx512f") else 16
"""As many lanes as let a kernel keep six vectors in this processor's registers."""
load4, load8, load16, load_wide = map(_loader, (4, 8, 16, WIDE))
splat4, splat8, splat16, splat_wide = map(_splatter, (4, 8, 16, WIDE))


def _half_joiner(second: bool) -> Any:
    def halves(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            half = left.lanes // 2
            lanes = [side * left.lanes + second * half + lane for side in (0, 1) for lane in range(half)]
            return builder.shuffle_vector(*args, ir.VectorType(_I32, left.lanes)(lanes))

        return left(left, right), emit

    return intrinsic(halves)


first_halves, second_halves = _half_joiner(False), _half_joiner(True)
"""The first, or the second, half of one vector, followed by that of another."""


@intrinsic
def store(typing: Any, array: Any, position: Any, vector: Any) -> Any:
    """Write a vector's lanes from `position` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, args[2].type), align=4)

    return types.void(array, position, vector), emit


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of a vector's lanes, added in halves, so in the same order on every machine."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, lanes = args[0], vector.lanes
        while lanes > 1:
            lanes //= 2
            halves = (ir.VectorType(_I32, lanes)(list(range(at, at + lanes))) for at in (0, lanes))
            value = builder.fadd(*(builder.shuffle_vector(value, value, half) for half in halves))
        return builder.extract_element(value, _I32(0))

    return types.float32(vector), emit


def _define_operator(python_operator: Callable[..., Any], instruction: str) -> None:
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
    """Ask for the cache line of an element. Harmless at any position."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _address(context, builder, signature, args, _I8)
        shape = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])

    return types.void(array, position), emit


@intrinsic
def load_word(typing: Any, text: Any, position: Any) -> Any:
    """Eight bytes as a little-endian uint64. The array must extend that far."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, _I64), align=1)

    return types.uint64(text, position), emit


@intrinsic
def match64(typing: Any, text: Any, position: Any, byte: Any) -> Any:
    """A uint64 with bit i set where `text[position + i] == byte`. The array must extend 64 bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        block = builder.load(_address(context, builder, signature, args, ir.VectorType(_I8, 64)), align=1)
        wanted = _broadcast(builder, context.cast(builder, args[2], byte, types.uint8), 64)
        return builder.bitcast(builder.icmp_unsigned("==", block, wanted), _I64)

    return types.uint64(text, position, byte), emit


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The position of an integer's lowest set bit; its width if none is set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, builder.cttz(args[0], cgutils.false_bit), bits, types.int64)

    return types.int64(bits), emit


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    """How many bits of an integer are set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, builder.ctpop(args[0]), bits, types.int64)

    return types.int64(bits), emit
