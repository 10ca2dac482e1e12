"""What each elementwise op does to a vector. The results are those of the op's NumPy kernel."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from repertory.executors.native import complex_math, division, inverses, powers, transcendental
from repertory.executors.native.ir import Register
from repertory.graph.tensors import BOOL, INT32, INT64, DType


class Primitive(NamedTuple):
    apply: Callable[..., Any]
    cycles: float = 0.5  # For each vector register.
    fails: Callable[..., Any] | None = None
    """Gives the lanes that NumPy has to see to, unless they are floats. `apply` is safe on them."""
    branches: bool = False  # It has a slow path for rare operands.


def _by_kind(floats: Any, integers: Any, booleans: Any = None) -> Callable[..., Any]:
    def apply(x: Register, *others: Register) -> Any:
        chosen = {"f": floats, "b": booleans or integers}.get(x.dtype.kind, integers)
        return chosen(x, *others)

    return apply


def _intrinsic(name: str) -> Callable[..., Any]:
    return lambda x: x.intrinsic(name)


def _same(x: Register) -> Register:
    return x


def _extreme(beats: Any, is_beaten: Any) -> Callable[..., Any]:
    """NaN wins, and the second operand wins a tie."""

    def apply(x: Register, y: Register) -> Any:
        if y.known is not None and not math.isnan(y.known):
            return is_beaten(x, y).select(y, x)
        winner = beats(x, y).select(x, y)  # One instruction, as long as NaN is a separate choice.
        return x.differs(x).select(math.nan, winner) if x.dtype.kind == "f" else winner

    return apply


def _integer_abs(x: Register) -> Any:
    return (x < 0).select(-x, x)


def _sign(x: Register) -> Any:
    return (x > 0).select(1, (x < 0).select(-1, x.equals(0).select(0, x)))


def _divides_by_zero(x: Register, y: Register) -> Any:
    return y.equals(0)


def _shift_count(y: Register) -> Register:
    return y.at_least(0).at_most(8 * y.dtype.itemsize - 1)


def cast(x: Register, dtype: DType) -> Any:
    """A float that is out of range gives what this processor's own conversion gives."""
    if x.dtype != dtype and "c" in (x.dtype.kind, dtype.kind):
        return _cast_complex(x, dtype)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.convert(dtype)
    if not x.code.target.triple.startswith("x86_64"):
        wide = np.dtype(f"{dtype.kind}{max(dtype.itemsize, 4)}")
        name = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat"
        suffix = x.code.constant(0, wide, x.lanes).suffix
        return x.code.call(f"{name}.{suffix}.{x.suffix}", [x], wide, x.lanes).convert(dtype)
    if dtype == np.uint64:
        high = cast(x - 2.0**63, INT64) ^ -(2**63)
        return (x >= 2.0**63).select(high, cast(x, INT64)).convert(dtype)
    wide = INT64 if dtype in (INT64, np.uint32) else INT32
    least = np.iinfo(wide).min
    fits = x.intrinsic("fabs") < -float(least)
    return fits.select(x.convert(wide), least).convert(dtype)


def _cast_complex(x: Register, dtype: DType) -> Any:
    if dtype.kind != "c":
        is_zero = complex_math.equal(x, x.like(0))
        return ~is_zero if dtype == BOOL else cast(complex_math.real(x), dtype)
    parts = x.flat.convert(np.finfo(dtype).dtype)
    return parts.paired(dtype) if x.dtype.kind == "c" else complex_math.join(parts, parts.like(0))


def _is_outside(index: Register, count: Register) -> Any:
    return (index < 0) | (index >= count)


def _never(x: Register) -> Register:
    return x.code.constant(False, BOOL, x.lanes)


def _is_finite(x: Register) -> Any:
    return x.intrinsic("fabs") < math.inf


_ADD = Primitive(_by_kind(operator.add, operator.add, operator.or_))

# A result is converted to its target's dtype, so the casts have nothing else to do.
PRIMITIVES: dict[str, Primitive] = {
    "Cast": Primitive(_same, 0.25),
    "Bitcast": Primitive(_same, 0),
    "Add": _ADD,
    "AddV2": _ADD,
    "Sub": Primitive(operator.sub),
    "Mul": Primitive(operator.mul),
    "RealDiv": Primitive(operator.truediv, 4),
    "Neg": Primitive(operator.neg),
    "Abs": Primitive(_by_kind(_intrinsic("fabs"), _integer_abs, _same)),
    "Sign": Primitive(_sign, 2),
    "Maximum": Primitive(_extreme(operator.gt, operator.le), 1),
    "Minimum": Primitive(_extreme(operator.lt, operator.ge), 1),
    "Floor": Primitive(_by_kind(_intrinsic("floor"), _same)),
    "Ceil": Primitive(_by_kind(_intrinsic("ceil"), _same)),
    "Round": Primitive(_by_kind(_intrinsic("rint"), _same)),
    "Sqrt": Primitive(_intrinsic("sqrt"), 7),
    "Exp": Primitive(transcendental.exp, 8),
    "Expm1": Primitive(transcendental.expm1, 9),
    "Log": Primitive(transcendental.log, 12),
    "Log1p": Primitive(transcendental.log1p, 16),
    "Tanh": Primitive(transcendental.tanh, 10),
    "Sigmoid": Primitive(transcendental.sigmoid, 11),
    "Erf": Primitive(transcendental.erf, 18),
    "Erfc": Primitive(transcendental.erfc, 24),
    "Sin": Primitive(transcendental.sin, 12, branches=True),
    "Cos": Primitive(transcendental.cos, 12, branches=True),
    "Tan": Primitive(transcendental.tan, 16, branches=True),
    "Asin": Primitive(inverses.asin, 14),
    "Acos": Primitive(inverses.acos, 14),
    "Atan": Primitive(inverses.atan, 14),
    "Atan2": Primitive(inverses.atan2, 16),
    "Sinh": Primitive(inverses.sinh, 14),
    "Cosh": Primitive(inverses.cosh, 12),
    "Asinh": Primitive(inverses.asinh, 28),
    "Acosh": Primitive(inverses.acosh, 24),
    "Atanh": Primitive(inverses.atanh, 20),
    "Pow": Primitive(_by_kind(powers.of_floats, powers.of_integers), 50, lambda x, y: y < 0),
    "FloorDiv": Primitive(division.floor_quotient, 16, _divides_by_zero),
    "TruncateDiv": Primitive(division.quotient, 12, _divides_by_zero),
    "FloorMod": Primitive(division.floor_remainder, 16, _divides_by_zero, branches=True),
    "TruncateMod": Primitive(division.remainder, 12, _divides_by_zero, branches=True),
    "Equal": Primitive(lambda x, y: x.equals(y)),
    "NotEqual": Primitive(lambda x, y: x.differs(y)),
    "Less": Primitive(operator.lt),
    "LessEqual": Primitive(operator.le),
    "Greater": Primitive(operator.gt),
    "GreaterEqual": Primitive(operator.ge),
    "LogicalAnd": Primitive(operator.and_),
    "LogicalOr": Primitive(operator.or_),
    "LogicalNot": Primitive(operator.invert),
    "BitwiseAnd": Primitive(operator.and_),
    "BitwiseOr": Primitive(operator.or_),
    "BitwiseXor": Primitive(operator.xor),
    "Invert": Primitive(operator.invert),
    "LeftShift": Primitive(lambda x, y: x << _shift_count(y), 1),
    "RightShift": Primitive(lambda x, y: x >> _shift_count(y), 1),
    "PopulationCount": Primitive(_intrinsic("ctpop"), 4),
    "IsNan": Primitive(lambda x: x.differs(x)),
    "IsInf": Primitive(_by_kind(lambda x: x.intrinsic("fabs").equals(math.inf), _never)),
    "IsFinite": Primitive(_by_kind(_is_finite, lambda x: ~_never(x))),
    "SelectV2": Primitive(Register.select, 1),
    # These two are not ops: an index that is safe to use, and a failure unless the operand is 1.
    "check index": Primitive(lambda i, count: _is_outside(i, count).select(0, i), 2, _is_outside),
    "require": Primitive(_same, 1, lambda x: x.equals(0)),
}

# The ufuncs of floats that have no op of their own.
UFUNCS = {
    "copysign": Primitive(lambda x, y: x.intrinsic("copysign", y)),
    "exp2": Primitive(transcendental.exp2, 8),
    "floor_divide": Primitive(division.python_quotient, 24, branches=True),
    "hypot": Primitive(inverses.hypot, 20),
    "log2": Primitive(transcendental.log2, 12),
    "log10": Primitive(transcendental.log10, 30),
    "signbit": Primitive(inverses.has_sign_bit),
}
PRIMITIVES |= UFUNCS

# Each op that takes or gives complex numbers is the primitive of its name after "complex ".
_OF_COMPLEX = {
    **{name: PRIMITIVES[name] for name in ("Cast", "Add", "AddV2", "Sub", "Neg", "SelectV2")},
    "Complex": Primitive(complex_math.join, 1),
    "Real": Primitive(complex_math.real),
    "Imag": Primitive(complex_math.imaginary),
    "Conj": Primitive(complex_math.conjugate, 1),
    "ComplexAbs": Primitive(complex_math.size, 10),
    "Mul": Primitive(complex_math.multiply, 3),
    "RealDiv": Primitive(complex_math.divide, 12),
    "Equal": Primitive(complex_math.equal, 2),
    "NotEqual": Primitive(lambda z, w: ~complex_math.equal(z, w), 2),
    "Exp": Primitive(complex_math.exp, 16, complex_math.is_beyond_exp),
}
COMPLEX_PRIMITIVES = {name: f"complex {name}" for name in _OF_COMPLEX}
PRIMITIVES |= {COMPLEX_PRIMITIVES[name]: primitive for name, primitive in _OF_COMPLEX.items()}
