"""Ops on the bits of integers."""

from __future__ import annotations

from repertory.graph.op import register
from repertory.graph.tensors import BOOL, INTEGER, Array, ArrayNamespace
from repertory.kernels.elementwise import BINARY, UNARY, Elementwise


class Bitwise(Elementwise):
    differentiable = False


@register("BitwiseAnd", BINARY, T=INTEGER | {BOOL})
class BitwiseAnd(Bitwise):
    ufunc = "bitwise_and"
    commutative = True


@register("BitwiseOr", BINARY, T=INTEGER | {BOOL})
class BitwiseOr(Bitwise):
    ufunc = "bitwise_or"
    commutative = True


@register("BitwiseXor", BINARY, T=INTEGER | {BOOL})
class BitwiseXor(Bitwise):
    ufunc = "bitwise_xor"
    commutative = True


@register("Invert", UNARY, T=INTEGER | {BOOL})
class Invert(Bitwise):
    ufunc = "invert"


def _clamped(xp: ArrayNamespace, count: Array) -> Array:
    """As in TensorFlow, a shift is by at least nothing and by less than the width."""
    return xp.minimum(xp.maximum(count, 0), 8 * count.itemsize - 1)


@register("LeftShift", BINARY, T=INTEGER)
class LeftShift(Bitwise):
    def kernel(self, xp: ArrayNamespace, x: Array, y: Array) -> Array:
        return xp.left_shift(x, _clamped(xp, y))


@register("RightShift", BINARY, T=INTEGER)
class RightShift(Bitwise):
    def kernel(self, xp: ArrayNamespace, x: Array, y: Array) -> Array:
        return xp.right_shift(x, _clamped(xp, y))


@register("PopulationCount", "x: T -> y: uint8", T=INTEGER)
class PopulationCount(Bitwise):
    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        return xp.bitwise_count(x.astype(f"u{x.itemsize}"))
