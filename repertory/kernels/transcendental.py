"""Roots, exponentials, logarithms, and the circular and hyperbolic functions."""

from __future__ import annotations

from typing import Any

from repertory.graph.op import register
from repertory.graph.tensors import FLOAT32, FLOATING, INEXACT, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.elementwise import BINARY, UNARY, Elementwise, conj, where

_FROM_RESULT = "y: T, dy: T -> z: T"


class Analytic(Elementwise):
    """A function of one number. A subclass gives its derivative."""

    def slope(self, x: Value, y: Value) -> Any:
        raise NotImplementedError

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy * conj(self.slope(x, y)),)


class Steep(Analytic):
    """As in TensorFlow, where no gradient arrives its infinite slope at zero makes no NaN."""

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (ops.MulNoNan(conj(self.slope(x, y)), dy),)


@register("Sqrt", UNARY, T=INEXACT)
class Sqrt(Steep):
    ufunc = "sqrt"

    def slope(self, x: Value, y: Value) -> Any:
        return 0.5 / y


@register("Rsqrt", UNARY, T=INEXACT)
class Rsqrt(Steep):
    def expand(self, x: Value) -> Any:
        return 1 / ops.Sqrt(x)

    def slope(self, x: Value, y: Value) -> Any:
        return -0.5 * y * y * y


@register("Reciprocal Inv", UNARY, T=INEXACT)
class Reciprocal(Steep):
    def expand(self, x: Value) -> Value:
        return 1 / x

    def slope(self, x: Value, y: Value) -> Any:
        return -(y * y)


@register("Exp", UNARY, T=INEXACT)
class Exp(Analytic):
    ufunc = "exp"

    def slope(self, x: Value, y: Value) -> Any:
        return y


@register("Expm1", UNARY, T=INEXACT)
class Expm1(Analytic):
    ufunc = "expm1"

    def slope(self, x: Value, y: Value) -> Any:
        return ops.Exp(x)


@register("Log", UNARY, T=INEXACT)
class Log(Elementwise):
    ufunc = "log"

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy / conj(x),)


@register("Log1p", UNARY, T=INEXACT)
class Log1p(Elementwise):
    ufunc = "log1p"

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy / conj(1 + x),)


@register("Sigmoid", UNARY, T=INEXACT)
class Sigmoid(Analytic):
    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        if x.itemsize == 2:
            return self.kernel(xp, x.astype(FLOAT32)).astype(x.dtype)
        return xp.reciprocal(xp.exp(-x) + 1)

    def slope(self, x: Value, y: Value) -> Any:
        return y * (1 - y)


@register("Tanh", UNARY, T=INEXACT)
class Tanh(Analytic):
    ufunc = "tanh"

    def slope(self, x: Value, y: Value) -> Any:
        return 1 - y * y


@register("Sinh", UNARY, T=INEXACT)
class Sinh(Analytic):
    ufunc = "sinh"

    def slope(self, x: Value, y: Value) -> Any:
        return ops.Cosh(x)


@register("Cosh", UNARY, T=INEXACT)
class Cosh(Analytic):
    ufunc = "cosh"

    def slope(self, x: Value, y: Value) -> Any:
        return ops.Sinh(x)


@register("Asinh", UNARY, T=INEXACT)
class Asinh(Analytic):
    ufunc = "arcsinh"

    def slope(self, x: Value, y: Value) -> Any:
        return 1 / ops.Cosh(y)


@register("Acosh", UNARY, T=INEXACT)
class Acosh(Analytic):
    ufunc = "arccosh"

    def slope(self, x: Value, y: Value) -> Any:
        return 1 / ops.Sinh(y)


@register("Atanh", UNARY, T=INEXACT)
class Atanh(Analytic):
    ufunc = "arctanh"

    def slope(self, x: Value, y: Value) -> Any:
        return 1 / ((1 - x) * (1 + x))


@register("Sin", UNARY, T=INEXACT)
class Sin(Analytic):
    ufunc = "sin"

    def slope(self, x: Value, y: Value) -> Any:
        return ops.Cos(x)


@register("Cos", UNARY, T=INEXACT)
class Cos(Analytic):
    ufunc = "cos"

    def slope(self, x: Value, y: Value) -> Any:
        return -ops.Sin(x)


@register("Tan", UNARY, T=INEXACT)
class Tan(Analytic):
    ufunc = "tan"

    def slope(self, x: Value, y: Value) -> Any:
        return 1 + y * y


@register("Asin", UNARY, T=INEXACT)
class Asin(Analytic):
    ufunc = "arcsin"

    def slope(self, x: Value, y: Value) -> Any:
        return ops.Rsqrt((1 - x) * (1 + x))


@register("Acos", UNARY, T=INEXACT)
class Acos(Analytic):
    ufunc = "arccos"

    def slope(self, x: Value, y: Value) -> Any:
        return -ops.Rsqrt((1 - x) * (1 + x))


@register("Atan", UNARY, T=INEXACT)
class Atan(Analytic):
    ufunc = "arctan"

    def slope(self, x: Value, y: Value) -> Any:
        return 1 / (1 + x * x)


@register("Atan2", "y: T, x: T -> z: T", T=FLOATING)
class Atan2(Elementwise):
    ufunc = "arctan2"

    def gradient(self, dz: Value, z: Value, y: Value, x: Value) -> tuple[Value, Value]:
        scaled = dz / (x * x + y * y)
        return unbroadcast(scaled * x, y), -unbroadcast(scaled * y, x)


@register("Xlogy", BINARY, T=INEXACT)
class Xlogy(Elementwise):
    def expand(self, x: Value, y: Value) -> Value:
        return where(ops.Equal(x, 0), 0, x * ops.Log(y))

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> tuple[Value, Value]:
        by_x = ops.Xlogy(ops.Cast(ops.NotEqual(x, 0), DstT=x.dtype), y)
        return unbroadcast(dz * conj(by_x), x), unbroadcast(dz * conj(ops.Xdivy(x, y)), y)


@register("Xlog1py", BINARY, T=INEXACT)
class Xlog1py(Elementwise):
    def expand(self, x: Value, y: Value) -> Value:
        return where(ops.Equal(x, 0), 0, x * ops.Log1p(y))

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> tuple[Value, Value]:
        by_x = ops.Xlog1py(ops.Cast(ops.NotEqual(x, 0), DstT=x.dtype), y)
        return unbroadcast(dz * conj(by_x), x), unbroadcast(dz * conj(ops.Xdivy(x, y + 1)), y)


@register("SqrtGrad", _FROM_RESULT, T=INEXACT)
class SqrtGrad(Elementwise):
    def expand(self, y: Value, dy: Value) -> Any:
        return ops.MulNoNan(0.5 / conj(y), dy)


@register("RsqrtGrad", _FROM_RESULT, T=INEXACT)
class RsqrtGrad(Elementwise):
    def expand(self, y: Value, dy: Value) -> Any:
        y = conj(y)
        return ops.MulNoNan(-0.5 * y * (y * y), dy)


@register("ReciprocalGrad InvGrad", _FROM_RESULT, T=INEXACT)
class ReciprocalGrad(Elementwise):
    def expand(self, y: Value, dy: Value) -> Any:
        return ops.MulNoNan(-conj(y * y), dy)


@register("SigmoidGrad", _FROM_RESULT, T=INEXACT)
class SigmoidGrad(Elementwise):
    def expand(self, y: Value, dy: Value) -> Any:
        return dy * y * (1 - y)


@register("TanhGrad", _FROM_RESULT, T=INEXACT)
class TanhGrad(Elementwise):
    def expand(self, y: Value, dy: Value) -> Any:
        return dy * (1 - y * y)
