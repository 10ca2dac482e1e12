"""Rounded quotients, remainders, and the products and quotients that treat zero specially."""

from __future__ import annotations

from typing import Any

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import INEXACT, INTEGER, NUMERIC, REAL, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.elementwise import BINARY, Elementwise, conj, where

Pair = tuple[Value, Value]


class Division(Elementwise):
    """Dividing an integer by zero is an error."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.is_integer = self.output_dtypes[0] in INTEGER
        self.override(portable=not self.is_integer)

    def kernel(self, xp: ArrayNamespace, x: Array, y: Array) -> Array:
        if self.is_integer and x.size and xp.count_nonzero(y) != y.size:
            raise InvalidArgumentError("Integer division by zero")
        return self.divide(xp, x, y)

    def divide(self, xp: ArrayNamespace, x: Array, y: Array) -> Array:
        raise NotImplementedError


@register("FloorDiv", BINARY, T=REAL)
class FloorDiv(Division):
    """For floats it is the floor of the rounded quotient: 1 by 0.1 is 10, where NumPy has 9."""

    differentiable = False

    def divide(self, xp: ArrayNamespace, x: Array, y: Array) -> Array:
        return xp.floor_divide(x, y) if self.is_integer else xp.floor(x / y)


@register("TruncateDiv", BINARY, T=REAL)
class TruncateDiv(Division):
    differentiable = False

    def divide(self, xp: ArrayNamespace, x: Array, y: Array) -> Array:
        return xp.floor_divide(x - xp.fmod(x, y), y) if self.is_integer else xp.trunc(x / y)


class Remainder(Division):
    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> Pair:
        return unbroadcast(dz, x), -unbroadcast(dz * ops.Round((x - z) / y), y)


@register("FloorMod", BINARY, T=REAL)
class FloorMod(Remainder):
    """The remainder has the divisor's sign."""

    def divide(self, xp: ArrayNamespace, x: Array, y: Array) -> Array:
        return xp.remainder(x, y)


@register("TruncateMod", BINARY, T=REAL)
class TruncateMod(Remainder):
    """The remainder has the dividend's sign."""

    def divide(self, xp: ArrayNamespace, x: Array, y: Array) -> Array:
        return xp.fmod(x, y)


@register("Mod", BINARY, T=REAL)
class Mod(Elementwise):
    def expand(self, x: Value, y: Value) -> Any:
        return ops.TruncateMod(x, y)


@register("Div", BINARY, T=NUMERIC)
class Div(Elementwise):
    def expand(self, x: Value, y: Value) -> Any:
        return ops.TruncateDiv(x, y) if x.dtype in INTEGER else x / y


@register("DivNoNan", BINARY, T=INEXACT)
class DivNoNan(Elementwise):
    def expand(self, x: Value, y: Value) -> Value:
        return where(ops.Equal(y, 0), 0, x / y)

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> Pair:
        scaled = ops.DivNoNan(dz, conj(y))
        return unbroadcast(scaled, x), -unbroadcast(scaled * conj(z), y)


@register("MulNoNan", BINARY, T=INEXACT)
class MulNoNan(Elementwise):
    def expand(self, x: Value, y: Value) -> Value:
        return where(ops.Equal(y, 0), 0, x * y)

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> Pair:
        by_x, by_y = ops.MulNoNan(dz, conj(y)), ops.MulNoNan(conj(x), dz)
        return unbroadcast(by_x, x), unbroadcast(by_y, y)


@register("Xdivy", BINARY, T=INEXACT)
class Xdivy(Elementwise):
    def expand(self, x: Value, y: Value) -> Value:
        return where(ops.Equal(x, 0), 0, x / y)

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> Pair:
        by_x = ops.Xdivy(ops.Cast(ops.NotEqual(x, 0), DstT=x.dtype), y)
        return unbroadcast(dz * conj(by_x), x), -unbroadcast(dz * conj(ops.Xdivy(z, y)), y)
