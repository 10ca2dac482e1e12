"""Addition, multiplication, powers, extremes and rounding."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    BOOL,
    INEXACT,
    NUMERIC,
    REAL,
    STRING,
    VARIANT,
    Array,
    ArrayNamespace,
    TensorSpec,
)
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.elementwise import BINARY, UNARY, Elementwise, conj, where

Pair = tuple[Value, Value]


def uniform_number(operand: Value, other: Value) -> Any:
    """The one real number that fills a constant `operand`, if it does not stretch `other`."""
    array = operand.constant
    if array is None or array.dtype not in REAL or not array.size:
        return None
    if array.ndim:
        if other.shape is None or len(other.shape) < array.ndim:
            return None
        sizes = zip(array.shape[::-1], other.shape[::-1], strict=False)
        if any(mine not in (1, theirs) for mine, theirs in sizes):
            return None
        bits = array.view(f"u{array.itemsize}")
        if bits.flat[0] != bits.flat[-1] or (bits != bits.flat[0]).any():
            return None
    return array.flat[0].item()


def _is_zero(number: Any, sign: int) -> bool:
    """Adding 0.0 changes -0.0, so for floats the sign matters."""
    return number == 0 and (type(number) is int or math.copysign(1, number) == sign)


@register("Add AddV2", BINARY, T=NUMERIC | {BOOL, STRING})
class Add(Elementwise):
    ufunc = "add"
    commutative = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.output_dtypes[0] == STRING:
            self.override(commutative=False, portable=False)

    def simplify(self, x: Value, y: Value) -> Value | None:
        if _is_zero(uniform_number(y, x), -1):
            return x
        return y if _is_zero(uniform_number(x, y), -1) else None

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> Pair:
        return unbroadcast(dz, x), unbroadcast(dz, y)


@register("AddN", "inputs: N * T -> sum: T", T=NUMERIC | {VARIANT})
@register("AccumulateNV2", "inputs: N * T -> sum: T", T=NUMERIC)
class AddN(Op):
    """It does not broadcast. Variants add through their own `+`."""

    def infer(self, xs: list[Value]) -> TensorSpec:
        self._check(xs)
        return functools.reduce(TensorSpec.join, [x.spec for x in xs])

    def simplify(self, xs: list[Value]) -> Value | None:
        alike = all(x.spec.is_static and x.dtype != VARIANT and x.spec == xs[0].spec for x in xs)
        return functools.reduce(operator.add, xs) if xs and (alike or len(xs) == 1) else None

    def kernel(self, xp: ArrayNamespace, xs: list[Array]) -> Array:
        self._check(xs)
        return functools.reduce(operator.add, xs)

    def gradient(self, dy: Value, y: Value, xs: list[Value]) -> tuple[list[Value]]:
        return ([dy] * len(xs),)

    def _check(self, xs: list[Any]) -> None:
        if len(shapes := {x.shape for x in xs}) != 1:
            raise InvalidArgumentError(f"AddN needs inputs of one shape, not {sorted(shapes)}")


@register("Sub", BINARY, T=NUMERIC)
class Sub(Elementwise):
    ufunc = "subtract"

    def simplify(self, x: Value, y: Value) -> Value | None:
        return x if _is_zero(uniform_number(y, x), 1) else None

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> Pair:
        return unbroadcast(dz, x), -unbroadcast(dz, y)


@register("Mul", BINARY, T=NUMERIC | {BOOL})
class Mul(Elementwise):
    ufunc = "multiply"
    commutative = True

    def simplify(self, x: Value, y: Value) -> Value | None:
        if uniform_number(y, x) == 1:
            return x
        return y if uniform_number(x, y) == 1 else None

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> Pair:
        return unbroadcast(dz * conj(y), x), unbroadcast(conj(x) * dz, y)


@register("RealDiv", BINARY, T=INEXACT)
class RealDiv(Elementwise):
    ufunc = "divide"

    def simplify(self, x: Value, y: Value) -> Any:
        divisor = uniform_number(y, x)
        # Only a power of two has an exact reciprocal. These bounds suit half precision too.
        if divisor and abs(math.frexp(divisor)[0]) == 0.5 and 2**-14 <= abs(divisor) <= 2**14:
            return x * (1 / divisor)
        return None

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> Pair:
        scaled = dz / conj(y)
        return unbroadcast(scaled, x), -unbroadcast(scaled * conj(z), y)


@register("Neg", UNARY, T=NUMERIC)
class Neg(Elementwise):
    ufunc = "negative"

    def simplify(self, x: Value) -> Value | None:
        return x.operands[0] if x.node.kind == "Neg" and not x.node.control_inputs else None

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (-dy,)


@register("Abs", UNARY, T=REAL | {BOOL})
class Abs(Elementwise):
    ufunc = "absolute"

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy * ops.Sign(x),)


@register("Sign", UNARY, T=NUMERIC)
class Sign(Elementwise):
    ufunc = "sign"
    differentiable = False


@register("Floor", UNARY, T=REAL)
class Floor(Elementwise):
    ufunc = "floor"
    differentiable = False


@register("Ceil", UNARY, T=REAL)
class Ceil(Elementwise):
    ufunc = "ceil"
    differentiable = False


@register("Round", UNARY, T=NUMERIC)
class Round(Elementwise):
    """Halves go to the even neighbour."""

    ufunc = "rint"
    differentiable = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.output_dtypes[0] not in INEXACT:
            self.override(ufunc="positive")

    def simplify(self, x: Value) -> Value | None:
        return None if x.dtype in INEXACT else x


@register("Rint", UNARY, T=NUMERIC)
class Rint(Elementwise):
    differentiable = False

    def expand(self, x: Value) -> Any:
        return ops.Round(x)


@register("Square", UNARY, T=NUMERIC)
class Square(Elementwise):
    def expand(self, x: Value) -> Value:
        return x * x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy * (conj(x) * 2),)


@register("SquaredDifference", BINARY, T=NUMERIC)
class SquaredDifference(Elementwise):
    def expand(self, x: Value, y: Value) -> Value:
        difference = x - y
        return conj(difference) * difference

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> Pair:
        slope = (dz + conj(dz)) * (x - y)
        return unbroadcast(slope, x), -unbroadcast(slope, y)


@register("Pow", BINARY, T=NUMERIC)
class Pow(Elementwise):
    """An integer to a negative power is an error."""

    ufunc = "power"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.override(portable=self.output_dtypes[0] in INEXACT)

    def simplify(self, x: Value, y: Value) -> Value | None:
        exponent = uniform_number(y, x)
        return x if exponent == 1 else x * x if exponent == 2 else None

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> Pair:
        # x ** 0 is flat, even where x ** -1 is infinite.
        is_flat = ops.Equal(y, 0)
        if y.constant is None:
            is_flat = ops.LogicalAnd(is_flat, ops.Equal(x, 0))
        by_x = y * ops.Pow(x, where(is_flat, 0, y - 1))
        has_log = ops.NotEqual(x, 0) if x.dtype.kind == "c" else ops.Greater(x, 0)
        by_y = z * ops.Log(where(has_log, x, 1))
        return unbroadcast(dz * conj(by_x), x), unbroadcast(dz * conj(by_y), y)


def _split_gradient(dz: Value, takes_x: Value, x: Value, y: Value) -> Pair:
    return unbroadcast(where(takes_x, dz, 0), x), unbroadcast(where(takes_x, 0, dz), y)


@register("Maximum", BINARY, T=REAL | {BOOL})
class Maximum(Elementwise):
    """NaN wins. At a tie, the gradient goes to `x`."""

    ufunc = "maximum"

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> Pair:
        return _split_gradient(dz, ops.GreaterEqual(x, y), x, y)


@register("Minimum", BINARY, T=REAL | {BOOL})
class Minimum(Elementwise):
    ufunc = "minimum"

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> Pair:
        return _split_gradient(dz, ops.LessEqual(x, y), x, y)


@register("ClipByValue", "t: T, clip_value_min: T, clip_value_max: T -> output: T", T=REAL)
class ClipByValue(Elementwise):
    """Where the bounds cross, the lower one wins."""

    def expand(self, x: Value, low: Value, high: Value) -> Any:
        return ops.Maximum(ops.Minimum(x, high), low)
