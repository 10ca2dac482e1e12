"""The special functions that come from SciPy: incomplete gamma and beta, Bessel's, and others."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import FLOATING, Array
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.elementwise import UNARY, where
from repertory.kernels.extras import NeedsExtra
from repertory.kernels.special import InDoublePrecision
from repertory.kernels.transcendental import Analytic

_INCOMPLETE = "a: T, x: T -> z: T"
_RELATIVE_STEP = 1e-3


def _over(y: Value, x: Value) -> Value:
    """For the functions that start as x / 2."""
    return where(ops.Equal(x, 0), 0.5, ops.DivNoNan(y, x))


# For each op: SciPy's name, and the derivative from the input and the result.
_FUNCTIONS: dict[str, tuple[str, Callable[[Value, Value], Any]]] = {
    "BesselI0": ("i0", lambda x, y: ops.BesselI1(x)),
    "BesselI0e": ("i0e", lambda x, y: ops.BesselI1e(x) - ops.Sign(x) * y),
    "BesselI1": ("i1", lambda x, y: ops.BesselI0(x) - _over(y, x)),
    "BesselI1e": ("i1e", lambda x, y: ops.BesselI0e(x) - ops.Sign(x) * y - _over(y, x)),
    "BesselJ0": ("j0", lambda x, y: -ops.BesselJ1(x)),
    "BesselJ1": ("j1", lambda x, y: ops.BesselJ0(x) - _over(y, x)),
    "BesselK0": ("k0", lambda x, y: -ops.BesselK1(x)),
    "BesselK0e": ("k0e", lambda x, y: y - ops.BesselK1e(x)),
    "BesselK1": ("k1", lambda x, y: -ops.BesselK0(x) - y / x),
    "BesselK1e": ("k1e", lambda x, y: y - y / x - ops.BesselK0e(x)),
    "BesselY0": ("y0", lambda x, y: -ops.BesselY1(x)),
    "BesselY1": ("y1", lambda x, y: ops.BesselY0(x) - y / x),
    "Dawsn": ("dawsn", lambda x, y: 1 - 2 * x * y),
    "Expint": ("expi", lambda x, y: ops.Exp(x) / x),
    "FresnelSin": ("fresnel", lambda x, y: ops.Sin(x * x * (math.pi / 2))),
    "FresnelCos": ("fresnel", lambda x, y: ops.Cos(x * x * (math.pi / 2))),
    "Spence": ("spence", lambda x, y: where(ops.Equal(x, 1), -1, ops.Log(x) / (1 - x))),
}


def _special() -> Any:
    import scipy.special

    return scipy.special


class _FromSciPy(NeedsExtra, InDoublePrecision):
    pass


@register(" ".join(_FUNCTIONS), UNARY, T=FLOATING)
class OfOneNumber(_FromSciPy, Analytic):
    def evaluate(self, *inputs: Array) -> Array:
        name, (x,) = self.definition.name, inputs
        if name.startswith(("BesselK", "BesselY")):  # TensorFlow extends the pole to the left.
            x = np.maximum(x, 0)
        result = getattr(_special(), _FUNCTIONS[name][0])(x)
        if name == "Expint":  # TensorFlow leaves it undefined below zero.
            return np.where(x < 0, np.nan, result)
        return result[name == "FresnelCos"] if name.startswith("Fresnel") else result

    def slope(self, x: Value, y: Value) -> Any:
        return _FUNCTIONS[self.definition.name][1](x, y)


@register("Igamma Igammac", _INCOMPLETE, T=FLOATING)
class IncompleteGamma(_FromSciPy):
    @property
    def is_upper(self) -> bool:
        return self.definition.name == "Igammac"

    def evaluate(self, *inputs: Array) -> Array:
        a, x = inputs
        result = (_special().gammaincc if self.is_upper else _special().gammainc)(a, x)
        result = np.where(a > 0, result, np.nan)
        return result if self.is_upper else np.where(x == 0, 0, result)

    def gradient(self, dz: Value, z: Value, a: Value, x: Value) -> tuple[Value, Value]:
        dz = -dz if self.is_upper else dz
        density = ops.Exp(ops.Xlogy(a - 1, x) - x - ops.Lgamma(a))
        return unbroadcast(dz * ops.IgammaGradA(a, x), a), unbroadcast(dz * density, x)


def _gamma_slope_in_shape(a: Array, x: Array) -> Array:
    """SciPy lacks this derivative. Five points of the smaller tail give it to nine digits."""
    special, step = _special(), _RELATIVE_STEP * np.minimum(a, np.sqrt(a))

    def rise(distance: Array) -> Array:
        lower = special.gammainc(a + distance, x) - special.gammainc(a - distance, x)
        upper = special.gammaincc(a - distance, x) - special.gammaincc(a + distance, x)
        return np.where(x < a, lower, upper)

    return (8 * rise(step) - rise(2 * step)) / (12 * step)


@register("IgammaGradA", _INCOMPLETE, T=FLOATING)
class IncompleteGammaSlope(_FromSciPy):
    def evaluate(self, *inputs: Array) -> Array:
        return _gamma_slope_in_shape(*inputs)


@register("RandomGammaGrad", "alpha: T, sample: T -> output: T", T=FLOATING)
class GammaSampleSlope(_FromSciPy):
    """How a sample moves with the shape parameter, if its quantile stays."""

    def evaluate(self, *inputs: Array) -> Array:
        a, x = inputs
        density = np.exp(_special().xlogy(a - 1, x) - x - _special().gammaln(a))
        return np.where(x == 0, 0, -_gamma_slope_in_shape(a, x) / density)


@register("Betainc", "a: T, b: T, x: T -> z: T", T=FLOATING)
class IncompleteBeta(_FromSciPy):
    """As in TensorFlow, only `x` has a gradient, and only scalars broadcast."""

    def infer(self, *inputs: Any) -> tuple[int, ...]:
        if len({x.shape for x in inputs} - {()}) > 1:
            raise InvalidArgumentError(f"Shapes {[x.shape for x in inputs]} are inconsistent")
        return super().infer(*inputs)

    def evaluate(self, *inputs: Array) -> Array:
        self.infer(*inputs)
        return _special().betainc(*inputs)

    def gradient(self, dz: Value, z: Value, a: Value, b: Value, x: Value) -> Any:
        log_beta = ops.Lgamma(a) + ops.Lgamma(b) - ops.Lgamma(a + b)
        density = ops.Exp(ops.Xlogy(a - 1, x) + ops.Xlog1py(b - 1, -x) - log_beta)
        return None, None, unbroadcast(dz * density, x)
